"""`qsabench check`, from the command line to the saved result."""

import shlex

import pytest

from qsabench import read_result
from qsabench.base.errors import InputError
from tests.commands import call
from tests.conftest import PATIENCE

BENCH = """
import os, time
import numpy as np, qsabench

def total(x):
    return x.sum(-1)

def no_tail(x):
    return x[:, : max(16, x.shape[1] // 16 * 16)].sum(-1)

def only_tiles(x):
    assert x.shape[1] % 16 == 0
    return total(x)

def zero_padded_max(x):
    return np.pad(x, [(0, 0), (0, -x.shape[1] % 16)]).max(-1)

@qsabench.benchmark(cases=[{"cols": 32, "kind": "it's"}, {"cols": 17, "kind": "skipped"}])
def sums(cols, kind, rows=4, token="", fast=True):
    if kind == "skipped" or rows == 1:
        raise qsabench.Skip("Not here.")
    assert fast is True
    candidates = {"no_tail": no_tail, "only_tiles": only_tiles, "backwards": lambda x: total(x[:, ::-1])}
    return qsabench.Case(inputs=(np.random.rand(rows, cols),), control=total, candidates=candidates)

@qsabench.benchmark(shape=[(2, 16)])
def peak(shape):
    assert type(shape) is tuple
    x = 1 + np.random.rand(*shape)
    return qsabench.Case(inputs=(x,), control=lambda x: x.max(-1), candidates={"padded": zero_padded_max})
"""
TROUBLE = """
import os, time
import numpy as np, qsabench

def unless_one(trouble):
    def side(x):
        if len(x) == 1:
            trouble(x)
        return x * 2
    return side

SIDES = {
    "fine": lambda x: x + x,
    "greedy": lambda x: x + x + np.zeros((len(x), len(x)), np.uint8)[0],
    "crashes": unless_one(lambda x: os.abort()),
    "hangs": unless_one(lambda x: time.sleep(600)),
    "writes": unless_one(lambda x: x.fill(3)),
}

@qsabench.benchmark()
def op(control, candidate, n=2):
    sides = {"control": SIDES[control], "candidates": {"it": SIDES[candidate]}}
    return qsabench.Case(inputs=(np.random.rand(n),), **sides)
"""
WEIGHTS = """
import numpy as np, qsabench

@qsabench.benchmark()
def layer(tokens=256, width=600):
    weights = np.ones((width, 20 * width), np.float32)
    control, candidate = lambda x: 2 * x * weights[0].sum(), lambda x: (x + x) * weights[0].sum()
    return qsabench.Case(inputs=(np.random.rand(tokens),), control=control, candidates={"it": candidate})
"""
LOSSY = """
import numpy as np, qsabench

@qsabench.benchmark()
def product(rows=16, cols=16, bits=8):
    np.random.seed(0)
    def rounded(x):
        step = np.maximum(np.abs(x).max(), 1e-300) / 2 ** (bits - 1)
        return np.round(x / step) * step
    return qsabench.Case(
        inputs=(np.random.randn(rows, cols), np.random.randn(cols)),
        control=np.matmul,
        candidates={"int8": lambda x, w: rounded(x) @ w},
        tolerance=qsabench.Tolerance(relative_rmse=0.03),
    )
"""
EVEN_ONLY = """
import numpy as np, qsabench

def build(x):
    if len(x) % 2:
        raise qsabench.InputError("The length must be even.")
    return lambda x: x + x

@qsabench.benchmark()
def doubled(n=4):
    sides = {"control": lambda x: 2 * x, "candidates": {"it": qsabench.Deferred(build)}}
    return qsabench.Case(inputs=(np.random.rand(n),), **sides)
"""
SMALL = """
import numpy as np, qsabench

@qsabench.benchmark()
def histogram(bins=4):
    compared = {"it": lambda ids: (ids[:, None] == np.arange(bins)).sum(0)}
    sides = {"control": lambda ids: np.bincount(ids, minlength=bins), "candidates": compared}
    return qsabench.Case(inputs=(np.random.randint(0, bins, 70),), **sides)

@qsabench.benchmark()
def table(tokens=2):
    cos = np.tile(np.cos(np.arange(tokens)[:, None] * np.random.rand(32)), (1, 2))
    halves = {"it": lambda x, cos: x * np.tile(cos[:, :32], (1, 2))}
    return qsabench.Case(inputs=(np.random.randn(tokens, 64), cos), control=np.multiply, candidates=halves)
"""


def check(*arguments, code):
    assert (call("check", *arguments, "--out", "out.json") or 0) == code
    return read_result("out.json")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    (folder / "my bench.py").write_text(BENCH)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("qsabench.jobs.check.search._ROUNDS", 2)
        check(folder / "my bench.py", "--set=token=" + "Zq8x" * 5, "--budget", 600, "--seed", 3, code=1)
    return (folder / "out.json").rename(folder / "saved.json")


@pytest.fixture
def trials(saved, monkeypatch):
    monkeypatch.chdir(saved.parent)
    return {trial.variant: trial for trial in read_result(saved).trials}


def test_trials_keep_the_ids_of_run_and_have_no_times(trials, capsys):
    call("list", "my bench.py")
    listed = capsys.readouterr().out
    assert {name: trial.status for name, trial in trials.items()} == {
        "no_tail": "mismatch", "only_tiles": "ok", "backwards": "ok", "*": "skipped", "padded": "mismatch",
    }  # fmt: skip
    for name in ("no_tail", "only_tiles", "backwards", "padded"):
        assert trials[name].id in listed
        assert (trials[name].verdict, trials[name].speedup, trials[name].order) == (None, None, [])


def test_a_counterexample_is_the_smallest_and_private(trials, saved):
    example = trials["no_tail"].counterexample
    assert (example.input, example.seed) == ("the given inputs", 3)
    assert example.params == {"cols": 17, "kind": "it's", "rows": 2}
    assert example.arrays[0].shape == [2, 17]
    assert trials["no_tail"].error.startswith("With cols=17, rows=2: ")
    assert "Zq8x" not in saved.read_text()
    assert str(saved.parent) not in saved.read_text()


def test_a_ragged_size_meets_an_edge_value(trials):
    example = trials["padded"].counterexample
    # A single number is never varied.
    assert example.params == {"shape": [1, 2]}
    assert example.input != "the given inputs"
    assert 1 < example.arrays[0].values[0] < 2


@pytest.mark.parametrize("name", ["no_tail", "padded"])
def test_the_command_reproduces_it_at_any_budget(trials, name):
    example = trials[name].counterexample
    program, command, *arguments = shlex.split(example.command)
    assert (program, command) == ("qsabench", "check")
    (again,) = check(*arguments, "--budget", 1e-9, code=1).trials
    assert (again.status, again.sizes_checked) == ("mismatch", [])
    assert trials[name].error.endswith(again.error)
    assert again.counterexample.model_dump(exclude={"command"}) == example.model_dump(exclude={"command"})


def test_refused_sizes_are_listed_and_skipped_ones_do_not_count(trials):
    assert {"cols=21", "cols=33"} <= set(trials["only_tiles"].inputs_refused)
    assert {"cols=16", "rows=5"} <= set(trials["only_tiles"].sizes_checked)
    assert {"cols=1", "cols=33", "cols=1025"} <= set(trials["backwards"].sizes_checked)
    assert "rows=1" not in trials["backwards"].sizes_checked + trials["backwards"].inputs_refused


def test_a_size_that_a_builder_calls_a_mistake_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench.py").write_text(EVEN_ONLY)
    monkeypatch.setattr("qsabench.jobs.check.search._ROUNDS", 0)
    (trial,) = check("bench.py", "--budget", 600, code=0).trials
    assert "n=5" in trial.inputs_refused and "n=8" in trial.sizes_checked


def test_shards_merge_with_each_other_and_not_with_a_run(trials):
    flags = "my bench.py", "--variant", "backwards", "--variant", "only_tiles", "--budget", 0.01
    for command, shard, out in (
        ("check", "1/2", "a.json"),
        ("check", "2/2", "b.json"),
        ("run", "2/2", "c.json"),
    ):
        call(command, *flags, "--shard", shard, "--out", out)
    assert not call("merge", "a.json", "b.json", "--out", "both.json")
    merged = read_result("both.json")
    assert (merged.timed, merged.complete, len(merged.trials)) == (False, True, 3)
    with pytest.raises(InputError, match="command: check -> run"):
        call("merge", "a.json", "c.json", "--out", "mixed.json")


@pytest.mark.parametrize(
    ("control", "candidate", "status", "message"),
    [
        ("fine", "crashes", "error", "With n=1: The worker aborted"),
        ("fine", "hangs", "error", "With n=1: The worker timed out"),
        ("fine", "writes", "invalid", "With n=1: The candidate changed its inputs"),
        ("crashes", "fine", "ok", ""),
        ("hangs", "fine", "ok", ""),
    ],
)
def test_trouble_at_a_size_fails_only_the_candidate(cli, monkeypatch, control, candidate, status, message):
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr("qsabench.jobs.check.search._ROUNDS", 0)
    monkeypatch.setattr("qsabench.jobs.check.check.COMPILING_SECONDS", 0.5)
    cli.write("bench.py", TROUBLE)
    flags = ["--set", f"control={control}", "--set", f"candidate={candidate}", "--budget", 600]
    flags += ["--timeout", 4 * PATIENCE] if candidate == "hangs" else []
    (trial,) = check("bench.py", *flags, code=int(status != "ok")).trials
    assert (trial.status, (trial.error or "")[: len(message)]) == (status, message)
    if status == "ok":
        assert "n=3" in trial.sizes_checked and "n=1" not in trial.sizes_checked
    else:
        assert "--set n=1" in trial.counterexample.command


@pytest.mark.parametrize(
    ("control", "candidate", "largest"),
    [("fine", "fine", 65537), ("fine", "greedy", 16385), ("greedy", "fine", 16385)],
)
def test_a_size_stops_growing_before_a_side_takes_too_much_memory(
    cli, monkeypatch, control, candidate, largest
):
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr("qsabench.jobs.check.search._ROUNDS", 0)
    cli.write("bench.py", TROUBLE)
    flags = ["--set", f"control={control}", "--set", f"candidate={candidate}", "--budget", 600]
    (trial,) = check("bench.py", *flags, code=0).trials
    assert max(int(name.removeprefix("n=")) for name in trial.sizes_checked) == largest


def test_weights_hold_back_only_the_sizes_that_shape_them(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr("qsabench.jobs.check.search._ROUNDS", 0)
    monkeypatch.setattr("qsabench.jobs.check.search.LARGER", (1025, 4097))
    cli.write("bench.py", WEIGHTS)
    (trial,) = check("bench.py", "--budget", 600, code=0).trials
    assert {"tokens=4097", "width=1025"} <= set(trial.sizes_checked)
    assert "width=4097" not in trial.sizes_checked


def test_honest_lossy_code_passes_at_few_outputs_and_keeps_its_bits(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr("qsabench.jobs.check.search._ROUNDS", 2)
    cli.write("bench.py", LOSSY)
    (trial,) = check("bench.py", "--budget", 600, code=0).trials
    assert "rows=1" in trial.sizes_checked
    assert not any("bits" in name for name in trial.sizes_checked)


def test_an_array_that_a_size_makes_constant_keeps_its_values(cli, monkeypatch):
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr("qsabench.jobs.check.search._ROUNDS", 0)
    monkeypatch.setattr("qsabench.jobs.check.search.LARGER", ())
    cli.write("bench.py", SMALL)
    histogram, table = check("bench.py", "--budget", 600, code=0).trials
    assert "bins=1" in histogram.sizes_checked
    assert "tokens=1" in table.sizes_checked
