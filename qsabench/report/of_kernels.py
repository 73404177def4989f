"""The GPU kernels of each side, for `run --kernels`."""

import re
from collections.abc import Iterable

from qsabench.report import words
from qsabench.report.model import Column, ReportRow, ReportSection
from qsabench.result.trial import KernelTime, Trial

_COLUMNS = [Column("count"), Column("time"), Column("share")]
# It leaves room for the figures in 80 columns.
_LONGEST_NAME = 52


def kernel_listings(trials: Iterable[Trial]) -> list[ReportSection]:
    """A case's trials share their control, so its kernels are listed once."""
    lists: dict[str, list[KernelTime]] = {}
    for trial in trials:
        for title, arm in ((f"the control of {trial.case}", trial.control), (trial.id, trial.candidate)):
            if arm and arm.kernels:
                lists.setdefault(title, arm.kernels)
    return [
        ReportSection(f"Kernels in one call of {title}", "kernel", _COLUMNS, _rows(kernels))
        for title, kernels in lists.items()
    ]


def _rows(kernels: list[KernelTime]) -> list[ReportRow]:
    total = sum(kernel.ms for kernel in kernels) or 1
    cells = [
        {"count": f"{each.count:.3g}", "time": words.duration(each.ms), "share": f"{each.ms / total:.0%}"}
        for each in kernels
    ]
    names = [_short(kernel.name) for kernel in kernels]
    return [ReportRow(name, "", name, "", figures, {}) for name, figures in zip(names, cells, strict=True)]


def _short(name: str) -> str:
    """Without namespaces and parameters. The JSON has the whole name."""
    name = re.sub(r"(\w+|\(anonymous namespace\))::", "", name)
    name = re.sub(r"(?<=[\w>])\([^()]*\)$", "", name)
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."
