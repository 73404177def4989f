"""A calibration as lines of text."""

from qsabench.report import words
from qsabench.result.calibration import Calibration


def lines_of_calibration(found: Calibration) -> list[str]:
    unchanged, largest = found.detections[0], found.detections[-1].change_pct
    resolved = f"{found.smallest_resolved_pct:g}%" if found.smallest_resolved_pct else f"over {largest:g}%"
    facts = {
        "False alarms": f"{found.false_alarm_rate:.0%} "
        f"({unchanged.flagged} of {unchanged.trials} identical pairs)",
        "Smallest change resolved": f"{resolved}, with {found.budget:g} s of sampling",
        "Clock floor": f"{words.duration(found.floor_ms)} for the smallest call; "
        f"ticks of {words.duration(found.tick_ms)}",
        "Between processes": f"identical code differs by {found.process_spread_pct:.1f}% (rms)",
        "Threshold for CI": f"qsabench gate --threshold {found.suggested_threshold_pct:g}",
    }
    if peaks := found.peaks:
        facts["Peak copy"] = f"{words.figure(peaks.copy_gb_per_s)} GB/s, read and written"
        facts["Peak matmul"] = f"{words.figure(peaks.matmul_tflop_per_s)} TFLOP/s in {peaks.matmul_dtype}"
    table = [
        f"{f'+{each.change_pct:g}%':>10}{words.change(each.measured_pct):>10}"
        f"{f'{each.flagged} of {each.trials}':>11}"
        for each in found.detections
    ]
    return [
        f"calibrate · {words.hardware(found.environment, [found.clock])}",
        "",
        f"{'extra work':>10}{'measured':>10}{'flagged':>11}",
        *table,
        "",
        *(f"{name + ':':<26}{text}" for name, text in facts.items()),
    ]
