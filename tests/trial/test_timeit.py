from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.clocks.wall import WallClock
from qsabench.stats.alone import median_interval
from qsabench.trial.setup import Setup


def test_it_gives_a_median_its_interval_and_rates():
    x = mx.ones((32, 32))
    timing = qsabench.timeit(mx.abs, x, bytes=1e6, flops=1e9, blocks=4)
    assert len(timing.samples_ms) == 16 and timing.median_ms == np.median(timing.samples_ms)
    assert timing.median_ci[0] <= timing.median_ms <= timing.median_ci[1]
    assert timing.gb_per_s == pytest.approx(1 / timing.median_ms) == timing.tflop_per_s
    assert str(timing).startswith("abs: ") and "<svg" in timing._repr_html_()


def test_rates_are_given_as_for_measure():
    timing = qsabench.timeit(np.abs, np.ones(4), flops=lambda name: 1e9, blocks=1)
    assert timing.tflop_per_s == pytest.approx(1 / timing.median_ms)
    with pytest.raises(ValueError, match="flops should be a finite number"):
        qsabench.timeit(np.abs, np.ones(4), flops=-1, blocks=1)


@pytest.mark.parametrize(("ms", "codes"), [(0, ["near_empty"]), (1, [])])
def test_a_call_that_does_no_work_draws_a_warning(monkeypatch, ms, codes):
    now, x = [0], np.ones(4)

    def read():
        now[0] += 1000
        return now[0]

    def work():
        now[0] += ms * 10**6
        return x

    monkeypatch.setattr("qsabench.trial.timeit.Setup", partial(Setup, wall=WallClock(read, 1)))
    assert [each.code for each in qsabench.timeit(work, blocks=1, warmup=1, repeats=1).warnings] == codes


def test_outputs_need_not_repeat_or_be_arrays():
    dice = np.random.default_rng()
    assert qsabench.timeit(lambda: dice.random(4), budget=0.02).median_ms > 0
    assert qsabench.timeit([3, 1].sort, budget=0.02).name == "sort"


def test_lazy_work_that_is_not_returned_is_refused():
    def forgets(x):
        mx.abs(x)

    with pytest.raises(qsabench.InputError, match="Return arrays"):
        qsabench.timeit(forgets, mx.ones(4))


def test_errors_are_raised_and_the_inputs_kept():
    x = np.ones(4)
    with pytest.raises(ZeroDivisionError):
        qsabench.timeit(lambda x: 1 // 0, x)
    with pytest.raises(qsabench.InputError, match="changed its inputs"):
        qsabench.timeit(lambda x: np.add(x, 1, out=x), x)
    assert x.tolist() == [1] * 4
    with pytest.raises(qsabench.InputError, match="budget"):
        qsabench.timeit(np.abs, x, budgt=1)


@pytest.mark.parametrize("run", [1, 8])
def test_the_interval_covers_the_median_though_neighbours_share_their_noise(run):
    dice = np.random.default_rng(0)
    found = [median_interval(np.repeat(dice.lognormal(0, 0.1, 128 // run), run))[1] for _ in range(300)]
    assert np.mean([low <= 1 <= high for low, high in found]) >= 0.88


def test_text_in_place_of_a_function_is_explained():
    with pytest.raises(TypeError, match="takes a function"):
        qsabench.timeit("x @ x")
