"""Trials without a candidate, charts against a size, long labels, and notebooks."""

import pytest

from qsabench.report import markdown, page, terminal
from qsabench.result.read import read_result
from tests.report.awkward import awkward_result
from tests.result.made import result, save, trial

PEAKS = {"copy_gb_per_s": 400.0, "matmul_tflop_per_s": 9.0, "matmul_dtype": "float32"}


def sized(variant, rows, control, candidate, **fields):
    own = {"id": f"op/{variant}[rows={rows}]", "params": {"rows": rows}, "bytes": 1e6 * rows}
    return trial(variant, control, candidate, noise=0, **own | fields)


def test_a_benchmark_without_a_candidate_has_times_and_rates_and_no_verdict(report_of):
    report = report_of(result(sized("self", 100, 1, 1), sized("self", 400, 2, 2), peaks=PEAKS))
    text = terminal.render(report).plain
    assert text.splitlines()[2:5] == [
        "benchmark               time  GB/s  peak  status",
        "op[rows=100]  1.00 ms ±0.00%   100   25%  ok",
        "op[rows=400]  2.00 ms ±0.00%   200   50%  ok",
    ]
    assert "2 trials: 2 ok." in text and "speedup" not in text + markdown.render(report)
    assert [each.speedup for each in report.saved.trials] == [1, 1]


def test_both_rates_are_shown_with_the_share_of_the_nearer_peak(report_of):
    (row,) = report_of(result(sized("self", 100, 1, 1, flops=4.5e9), peaks=PEAKS)).rows()
    assert [row.cells[title] for title in ("TFLOP/s", "GB/s", "peak")] == ["4.50", "100", "50%"]


def test_its_noise_is_no_finding_but_a_candidate_named_self_keeps_its_verdict(report_of):
    noisy = trial("self", 1, 1, verdict="inconclusive", seconds_to_decide=20.0)
    assert report_of(result(noisy, trial())).conclusion == "2 trials: 1 ok, 1 faster."
    assert report_of(result(trial("self", same_as_control=False))).conclusion == "1 trial: 1 faster."


def test_time_and_rate_are_drawn_against_the_size_under_the_peak(report_of):
    report = report_of(result(sized("a", 400, 4, 2), sized("a", 100, 2, 1), peaks=PEAKS))
    time, rate = report.sections[0].charts
    assert [(c.name, c.xs, c.ys) for c in time.curves] == [
        ("control", [100, 400], [2, 4]),
        ("a", [100, 400], [1, 2]),
    ]
    assert rate.curves[1].ys == pytest.approx([100, 200]) and list(rate.levels.values()) == [400]
    assert "measured peak, 400 GB/s" in page.render(report)
    assert not report_of(result(sized("a", 1, 2, 1), sized("b", 1, 2, 1))).sections[0].charts


@pytest.mark.parametrize(
    ("grid", "names"),
    [
        ([{"n": n, "unroll": unroll} for n in (1024, 65536) for unroll in (1, 2, 4)], ["1,024", "65,536"]),
        ([{"shape": [64, 64]}, {"shape": [8, 8]}], ["8x8", "64x64"]),
        ([{"shape": [2, 8]}, {"shape": [8, 2]}, {"shape": [8, 8]}], None),
    ],
)
def test_the_size_is_the_widest_sweep_and_may_be_a_shape(report_of, grid, names):
    trials = [trial(id=f"op/fused[{at}]", params=params) for at, params in enumerate(grid)]
    charts = report_of(result(*trials)).sections[0].charts
    assert (list(charts[0].x_names.values()) if charts else None) == names


def test_long_labels_lose_their_names_and_not_their_line(report_of):
    def long(tokens, **fields):
        params = {
            "selection": "overlapping",
            "context": 131072,
            "tokens": tokens,
            "layer": f"q4:{tokens}x2048",
        }
        return trial(noise=0, id=f"op/fused[{tokens}]", params=params, **fields)

    lines = terminal.render(report_of(result(long(1), long(4096)))).plain.splitlines()
    assert lines[2] == "variant=fused, selection=overlapping, context=131072"
    assert [line.split()[:3] for line in lines[3:6]] == [
        ["tokens", "layer", "control"],
        ["1", "q4:1x2048", "2.00"],
        ["4096", "q4:4096x2048", "2.00"],
    ]


def test_columns_that_do_not_fit_follow_in_a_second_table(report_of):
    wide = trial("v" * 34, noise=0, kl=1e-3, top1=0.99, items=1.0, item_unit="tok")
    wide["control"] |= {"items_per_s": 500.0, "reference_error": 1e-3}
    wide["candidate"] |= {"items_per_s": 1000.0, "reference_error": 1e-3}
    lines = terminal.render(report_of(result(wide))).plain.splitlines()
    first, *rest = (line for line in lines if line.startswith("v" * 34))
    assert "2.000x" in first and "faster" in first and "99%" in rest[-1] and max(map(len, lines)) <= 80


def test_a_notebook_gets_tables_and_plots_with_users_text_as_text(tmp_path):
    saved = read_result(save(tmp_path / "r.json", awkward_result()))
    for shown in (saved, *saved.trials):
        cell = shown._repr_html_()
        assert "<table" in cell and not any(tag in cell for tag in ("<style", "<script", "<img", "<html"))
    assert "<svg" in saved.trials[0]._repr_html_() and "2.00" in saved.trials[0]._repr_html_()
