"""A profile as a report."""

import re
import shlex

from qsabench.report import words
from qsabench.report.model import Column, Report, ReportRow, ReportSection, warnings_once
from qsabench.result.profile import ModuleTime, PhaseProfile, Profile

_COLUMNS = [
    Column("class", "word", drop_priority=3),
    Column("calls"),
    Column("inputs", "word", drop_priority=2),
    Column("own"),
    Column("share"),
    Column("", "bar"),
    Column("with children", drop_priority=1),
    Column("if free"),
]
_LEGEND = (
    "own = the time of all its calls, without its children's. if free = the whole model's speedup if the "
    "module, children included, took no time. * = any layer."
)


def report_of_profile(profile: Profile) -> Report:
    return Report(
        saved=profile,
        title=f"Profile of {profile.model}" + (f" with {profile.patch}" if profile.patch else ""),
        hardware=words.hardware(profile.environment, []),
        sections=[_section(phase) for phase in profile.phases],
        legend=_LEGEND,
        conclusion=" ".join(map(_sums, profile.phases)),
        warnings=warnings_once(profile.warnings, {}),
        environment={"command": shlex.join(profile.command), **words.listing(profile.environment)},
    )


def _name(phase: PhaseProfile) -> str:
    if phase.context:
        return f"{phase.name}, one token after {phase.context:,}"
    return f"{phase.name}, {words.counted(phase.tokens, 'token')}" if phase.tokens else phase.name


def _sums(phase: PhaseProfile) -> str:
    parts, whole = words.duration(phase.modules_ms), words.duration(phase.ms)
    return f"{_name(phase).capitalize()}: the modules add up to {parts}, and the plain model takes {whole}."


def _section(phase: PhaseProfile) -> ReportSection:
    title = f"{_name(phase)}: {words.duration(phase.ms)}"
    if phase.tokens and phase.ms:
        title += f", {words.figure(1e3 * phase.tokens / phase.ms)} tok/s"
    if phase.bound_by == "host":
        title += ", bound by the host's launches"
    # `--emit` takes a path without its leading parts too.
    paths = phase.names()
    short = [re.sub(r"^[^*]+\.(?=\w+\.\*)", "", path) for path in paths]
    labels = short if len(set(short)) == len(set(paths)) else paths
    top = max((each.share for each in phase.modules), default=0) or 1
    rows = [_row(phase, each, label, top) for each, label in zip(phase.modules, labels, strict=True)]
    return ReportSection(title, "module", _COLUMNS, rows)


def _row(phase: PhaseProfile, module: ModuleTime, label: str, top: float) -> ReportRow:
    has_children = module.ms_with_children > module.ms * 1.000001
    cells = {
        "class": module.kind,
        "calls": f"{module.calls:g}",
        "inputs": "".join(module.shapes[:1]) + (", ..." if len(module.shapes) > 1 else ""),
        "own": words.duration(module.ms),
        "share": f"{module.share:.1%}",
        "with children": words.duration(module.ms_with_children) if has_children else "",
        "if free": f"{module.gain:.2f}x" if module.gain and module.gain < 100 else "",
    }
    values = {"phase": _name(phase), **module.model_dump(by_alias=True), "shapes": "; ".join(module.shapes)}
    return ReportRow(
        module.path, phase.name, label, "", cells, values, time_ms=module.ms, bar=module.share / top
    )
