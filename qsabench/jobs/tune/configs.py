"""The configs of a case: those of its space, or else its candidates."""

from collections.abc import Mapping
from typing import Any

from qsabench.base.errors import InputError, unknown
from qsabench.case.case import Case, Entry, Fastest, configured
from qsabench.case.space import Config, identity
from qsabench.checks.failure import fail
from qsabench.result.ids import label, wanted_values
from qsabench.worker.labels import plain


def configs_of(case: Case) -> list[Config]:
    return case.space.configs if case.space else [config for config, _ in _candidates(case)]


def check_wanted(configs: list[Config], settings: Mapping[str, Any]) -> None:
    """Refuse a value that no config has."""
    if "variant" in settings and not any("variant" in config for config in configs):
        raise InputError("--variant chooses among candidates. Narrow a space with --set FIELD=VALUE.")
    for key, setting in settings.items():
        present = {label(config[key]): config[key] for config in configs if key in config}
        wanted = [label(value) for value in wanted_values(setting, next(iter(present.values()), None))]
        if present and wanted and not present.keys() & set(wanted):
            raise unknown(key, wanted[0], present)


def entry_for(case: Case, config: Config) -> Entry | Fastest:
    """A space can also build configs that it does not list, such as those of another table."""
    if case.space:
        return configured(case.space, config)
    for known, entry in _candidates(case):
        if identity(known) == identity(config):
            return entry
    raise fail("error", f"The benchmark has no candidate like {identity(config)}.")


def _candidates(case: Case) -> list[tuple[Config, Entry | Fastest]]:
    entries = case.entries() if case.candidates else ()
    return [({"variant": name} | plain(getattr(entry, "params", {})), entry) for name, entry in entries]
