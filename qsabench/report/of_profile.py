"""A profile as a report."""

import re
import shlex

from qsabench.report import words
from qsabench.report.model import Column, Report, ReportRow, ReportSection, warnings_once
from qsabench.result.profile import ModuleTime, PhaseProfile, Profile

_COLUMNS = [
    Column("class", "word", drop_priority=6),
    Column("calls", drop_priority=2),
    Column("inputs", "word", drop_priority=5),
    Column("own"),
    Column("share"),
    Column("", "bar", drop_priority=3),
    Column("rate"),
    Column("with children", drop_priority=4),
    Column("if free"),
]
_LEGEND = (
    "own = the time of all its calls, without its children's. rate = its arithmetic or, where that is "
    "little, its memory traffic. if free = the whole model's speedup if it took no time, children included. "
    "* = any layer. () = a function."
)
# What is left of 80 columns beside those that are never dropped.
_LONGEST_LABEL = 44
# Under this many operations for each byte, memory bounds a call on any GPU.
_INTENSE = 16
_MOST_SHAPES = 3


def report_of_profile(profile: Profile) -> Report:
    return Report(
        saved=profile,
        title=f"Profile of {profile.model}" + (f" with {profile.patch}" if profile.patch else ""),
        hardware=words.hardware(profile.environment, []),
        sections=[_section(phase, profile.top) for phase in profile.phases],
        legend=_LEGEND,
        conclusion=" ".join(map(_sums, profile.phases)),
        warnings=warnings_once(profile.warnings, {}),
        environment={"command": shlex.join(profile.command), **words.listing(profile.environment)},
    )


def _name(phase: PhaseProfile) -> str:
    if phase.context:
        step = "one token" if phase.batch == 1 else f"{phase.batch} tokens at once"
        return f"{phase.name}, {step} after {phase.context:,}"
    return f"{phase.name}, {words.counted(phase.tokens, 'token')}" if phase.tokens else phase.name


def _sums(phase: PhaseProfile) -> str:
    parts, whole = words.duration(phase.modules_ms), words.duration(phase.ms)
    return f"{_name(phase).capitalize()}: the modules add up to {parts}, and the plain model takes {whole}."


def _section(phase: PhaseProfile, most: int | None) -> ReportSection:
    title = f"{_name(phase)}: {words.duration(phase.ms)}"
    if phase.tokens and phase.ms:
        title += f", {words.figure(1e3 * phase.tokens / phase.ms)} tok/s"
    if phase.bound_by == "host":
        title += ", bound by the host's launches"
    if rest := phase.modules[most:] if most else []:
        title += (
            f". Not shown: {words.counted(len(rest), 'row')}, with {sum(each.share for each in rest):.1%}"
        )
    # `--emit` takes a path without its leading parts too.
    paths = [name.replace("scaled_dot_product_attention()", "sdpa()") for name in phase.names()]
    short = [re.sub(r"^[^*]+\.(?=\w+\.\*)", "", path) for path in paths]
    is_clear = [sum(f".{other}".endswith(f".{label}") for other in paths) == 1 for label in short]
    labels = [label if clear else path for label, path, clear in zip(short, paths, is_clear, strict=True)]
    top = max((each.share for each in phase.modules), default=0) or 1
    rows = [_row(phase, each, label, top) for each, label in zip(phase.modules, labels, strict=True)]
    return ReportSection(title, "module", _COLUMNS, rows[:most], label_room=_LONGEST_LABEL)


def _rate(module: ModuleTime) -> str:
    if not module.ms:
        return ""
    if module.flops and module.flops >= _INTENSE * (module.bytes or 0):
        giga = module.flops / module.ms / 1e6
        return f"{words.figure(giga / 1e3)} TFLOP/s" if giga >= 100 else f"{words.figure(giga)} GFLOP/s"
    return f"{words.figure(module.bytes / module.ms / 1e6)} GB/s" if module.bytes else ""


def _inputs(module: ModuleTime) -> str:
    first = "".join(module.shapes[:1]).split()
    is_cut = len(first) > _MOST_SHAPES or len(module.shapes) > 1
    return " ".join(first[:_MOST_SHAPES]) + (",…" if is_cut else "")


def _row(phase: PhaseProfile, module: ModuleTime, label: str, top: float) -> ReportRow:
    has_children = module.ms_with_children > module.ms * 1.000001
    cells = {
        "class": module.kind,
        "calls": f"{module.calls:g}",
        "inputs": _inputs(module),
        "own": words.duration(module.ms),
        "share": f"{module.share:.1%}",
        "rate": _rate(module),
        "with children": words.duration(module.ms_with_children) if has_children else "",
        "if free": f"{module.gain:.2f}x" if module.gain and module.gain < 100 else "",
    }
    values = {"phase": _name(phase), **module.model_dump(by_alias=True), "shapes": "; ".join(module.shapes)}
    return ReportRow(
        module.path, phase.name, label, "", cells, values, time_ms=module.ms, bar=module.share / top
    )
