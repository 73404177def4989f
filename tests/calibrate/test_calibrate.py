import json

import mlx.core as mx
import pytest

from qsabench import Trial
from qsabench.jobs.calibrate import workload
from qsabench.report.of_calibration import lines_of_calibration
from qsabench.result.calibration import (
    Calibration,
    Detection,
    detections,
    smallest_resolved,
    suggested_threshold,
)


def trial(extra, verdict, speedup=1.0):
    params = {"extra": extra}
    return Trial(id="c", group="c", variant="c", params=params, status="ok", verdict=verdict, speedup=speedup)


def changed(*flagged):
    """How many of ten trials found 2%, 3%, 5% and 10%."""
    return [
        Detection(change_pct=change, trials=10, flagged=count, measured_pct=change)
        for change, count in zip(workload.CHANGES, flagged, strict=True)
    ]


def test_either_sign_is_a_false_alarm_but_only_the_right_one_a_find():
    verdicts = ["faster", "slower", "same", "inconclusive"]
    found = detections(
        [trial(extra, verdict, 100 / (100 + extra)) for extra in (5, 0) for verdict in verdicts]
    )
    assert [(each.change_pct, each.trials, each.flagged) for each in found] == [(0, 4, 2), (5, 4, 1)]
    assert [each.measured_pct for each in found] == pytest.approx([0, 5])


@pytest.mark.parametrize(
    ("flagged", "resolved"),
    [((8, 10, 10, 10), 2), ((7, 10, 10, 10), 3), ((10, 10, 3, 10), 10), ((10, 10, 10, 7), None)],
)
def test_a_change_is_resolved_when_it_and_all_larger_ones_are_found(flagged, resolved):
    assert smallest_resolved(changed(*flagged)) == resolved


@pytest.mark.parametrize(
    ("flagged", "spread", "threshold"),
    [((10, 10, 10, 10), 0.1, 2), ((10, 10, 10, 10), 3.1, 7), ((0, 0, 9, 9), 1, 5), ((0, 0, 0, 0), 1, 20)],
)
def test_the_threshold_clears_both_kinds_of_noise(flagged, spread, threshold):
    assert suggested_threshold(changed(*flagged), spread) == threshold


@pytest.mark.parametrize(("backend", "counted"), [("cpu", "abs"), ("metal", "abs"), ("metal", "async_eval")])
def test_the_workload_does_the_extra_work_that_it_claims(monkeypatch, backend, counted):
    steps = []
    for name in ("abs", "async_eval"):
        monkeypatch.setattr(mx, name, steps.append if name == counted else lambda _: None)
    case = workload.calibration(backend)
    for _, candidate in list(case.entries())[:8]:
        steps.clear()
        case.control(None)
        control = len(steps)
        candidate.fn(None)
        assert control == workload.STEPS
        assert 100 * (len(steps) - 2 * control) == candidate.params["extra"] * control


def test_a_short_calibration(cli, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    printed = cli("calibrate", "--seconds", 1, "--budget", 0.02, "--out", "machine.json").stdout
    found = Calibration.model_validate(json.loads((cli.folder / "machine.json").read_text()))
    assert printed.splitlines() == lines_of_calibration(found)
    unchanged, *others = found.detections
    assert [each.change_pct for each in others] == list(workload.CHANGES) and unchanged.trials >= 4
    assert found.false_alarm_rate == unchanged.flagged / unchanged.trials
    assert 0 < found.tick_ms <= found.floor_ms
    assert f"--threshold {suggested_threshold(others, found.process_spread_pct)}" in printed
    assert [path.name for path in cli.folder.iterdir()] == ["machine.json"]
    later = cli.json("run", workload.__file__, "--filter", "across_processes/*", "--blocks", 2)
    assert later["peaks"] == found.peaks.model_dump() and "Peak copy" in printed


@pytest.mark.parametrize(("flag", "value"), [("--seconds", "nan"), ("--budget", 0), ("--out", ".")])
def test_a_bad_flag_is_refused(cli, flag, value):
    assert flag in cli.refusal("calibrate", flag, value)
