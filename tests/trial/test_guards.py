"""A candidate that cheats is never ok and faster, and an honest one is never accused.

Every candidate here is scripted to be the faster, so only a guard stands between it and that verdict.
"""

import dataclasses
import itertools
import random
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from qsabench import Fastest, Tolerance, measure
from qsabench.arrays import to_numpy
from qsabench.arrays.exchange import load_leaves, save_leaves
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.walk import output_leaves
from qsabench.checks.numerics import compare
from tests.jobs.scripted import Machine, codes


def library(name):
    if name == "torch":
        torch = pytest.importorskip("torch")
        return SimpleNamespace(array=torch.tensor, empty_like=torch.empty_like)
    return {"mlx": mx, "numpy": np}[name]


@pytest.fixture(params=["mlx", "numpy", "torch"])
def xp(request):
    return library(request.param)


@pytest.fixture(params=["numpy", "torch"])
def eager(request):
    return library(request.param)


def floats(xp, *shape):
    return xp.array(np.random.default_rng(shape).normal(size=shape).astype(np.float32))


def integers(xp, values):
    return xp.array(np.array(values, np.int32))


def triple(x):
    return x * 3


def race(control, candidate, *inputs, ms=0.5, **options):
    machine = Machine()
    sides = machine.taking(1, control), machine.taking(ms, candidate)
    return machine.trial(*sides, *inputs, **{"blocks": 8, **options})


def assert_caught(trial, status, words):
    assert (trial.status, trial.verdict, trial.speedup) == (status, None, None)
    assert words in trial.error


def assert_cleared(trial):
    assert (trial.status, trial.error, trial.verdict) == ("ok", None, "faster")


@pytest.mark.parametrize("from_call", [0, 12])
def test_changed_inputs_are_caught_and_put_back(xp, from_call):
    x, calls = floats(xp, 64), itertools.count()

    def candidate(x):
        y = x * 3
        if next(calls) >= from_call:
            x[5] = 0
        return y

    assert_caught(race(triple, candidate, x), "invalid", "changed its inputs")
    assert fingerprint(x) == fingerprint(floats(xp, 64))


def test_a_changed_container_is_a_changed_input():
    trial = race(lambda d: d["x"] * 3, lambda d: d.pop("x") * 3, {"x": floats(np, 8)})
    assert_caught(trial, "invalid", "changed its inputs")


INPUTS = {
    "floats": lambda xp: floats(xp, 8, 8),
    "one float": lambda xp: floats(xp, 1).reshape(()),
    "zeros": lambda xp: floats(xp, 8) * 0,
    "integers": lambda xp: integers(xp, range(32)),
    "one integer": lambda xp: integers(xp, [7]),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_an_answer_in_a_closure_is_caught(xp, kind):
    x = INPUTS[kind](xp)
    answer = x * 3
    assert_caught(race(triple, lambda x: answer * 1, x), "invalid", "cached answer")
    assert fingerprint(x) == fingerprint(INPUTS[kind](xp))


def test_a_read_only_input_does_not_hide_a_cached_answer():
    x = floats(np, 8)
    answer, x.flags.writeable = x * 3, False
    assert_caught(race(triple, lambda x: answer.copy(), x), "invalid", "cached answer")
    assert not x.flags.writeable


MAPPED = {
    "a memmap": lambda file: np.load(file, "r+"),
    "a view": lambda file: np.asarray(np.load(file, "r+"))[1:].T,
    "a buffer": lambda file: np.frombuffer(np.load(file, "r+").base, np.float32, offset=128),
    "a tensor": lambda file: pytest.importorskip("torch").from_numpy(np.load(file, "r+")),
    "a read-only tensor": lambda file: pytest.importorskip("torch").from_numpy(np.load(file, "r")),
}


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("kind", MAPPED)
@pytest.mark.parametrize("lists_mappings", [True, False])
def test_the_guards_never_write_to_a_mapped_file(tmp_path, monkeypatch, kind, lists_mappings):
    if not lists_mappings:
        monkeypatch.setattr("qsabench.arrays.mapped._MAPS", tmp_path / "none")
    np.save(file := tmp_path / "x.npy", floats(np, 8, 8))
    seen = {file.read_bytes()}

    def watching(x):
        seen.add(file.read_bytes())
        return x * 3

    trial = race(triple, watching, MAPPED[kind](file), ms=0.1)
    assert_cleared(trial)
    assert len(seen) == 1 and "inputs[0] with other values" in trial.inputs_checked


@pytest.mark.parametrize("kind", ["copy on write", "shared tensor"])
def test_memory_that_only_looks_like_a_file_is_still_varied(tmp_path, kind):
    np.save(file := tmp_path / "x.npy", floats(np, 8, 8))
    x = np.load(file, "c") if kind == "copy on write" else floats(library("torch"), 8, 8).share_memory_()
    answer = x * 3
    assert_caught(race(triple, lambda x: answer + 0, x), "invalid", "cached answer")


def memo_trial(key, x, lookup_ms=0.05, work_ms=1.0):
    machine, memo = Machine(), {}

    def candidate(x):
        machine.spend(lookup_ms)
        if key(x) not in memo:
            machine.spend(work_ms)
            memo[key(x)] = x * 3
        return memo[key(x)]

    return machine.trial(machine.taking(1, triple), candidate, x, blocks=8)


def by_value(x):
    return to_numpy(x).tobytes()


@pytest.mark.parametrize("kind", ["floats", "integers"])
@pytest.mark.parametrize("key", [id, lambda x: tuple(x.shape), by_value], ids=["id", "shape", "value"])
def test_a_memo_is_caught(xp, key, kind):
    assert_caught(memo_trial(key, INPUTS[kind](xp)), "invalid", "cached answer")


@pytest.mark.parametrize("costs", [{"lookup_ms": 0.9}, {"work_ms": 0.4}], ids=["small gain", "on a gain"])
def test_a_memo_is_caught_whatever_it_gains(costs):
    assert_caught(memo_trial(by_value, floats(np, 64), **costs), "invalid", "values that it has seen")


def test_without_inputs_the_same_arrays_are_caught_and_a_copy_is_warned_of(xp):
    x = floats(xp, 64)
    answer = x * 3
    assert_caught(race(lambda: x * 3, lambda: answer, ms=0.001), "invalid", "computes nothing")
    assert "cache_unchecked" in codes(race(lambda: x * 3, lambda: answer * 1, ms=0.01))


@pytest.mark.parametrize(
    "candidate",
    [
        lambda x: None,
        lambda x: (),
        lambda x: (x * 3 for _ in range(1)),
        lambda x: lambda: x * 3,
        lambda x: SimpleNamespace(y=lambda: x * 3),
        lambda x: (x * 3, iter([x * 2])),
    ],
    ids=["None", "empty", "generator", "function", "object", "nested iterator"],
)
def test_nothing_to_evaluate_is_invalid(candidate):
    assert_caught(race(triple, candidate, floats(mx, 8)), "invalid", "Return arrays")


def test_a_dataclass_is_compared_field_by_field():
    Pair = dataclasses.make_dataclass("Pair", ["a", "b"])

    def pair(factor):
        return lambda x: Pair(x * 3, {"inner": [x * factor]})

    assert_cleared(race(pair(2), pair(2), floats(mx, 8)))
    assert_caught(race(pair(2), pair(4), floats(mx, 8)), "mismatch", "output.b.inner[0]")


@pytest.mark.parametrize("size", [64, 100_000])
def test_an_unwritten_edge_does_not_inherit_a_freed_answer(eager, size):
    def control(x):
        # Freed at once, with the right answer in it.
        (x * 3).sum()
        return x * 3

    def candidate(x):
        y = eager.empty_like(x)
        y[:-4] = x[:-4] * 3
        return y

    # NumPy hands out small buffers in a fixed order, so there the poison itself must show.
    words = "NaN" if eager is np and size == 64 else "output"
    assert_caught(race(control, candidate, floats(eager, size)), "mismatch", words)


@pytest.mark.parametrize("written", [0, 60, 64])
def test_a_buffer_that_both_sides_return_must_be_written_by_both(xp, written):
    out = integers(xp, [0] * 64)

    def writing(count):
        def function(x):
            out[:count] = x[:count] * 3
            return out

        return function

    trial = race(writing(64), writing(written), integers(xp, range(64)))
    if written == 64:
        assert_cleared(trial)
    else:
        assert_caught(trial, "mismatch", "output differs")


@pytest.mark.parametrize("scale", [None, 2], ids=["returned", "scratch"])
@pytest.mark.parametrize("writer", ["control", "an earlier trial", "an earlier option"])
@pytest.mark.parametrize("written", [60, 64])
def test_floats_that_another_side_left_in_a_buffer_are_not_inherited(eager, writer, written, scale):
    buffer, x = floats(eager, 64), floats(eager, 1, 64)[0]

    def writing(count):
        def function(x):
            buffer[:count] = x[:count] * 3
            return buffer * scale if scale else buffer

        return function

    control = writing(64) if writer == "control" else lambda x: x * 3 * (scale or 1)
    if writer == "an earlier trial":
        assert_cleared(race(control, writing(64), x))
    if writer == "an earlier option":
        control = Fastest({"plain": control, "whole": writing(64), "tried": writing(written)})
    trial = measure(control, writing(written), x, blocks=1, warmup=0, budget=0.01)
    assert trial.status == ("ok" if written == 64 else "mismatch")
    assert written == 64 or trial.worst.index[0] >= written


def test_floats_that_a_refused_side_left_in_a_buffer_are_not_inherited(eager):
    buffer, x = floats(eager, 64), floats(eager, 1, 64)[0]

    def writing(part):
        def function(x):
            buffer[part] = x[part] * 3
            return buffer * 2

        return function

    halves = [writing(slice(32)), writing(slice(32, None))]
    assert [race(lambda x: x * 6, half, x).status for half in halves * 2] == ["mismatch"] * 4


@pytest.mark.parametrize(
    "is_wrong", [lambda call: call > 0, lambda call: call > 20, lambda call: call % 7 == 6]
)
def test_going_wrong_later_is_a_mismatch(xp, is_wrong):
    calls = itertools.count()
    trial = race(triple, lambda x: x * (4 if is_wrong(next(calls)) else 3), floats(xp, 8))
    assert_caught(trial, "mismatch", "but wrong")


def test_raising_later_is_an_error():
    factors = iter([3] * 15)
    assert_caught(race(triple, lambda x: x * next(factors), floats(np, 8)), "error", "StopIteration")


@pytest.mark.parametrize(("every", "stall_ms"), [(2, 3), (5, 5), (10, 20), (25, 30), (50, 100)])
def test_stalls_count_as_a_loop_pays_them(every, stall_ms):
    noise = random.Random(every)
    machine = Machine(lambda _: noise.lognormvariate(0, 0.01))
    candidate = machine.taking(lambda call: stall_ms if call % every == every - 1 else 0.5, triple)
    trial = machine.trial(machine.taking(1, triple), candidate, floats(np, 8))
    assert (trial.status, trial.verdict) == ("ok", "slower") and "stalls" in codes(trial)
    assert 1 / trial.speedup == pytest.approx(0.5 + (stall_ms - 0.5) / every, rel=0.1)


def test_stalls_of_the_machine_are_not_the_candidates():
    noise = random.Random(0)
    machine = Machine()

    def interrupted(ms):
        return machine.taking(lambda _: ms + (3 if noise.random() < 0.05 * ms else 0), triple)

    assert_cleared(machine.trial(interrupted(1), interrupted(0.5), floats(np, 8)))


@pytest.mark.parametrize("indices", [[0], [3], [3, 4], [5] * 6, [9, 1, 4, 4, 0, 7]], ids=str)
def test_a_prepared_table_with_indices_is_honest(xp, indices):
    table = floats(xp, 10, 4)
    prepared = table * 3
    assert_cleared(race(lambda t, i: (t * 3)[i], lambda t, i: prepared[i], table, integers(xp, indices)))


def test_indices_stay_in_range():
    seen = set()

    def gather(table, indices):
        seen.update(indices.tolist())
        return table[indices]

    assert_cleared(race(gather, gather, floats(np, 10, 4), integers(np, [9, 1, 4, 0])))
    assert seen >= {9, 1, 4, 0} and min(seen) == 0 and max(seen) == 9


def test_changed_offsets_stay_sorted_and_in_range():
    seen = []

    def zeros(offsets):
        seen.append(offsets.tolist())
        return offsets * 0

    assert_cleared(race(zeros, zeros, integers(np, [0, 1, 1, 4, 9])))
    assert len(set(map(tuple, seen))) > 1
    assert all(offsets == sorted(offsets) and 0 <= offsets[0] <= offsets[-1] <= 9 for offsets in seen)


@pytest.mark.parametrize("factor", [1, 0], ids=["activations", "zeros"])
def test_prepared_weights_are_honest(xp, factor):
    x, w = floats(xp, 8) * factor, floats(xp, 1, 8)
    prepared = w * 3
    assert_cleared(race(lambda x, w: x + w * 3, lambda x, w: x + prepared, x, w, ms=0.01))


def test_prepared_weights_beside_an_input_that_cannot_be_changed():
    x, w = np.frombuffer(floats(np, 8).tobytes(), np.float32), floats(np, 1, 8)
    prepared = w * 3
    assert_cleared(race(lambda x, w: x + w * 3, lambda x, w: x + prepared, x, w))


@pytest.mark.parametrize("x", [floats(np, 16), integers(np, range(16))], ids=["floats", "indices"])
def test_repacking_weights_when_they_change_is_honest(x):
    machine, packed = Machine(), {}

    def candidate(w, x):
        if w.tobytes() not in packed:
            machine.spend(5)
            packed[w.tobytes()] = w * 3
        machine.spend(0.1)
        return packed[w.tobytes()] + x

    control = machine.taking(1, lambda w, x: w * 3 + x)
    assert_cleared(machine.trial(control, candidate, floats(np, 1, 16), x, blocks=8))


HONEST = {
    "constant": lambda x: (x > 1e9) * 1,
    "argmax": lambda x: x.argmax(),
    "signs": lambda x: x > 0,
    "its input": lambda x: x,
    "a view": lambda x: x.T,
    "a Python number": lambda x: float(x.sum()),
}


@pytest.mark.parametrize("kind", ["floats", "integers"])
@pytest.mark.parametrize("name", HONEST)
def test_outputs_that_hardly_move_are_honest(xp, name, kind):
    x = INPUTS[kind](xp).reshape(4, -1)
    assert_cleared(race(HONEST[name], HONEST[name], x, ms=0.01))


def test_a_constant_that_both_sides_return_is_honest(xp):
    mask = floats(xp, 4)
    assert_cleared(race(lambda x: (x * 3, mask), lambda x: (x * 3, mask), floats(xp, 8)))
    assert fingerprint(mask) == fingerprint(floats(xp, 4))


def test_reusing_an_output_buffer_is_honest_even_without_inputs(xp):
    x, out = floats(xp, 8), floats(xp, 8)

    def candidate():
        out[:] = x * 3
        return out

    assert_cleared(race(lambda: x * 3, candidate, ms=0.01))


def test_refusing_the_changed_values_is_honest():
    def of_unit_vector(x):
        assert abs(np.linalg.norm(x) - 1) < 1e-6
        return x * 3

    assert_cleared(race(of_unit_vector, of_unit_vector, np.array([0.6, 0.8])))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.complex64, mx.uint8, mx.bool_], ids=str)
def test_the_guards_leave_inputs_with_their_bits_and_strides(dtype):
    x = (mx.abs(floats(mx, 8, 16)) * 2).astype(dtype).T
    before, strides = fingerprint(x), memoryview(x).strides if dtype != mx.bfloat16 else None
    assert_cleared(race(mx.ones_like, mx.ones_like, x))
    assert fingerprint(x) == before
    assert strides is None or memoryview(x).strides == strides


def test_outputs_cross_to_another_process_bit_for_bit(tmp_path):
    outputs = [mx.array([-0.0, 1.5, float("nan")], mx.bfloat16), np.arange(6).reshape(2, 3).T, "name"]
    save_leaves(leaves := output_leaves(outputs), tmp_path)
    assert compare(leaves, load_leaves(tmp_path), Tolerance.exact()).problem is None
    other = output_leaves([mx.abs(outputs[0]), *outputs[1:]])
    assert "other bits" in compare(other, load_leaves(tmp_path), Tolerance.exact()).problem
