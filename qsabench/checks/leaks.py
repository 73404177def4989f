"""Catching a candidate that changes a setting of the whole process, and so what its control does."""

from collections.abc import Callable, Iterable

from qsabench.arrays import settings
from qsabench.checks.failure import Failed, fail
from qsabench.result.warnings import listed


def refuse_leaks(
    before: settings.Snapshot, candidate: Callable[[], object], control: Callable[[], object]
) -> None:
    """Raise `Failed` if the candidate has changed a setting since `before`, and the control does not set it.

    Compiling changes some of Python's own settings once. Those are only put back.
    """
    if not (changed := settings.changed(before)):
        return
    settings.restore(before)
    # Any import may add one, as the first verdict's does.
    if changed == ["warnings.filters"]:
        return
    candidate()
    in_each_call = set(settings.changed(before))
    control()
    leaked = in_each_call.intersection(settings.changed(before))
    leaked |= set(filter(settings.steers_kernels, changed)) - in_each_call
    if leaked:
        settings.restore(before)
        raise _leak(sorted(leaked))


def _leak(names: Iterable[str]) -> Failed:
    return fail(
        "invalid",
        f"The candidate changes {listed(names)} for the whole process, and so for the control too. Undo that "
        "before the call returns, or have each side set it in every call.",
    )
