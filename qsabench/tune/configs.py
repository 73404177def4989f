"""The configs of a case: those of its space, or else its candidates."""

from collections.abc import Mapping
from typing import Any

from qsabench.case.case import Case, Entry, configured
from qsabench.case.space import Config, identity
from qsabench.result.ids import label, wanted_values
from qsabench.runner.worker.grid import plain
from qsabench.timing.arms import Failure


def configs_of(case: Case) -> list[Config]:
    return case.space.configs if case.space else [config for config, _ in _candidates(case)]


def is_wanted(config: Config, settings: Mapping[str, Any]) -> bool:
    """Whether `config` has the values that `--set` names for its fields."""
    return all(
        label(config[key]) in map(label, wanted_values(setting, config[key]))
        for key, setting in settings.items()
        if key in config
    )


def entry_for(case: Case, config: Config) -> Entry:
    """A space can also build configs that it does not list, such as those of another table."""
    if case.space:
        return configured(case.space, config)
    for known, entry in _candidates(case):
        if identity(known) == identity(config):
            return entry
    raise Failure("error", f"The benchmark has no candidate like {identity(config)}.")


def _candidates(case: Case) -> list[tuple[Config, Entry]]:
    entries = case.entries() if case.candidates else ()
    return [({"variant": name} | plain(getattr(entry, "params", {})), entry) for name, entry in entries]
