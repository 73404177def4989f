"""A checkup as lines of text, to paste into a bug report."""

from collections import Counter

from qsabench.report import terminal, words
from qsabench.result.checkup import Checkup, Finding

_STATUS_WIDTH = len("skipped  ")


def lines_of_checkup(found: Checkup, width: int) -> list[str]:
    environment = found.environment
    device = getattr(environment, environment.backend) if environment.backend else {}
    facts = {**environment.versions, **device}
    listed = [f"{key}={value}" for key, value in facts.items() if key not in ("mlx", "device_name")]
    heading = f"doctor · {words.hardware(environment, [])}\n{' '.join([environment.platform, *listed])}"
    lines = [*_wrapped(heading, width), ""]
    shown = _with_skipped_counted(found.checks)
    column = _STATUS_WIDTH + max(len(_title(each)) for each in shown) + 2
    for each in shown:
        status = each.status.upper() if each.status == "failed" else each.status
        start, detail = f"{status:<{_STATUS_WIDTH}}{_title(each)}", _detail(each)
        if detail.isprintable() and column + len(detail) <= width:
            lines.append(f"{start:<{column}}{detail}".rstrip())
        else:
            lines += [start, *_wrapped(detail, width, " " * (_STATUS_WIDTH + 2))]
    counts = Counter(each.status for each in found.checks)
    tally = f"{counts['ok']} ok, {counts['failed']} failed, {counts['skipped']} not for this machine."
    return [*lines, "", tally]


def _with_skipped_counted(checks: list[Finding]) -> list[Finding]:
    """Kernels that are skipped for one reason, as another maker's are, take one line."""
    reasons = Counter(each.detail for each in checks if each.status == "skipped")
    shown = {}
    for at, each in enumerate(checks):
        if each.status == "skipped" and reasons[each.detail] > 1:
            shown[each.detail] = each.model_copy(update={"name": f"{reasons[each.detail]} kernels"})
        else:
            shown[str(at)] = each
    return list(shown.values())


def _title(check: Finding) -> str:
    return {"backend": f"{check.name} back end", "clock": f"{check.name} clock"}.get(check.kind, check.name)


def _detail(check: Finding) -> str:
    if check.floor_ms is not None:
        return f"floor {words.duration(check.floor_ms)}, tick {words.duration(check.tick_ms)}"
    return check.detail or f"agrees, in {check.seconds:.1f} s"


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    return [line.plain for line in terminal.wrapped(text, width, indent)]
