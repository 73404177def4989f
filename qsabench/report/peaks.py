"""Rates as shares of the peaks that `calibrate` measured."""

from collections.abc import Sequence
from dataclasses import replace

from qsabench.report import words
from qsabench.report.model import Column, ReportRow, ReportSection
from qsabench.result.schema import Peaks

# A narrow terminal drops it before the rate that it belongs to.
PEAK_COLUMN = Column("peak", drop_priority=3)


def with_shares(sections: Sequence[ReportSection], peaks: Peaks | None) -> list[ReportSection]:
    return [
        replace(section, rows=[_with_share(row, peaks) for row in section.rows]) if peaks else section
        for section in sections
    ]


def peak_legend(sections: Sequence[ReportSection], peaks: Peaks | None) -> str:
    if not peaks or not any(row.cells[PEAK_COLUMN.title] for section in sections for row in section.rows):
        return ""
    return (
        f" peak = the rate's share of {words.figure(peaks.copy_gb_per_s)} GB/s or of "
        f"{words.figure(peaks.matmul_tflop_per_s)} TFLOP/s in {peaks.matmul_dtype}, as calibrated; a warm "
        "cache or another dtype can exceed 100%."
    )


def _with_share(row: ReportRow, peaks: Peaks) -> ReportRow:
    flops, moved = (
        rate / peak if (rate := row.values[name]) else None
        for name, peak in (("tflop_per_s", peaks.matmul_tflop_per_s), ("gb_per_s", peaks.copy_gb_per_s))
    )
    # Of two rates, the one nearer to its peak is the limit.
    shown = max(
        (moved or 0) if "GB/s" in row.cells else 0,
        (flops or 0) if row.cells.keys() & {"TFLOP/s", "GFLOP/s"} else 0,
    )
    text = "" if not shown else "<1%" if shown < 0.01 else f"{shown:.0%}"
    return replace(
        row,
        cells={**row.cells, PEAK_COLUMN.title: text},
        values={**row.values, "share_of_matmul_peak": flops, "share_of_copy_peak": moved},
    )
