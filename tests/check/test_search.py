"""The search through sizes, against a scripted worker and clock."""

import math
from dataclasses import replace

import pytest

from qsabench.jobs.check.requests import Build, CheckedBuild, ControlWork
from qsabench.jobs.check.search import Search
from qsabench.jobs.check.sizes import changed, sizes_in
from qsabench.result.trial import Counterexample, Trial
from qsabench.trial.pipeline import PairCost

GIVEN, EDGE = "the given inputs", "inputs[0] with other signs"


class Worker:
    """`wrong(seed, **params)` names the input on which the candidate fails. Only `shaping` sizes matter."""

    def __init__(self, wrong, params, shaping=("rows", "cols"), seconds=0.001, usable=lambda **_: True):
        self.wrong, self.params, self.shaping = wrong, params, shaping
        self.seconds, self.usable = seconds, usable
        self.now, self.asked = 0.0, []

    def ask(self, build, beside, seconds):
        params = self.params | build.params
        shape = [params[name] for name in self.shaping]
        work = ControlWork(
            str((shape, build.seed)), "", 4 * math.prod(shape), math.prod(shape), True, self.seconds
        )
        trial = Trial(id="op/fast", group="op", variant="fast", status="ok")
        self.now += self.seconds
        if not self.usable(**params):
            return CheckedBuild(build, "unusable", trial)
        if work.digest == beside.digest:
            return CheckedBuild(build, "repeated", trial, work)
        self.asked.append(params)
        name = self.wrong(seed=build.seed, **params)
        if not name or (name == EDGE and not seconds):
            return CheckedBuild(build, "agrees", trial, work)
        return CheckedBuild(
            build, "differs", trial.model_copy(update={"counterexample": Counterexample(input=name)}), work
        )

    def search(self, budget=10):
        given = self.ask(Build({}, 0), ControlWork(), math.inf)
        found = Search(self.ask, given, self.params, budget, lambda: self.now).failure()
        return found and (
            self.params | found.build.params,
            found.build.seed,
            found.trial.counterexample.input,
        )


def test_a_few_sizes_are_tried_however_long_each_compiles():
    worker = Worker(lambda **_: None, {"rows": 16, "cols": 16})

    def compiling(build, beside, seconds):
        worker.now += 20 * bool(build.params)
        return Worker.ask(worker, build, beside, seconds)

    worker.ask = compiling
    assert worker.search(budget=10) is None
    assert 1 + 3 <= len(worker.asked) <= 1 + 4


def test_a_size_stops_growing_before_the_candidate_gets_too_slow():
    worker = Worker(lambda **_: None, {"rows": 8, "cols": 8})

    def cubic(build, beside, seconds):
        cost = PairCost(seconds=(build.params.get("rows", 8) / 1000) ** 3)
        return replace(Worker.ask(worker, build, beside, seconds), cost=cost)

    worker.ask = cubic
    assert worker.search(budget=10) is None
    assert [max(each[name] for each in worker.asked) for name in ("rows", "cols")] == [1025, 65537]


MIB = 2**20


@pytest.mark.parametrize(
    ("takes", "largest"),
    [
        (lambda rows: {"peaks": (900 * MIB + rows, 1)}, 65537),
        (lambda rows: {"weights": 4096 * MIB + rows}, 65537),
        (lambda rows: {"seconds": 0.5 + rows / 1e6}, 65537),
        (lambda rows: {"peaks": (1, 8192 * rows)}, 65537),
        (lambda rows: {"peaks": (1, 32768 * rows)}, 16385),
        (lambda rows: {"peaks": (500 * MIB + 4 * rows**2, 1)}, 4097),
        (lambda rows: {"peaks": (300 * MIB, 16 * rows**2)}, 4097),
        (lambda rows: {"nbytes": 8192 * rows}, 16385),
        (lambda rows: {"nbytes": 8192 * rows, "peaks": (0, 0)}, 4097),
        (lambda rows: {"nbytes": 32 * MIB + 4096 * rows}, 16385),
        (lambda rows: {"nbytes": 4 * rows**2}, 4097),
    ],
)
@pytest.mark.parametrize("rows", [1, 2, 64])
def test_only_what_grows_with_a_size_holds_it_back(rows, takes, largest):
    worker = Worker(lambda **_: None, {"rows": rows}, shaping=["rows"])

    def costly(build, beside, seconds):
        found, cost = Worker.ask(worker, build, beside, seconds), takes(build.params.get("rows", rows))
        work = replace(found.work, nbytes=cost.get("nbytes", 1), weight_bytes=cost.get("weights", 0))
        return replace(found, work=work, cost=PairCost(cost.get("seconds", 0), cost.get("peaks", (1, 1))))

    worker.ask = costly
    assert worker.search() is None
    assert max(each["rows"] for each in worker.asked) == largest


@pytest.mark.parametrize(("peak", "is_found"), [(300 * MIB, True), (2000 * MIB, False)])
@pytest.mark.parametrize(("tile", "ragged"), [(1, None), (64, "unusable"), (64, "refused")])
def test_the_least_size_that_works_doubles_unless_the_peak_is_too_high(tile, ragged, peak, is_found):
    worker = Worker(lambda seed, rows: rows > tile and GIVEN, {"rows": tile}, shaping=["rows"])

    def costly(build, beside, seconds):
        found = Worker.ask(worker, build, beside, seconds)
        if build.params.get("rows", tile) % tile:
            return replace(found, finding=ragged, work=found.work if ragged == "refused" else ControlWork())
        return replace(found, work=replace(found.work, weight_bytes=4096 * MIB), cost=PairCost(0, (peak, 1)))

    worker.ask = costly
    assert worker.search() == (({"rows": 2 * tile}, 0, GIVEN) if is_found else None)


@pytest.mark.filterwarnings("error")
def test_sizes_that_lie_close_together_are_fitted_without_a_warning():
    worker = Worker(lambda **_: None, {"rows": 10**9}, shaping=["rows"], usable=lambda rows: rows > 10**9 - 2)
    assert worker.search() is None
    assert {"rows": 10**9 + 1} in worker.asked


def test_a_size_grows_past_those_that_the_candidate_refuses():
    worker = Worker(lambda seed, rows: rows > 65536 and GIVEN, {"rows": 16}, shaping=["rows"])

    def with_a_gap(build, beside, seconds):
        found, rows = Worker.ask(worker, build, beside, seconds), build.params.get("rows", 16)
        is_refused, cost = 128 < rows < 8192, PairCost(1e-5, (rows, rows))
        return replace(found, finding="refused") if is_refused else replace(found, cost=cost)

    worker.ask = with_a_gap
    assert worker.search() == ({"rows": 65537}, 0, GIVEN)


def test_sizes_are_whole_numbers_alone_or_in_lists():
    params = {"n": 8, "causal": True, "axis": -1, "eps": 1.0, "shape": [4, "x", 0], "dtype": "float16"}
    assert sizes_in(params) == {"n": 8, "shape[0]": 4, "shape[2]": 0}
    assert changed(params, {"n": 8, "shape[2]": 5}) == {"shape": [4, "x", 5]}


@pytest.mark.parametrize(
    ("is_wrong", "rows", "cols"),
    [
        (lambda rows, cols: cols % 16, 1, 1),
        (lambda rows, cols: cols > 16 and cols % 16, 1, 17),
        (lambda rows, cols: cols > 3000, 1, 3001),
        (lambda rows, cols: rows == 1 and cols > 5, 1, 6),
        (lambda rows, cols: rows % 2 and cols % 2 and min(rows, cols) > 2, 3, 3),
        (lambda rows, cols: rows > 2, 3, 1),
    ],
)
def test_a_fault_is_found_and_shrunk_to_its_least_sizes(is_wrong, rows, cols):
    worker = Worker(lambda seed, **sizes: is_wrong(**sizes) and GIVEN, {"rows": 8, "cols": 64})
    assert worker.search() == ({"rows": rows, "cols": cols}, 0, GIVEN)


def test_a_fault_that_needs_a_ragged_size_and_an_edge_value():
    worker = Worker(lambda seed, rows, cols: cols > 8 and cols % 8 and EDGE, {"rows": 8, "cols": 64})
    assert worker.search() == ({"rows": 1, "cols": 9}, 0, EDGE)


def test_shrinking_keeps_the_given_values():
    worker = Worker(lambda seed, rows, cols: GIVEN if cols > 20 else EDGE, {"rows": 8, "cols": 64})
    assert worker.search() == ({"rows": 1, "cols": 21}, 0, GIVEN)


def test_a_fault_of_some_seeds_keeps_its_seed():
    params, seed, _ = Worker(lambda seed, **_: seed % 5 == 2 and GIVEN, {"rows": 8, "cols": 64}).search()
    assert seed % 5 == 2
    assert params["rows"] * params["cols"] >= 64


def test_chance_among_few_outputs_is_no_mismatch():
    worker = Worker(lambda seed, rows, cols: rows == 1 and seed % 2 == 0 and GIVEN, {"rows": 8, "cols": 8})
    assert worker.search() is None
    assert {"rows": 1, "cols": 8} in worker.asked


def test_a_parameter_that_the_control_ignores_is_left_alone():
    worker = Worker(lambda seed, bits, **_: bits < 8 and GIVEN, {"rows": 8, "cols": 64, "bits": 8})
    assert worker.search() is None
    assert {each["bits"] for each in worker.asked} == {8}


def test_a_size_that_must_be_round_still_grows():
    worker = Worker(
        lambda seed, rows, cols: cols > 1024 and GIVEN,
        {"rows": 8, "cols": 64},
        usable=lambda rows, cols: cols % 32 == 0,
    )
    params, _, _ = worker.search()
    assert 1024 < params["cols"] <= 2048


def test_a_short_budget_goes_to_each_size_s_most_telling_values():
    worker = Worker(lambda **_: None, {"rows": 8, "cols": 64}, seconds=1)
    assert worker.search(budget=4) is None
    assert [tuple(each.values()) for each in worker.asked] == [(8, 64), (5, 64), (8, 43), (1, 64), (8, 1)]


def test_a_tiny_case_ends_early_and_is_searched_alike_each_time():
    workers = [Worker(lambda **_: None, {"rows": 8, "cols": 64}) for _ in range(2)]
    assert [each.search(budget=1000) for each in workers] == [None, None]
    assert 30 < len(workers[0].asked) < 100
    assert workers[0].asked == workers[1].asked


@pytest.mark.parametrize("side", [8, 512, 4096, 16384])
def test_memory_is_bounded(side):
    worker = Worker(lambda **_: None, {"rows": side, "cols": side})
    worker.search(budget=1000)
    largest = max(4 * each["rows"] * each["cols"] for each in worker.asked)
    assert 4 * side**2 < largest <= max(2**28, 1.5 * 4 * side**2)
