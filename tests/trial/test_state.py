"""Functions with state: in `state=`, where it is timed and compared, or elsewhere, where it is refused."""

import copy
import itertools
import json
import random
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
import pytest

import qsabench
from qsabench import Candidate, Case, Result
from qsabench.arrays import library_of
from qsabench.arrays.walk import Role, arrays_in, state_leaves
from qsabench.checks.guards import hidden_state
from qsabench.checks.inputs import GuardedInputs
from qsabench.report import terminal
from qsabench.report.of_result import report_of_result
from qsabench.result.settings import Settings
from qsabench.trial.pipeline import run_trial
from qsabench.trial.setup import Setup
from tests.jobs.helpers import QUICK
from tests.jobs.scripted import Machine, codes, work_of

measure = partial(qsabench.measure, blocks=1, warmup=0, budget=0.05)
X = mx.arange(1.0, 9.0)


class Cache:
    keys = None


def append(x, cache):
    cache.keys = x[None] if cache.keys is None else mx.concatenate([cache.keys, x[None]])
    return cache.keys.sum(0)


def scripted(machine, control, candidate, *inputs, repeats=None, **case):
    blank = qsabench.Trial(id="b/c", group="b", variant="c", status="skipped")
    settings = Settings(blocks=8, warmup=1, repeats=repeats)
    setup = Setup(Case(control=control, **case), GuardedInputs(inputs), settings, machine.clock)
    return run_trial(blank, setup, Candidate(control), Candidate(candidate))


def test_a_decode_step_equals_itself_and_has_a_rate():
    trial = measure(append, append, X, state=Cache, steps=4, items=(2, "tok"))
    assert (trial.status, trial.steps, trial.repeats % 4, trial.equal_fraction) == ("ok", 4, 0, 1)
    assert trial.candidate.items_per_s == pytest.approx(2e3 / trial.candidate.mean_ms)
    assert "tok/s" in terminal.render(report_of_result(Result(trials=[trial]))).plain


@pytest.mark.parametrize(("rate", "status"), [(0.01, "ok"), (0.02, "mismatch")])
def test_an_adam_step_is_compared_through_its_module_and_optimiser(rate, status):
    def step(rate, x, state):
        model, optimiser = state
        optimiser.learning_rate = rate
        loss, gradients = nn.value_and_grad(model, lambda: model(x).square().sum())()
        optimiser.update(model, gradients)
        optimiser.learning_rate = 1
        return loss

    trial = measure(
        partial(step, 0.01), partial(step, rate), X, state=lambda: (nn.Linear(8, 4), optimizers.Adam(1))
    )
    assert trial.status == status and (status == "ok" or trial.worst.output.startswith("state[0]."))


def test_a_torch_training_step_equals_itself():
    torch = pytest.importorskip("torch")

    def make():
        model = torch.nn.Linear(8, 4)
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(scale, x, state):
        state[1].zero_grad()
        (scale * state[0](x).sum()).backward()
        state[1].step()

    x = torch.arange(8.0)
    assert measure(partial(step, 1), partial(step, 1), x, state=make, steps=2).status == "ok"
    assert measure(partial(step, 1), partial(step, 2), x, state=make, steps=2).status == "mismatch"


def test_each_step_is_compared():
    def wrong_at_the_third(x, cache):
        return append(x, cache) * (2 if len(cache.keys) == 3 else 1)

    assert "step 3 output" in measure(append, wrong_at_the_third, X, state=Cache, steps=4).error


def test_an_operation_in_place_may_return_nothing():
    def add(times, x, total):
        total += times * x

    inputs, state = np.arange(8.0), partial(np.zeros, 8)
    assert measure(partial(add, 1), partial(add, 1), inputs, state=state, steps=3).status == "ok"
    assert measure(partial(add, 1), partial(add, 2), inputs, state=state).error.startswith("state has")
    other_kind = Candidate(lambda x, totals: add(1, x, totals[0]), state=lambda: [state()])
    assert "Return a result" in measure(partial(add, 1), other_kind, inputs, state=state).error


@pytest.mark.parametrize(("kept", "status"), [(1, "ok"), (0, "mismatch")])
def test_another_kind_of_state_is_held_to_one_more_step(kept, status):
    def running_sum(x, state):
        total = state["total"] + x
        state["total"] = kept * total
        return total

    trial = measure(append, Candidate(running_sum, state=lambda: {"total": mx.zeros(8)}), X, state=Cache)
    assert trial.status == status
    assert "state_unchecked" in codes(trial) if kept else "step 2 output" in trial.error


def test_a_prefill_that_stores_nothing_is_wrong():
    assert measure(append, lambda x, cache: x * 1, X, state=Cache).status == "mismatch"


@pytest.mark.parametrize(
    ("stored", "words"),
    [({}, "left as it began"), ({"keys": -X, "calls": 1}, "state.keys"), ({"keys": X, "calls": 1}, None)],
)
def test_a_state_in_another_structure_is_still_held_to_what_it_shares(stored, words):
    def storing(stored):
        return lambda x, cache: cache.update(stored) or x + 1

    trial = measure(storing({"keys": X}), storing(stored), X, state=dict)
    assert (trial.status, codes(trial).count("state_unchecked")) == (("mismatch", 0) if words else ("ok", 1))
    assert not words or words in trial.error


@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (2, "mismatch"), (0, "mismatch")])
def test_gradients_in_a_torch_state_are_compared(factor, status):
    torch = pytest.importorskip("torch")

    def step(factor, x, layer):
        loss = layer(x).square().sum()
        if factor:
            (factor * loss).backward()
        return loss.detach()

    trial = measure(
        partial(step, 1), partial(step, factor), torch.ones(8), state=lambda: torch.nn.Linear(8, 4)
    )
    assert trial.status == status


@pytest.mark.parametrize(("rate", "status"), [(0.00401, "ok"), (0, "mismatch"), (-0.004, "mismatch")])
def test_an_update_within_the_weights_rounding_is_still_checked(rate, status):
    def step(rate, gradient, state):
        state["w"] = state["w"] - rate * gradient

    def weights():
        return {"w": mx.random.normal((32, 32)).astype(mx.bfloat16)}

    gradient = mx.random.normal((32, 32), key=mx.random.key(1)).astype(mx.bfloat16)
    trial = measure(partial(step, 0.004), partial(step, rate), gradient, state=weights)
    assert trial.status == status and (status == "ok" or "what the steps change" in trial.error)


@pytest.mark.parametrize("xp", [mx, np])
@pytest.mark.parametrize(("resets", "status"), [(False, "invalid"), (True, "mismatch")])
def test_a_state_function_that_returns_one_buffer_hides_no_missing_write(xp, resets, status):
    buffer = xp.zeros(8)

    def state():
        if resets:
            buffer[:] = 0
        return buffer

    def writing(count):
        return lambda x, cache: cache.__setitem__(slice(count), x[:count])

    for _ in range(2):
        trial = measure(writing(8), writing(4), xp.arange(1.0, 9), state=state)
        assert trial.status == status and (resets or "one array every time" in trial.error)


def test_a_copied_cache_is_not_copied_again_inside_the_clock():
    filled, weights = mx.contiguous(mx.zeros(2**18)), mx.contiguous(mx.ones(2**20))

    def write(x, state):
        state["cache"][:8] = x

    def state():
        return {"cache": copy.deepcopy(filled), "weights": weights}

    setup = Setup(Case(control=write, state=state), GuardedInputs([X]), Settings())
    work, before = setup.bind("control", Candidate(write)).work, mx.get_active_memory()
    call = work.ready(1)
    assert mx.get_active_memory() - before < weights.nbytes
    assert library_of(X).peak_memory(lambda: call(1), [X]) < filled.nbytes / 2


@pytest.mark.parametrize("beside", [1, 2**16])
def test_a_cache_that_grows_in_a_closure_is_refused(beside):
    def decoder(cache):
        def step(x):
            cache.scratch = mx.zeros(beside)
            return mx.eval(append(x, cache), cache.scratch) or cache.keys[-1]

        return step

    trial = measure(decoder(Cache()), decoder(Cache()), X)
    assert trial.status == "invalid" and "grows with every call" in trial.error


def test_a_state_that_is_never_the_same_is_named():
    calls = itertools.count()
    trial = measure(lambda x, _: x, lambda x, _: x, X, state=lambda: {"started": next(calls)})
    assert trial.status == "invalid" and "state.started" in trial.error and "`state=`" not in trial.error


def test_the_state_is_built_outside_the_clock_and_evaluated_inside_it():
    def lazily(x, cache):
        cache.keys = x * 2
        return x + 1

    made = []
    work = work_of(lazily, X, state=lambda: made.append(Cache()) or made[-1], steps=2)
    made.clear()
    call = work.ready(4)
    assert len(made) == 2
    call(4)
    assert len(made) == 2 and not any(library_of(X).unstarted_work(cache.keys) for cache in made)


@pytest.mark.parametrize(("compare_state", "lazy"), [(True, [False] * 3), (False, [False, True, True])])
def test_a_state_that_the_outputs_read_is_evaluated_at_its_last_step(compare_state, lazy):
    seen, caches = [], []

    def step(x, cache):
        seen.append(cache.keys is not None and bool(library_of(x).unstarted_work(cache.keys)))
        caches.append(cache)
        cache.keys = x + 1
        return x * 2

    case = Case(control=step, state=Cache, steps=3, compare_state=compare_state)
    work = Setup(case, GuardedInputs([X]), Settings()).bind("control", Candidate(step)).work
    seen.clear()
    work.ready(6)(6)
    assert seen == lazy * 2
    assert not any(library_of(X).unstarted_work(cache.keys) for cache in caches)


@pytest.mark.parametrize("repeats", [None, 1, 3, 20])
def test_the_verdict_does_not_depend_on_repeats(repeats):
    """The control's cost grows with its state, and the candidate's does not."""
    machine = Machine()

    def step(cost, x, seen):
        seen.append(1)
        machine.spend(cost(len(seen)))
        return x + len(seen)

    sides = partial(step, lambda length: length), partial(step, lambda _: 1.5)
    trial = scripted(machine, *sides, np.ones(4), state=machine.taking(50, list), steps=5, repeats=repeats)
    assert (trial.control.median_ms, trial.speedup) == pytest.approx((3, 2), rel=0.001)


def test_peak_memory_includes_the_state():
    trial = measure(lambda x, _: x + 1, lambda x, _: x + 1, X, state=lambda: mx.arange(2.0**20))
    assert trial.control.peak_memory_bytes >= 2**22


@pytest.mark.parametrize(
    "sample",
    [mx.random.categorical, lambda x: np.random.rand(8) + random.random()],
    ids=["MLX", "NumPy and Python"],
)
def test_a_sampler_equals_itself_and_the_generators_are_left_as_they_were(sample):
    def drawn(between):
        qsabench.arrays.seed_generators(7)
        between()
        return mx.random.uniform().item(), np.random.rand(), random.random()

    logits = mx.zeros((64, 100))
    assert measure(sample, sample, logits).status == "ok"
    assert drawn(lambda: measure(sample, sample, logits)) == drawn(lambda: None)


@pytest.mark.parametrize("shared", [True, False])
def test_state_in_a_closure_is_refused_and_not_called_wrong(shared):
    caches = [Cache(), Cache()]
    trial = measure(lambda x: append(x, caches[0]), lambda x: append(x, caches[not shared]), X)
    assert trial.status == "invalid" and "`state=`" in trial.error


def test_changing_an_input_points_to_state():
    assert "`state=`" in measure(np.abs, lambda x: np.add(x, 1, out=x), np.ones(4)).error


def test_a_control_that_fills_an_input_object_is_refused():
    def storing(x, cache):
        mx.eval(keys := x * 2)
        cache.keys = keys
        return x + 1

    trial = measure(storing, lambda x, cache: x + 1, X, Cache())
    assert trial.status == "invalid" and "`state=`" in trial.error
    cache = Cache()
    assert "hidden_state" in codes(measure(lambda x: storing(x, cache), lambda x: x + 1, X))


def test_an_input_object_may_cache_something_once():
    def scaled(x, tables):
        tables.keys = mx.arange(8.0) if tables.keys is None else tables.keys
        return x * tables.keys

    trial = measure(scaled, scaled, X, Cache())
    assert trial.status == "ok" and "hidden_state" not in codes(trial)


@pytest.mark.parametrize(("ms", "status"), [(5, "invalid"), (0.01, "ok")])
@pytest.mark.parametrize("in_place", [False, True])
def test_work_left_unevaluated_in_a_closure_is_refused_if_it_matters(monkeypatch, in_place, ms, status):
    machine, cache = Machine(), Cache()
    cache.keys = mx.zeros(8)
    monkeypatch.setattr(hidden_state, "finish", machine.taking(ms, mx.eval))

    def lazily(x):
        if in_place:
            cache.keys[:] = x * 2
        else:
            cache.keys = x * 2
        return x + 1

    trial = scripted(machine, machine.taking(1, lambda x: x + 1), machine.taking(1, lazily), X)
    assert trial.status == status and (status == "ok" or "unevaluated" in trial.error)


def test_arrays_are_reached_through_attributes_slots_modules_and_cycles():
    @dataclass(slots=True)
    class Slotted:
        keys: object
        parent: object = None

    state = [Slotted(X), {"layer": nn.RMSNorm(4), object(): 3}]
    state[0].parent = state
    paths = list(map(str, state_leaves(state)))
    assert {"state[0].keys", "state[1].layer.weight", "state[1][1]"} <= set(paths)
    assert len(arrays_in(state)) == len(arrays_in(lambda: state, Role.HELD)) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"state": Cache()},
        {"state": nn.Identity()},
        {"steps": 0},
        {"steps": 1.5},
        {"items": 5},
        {"items": ("a", 1)},
    ],
)
def test_slips_in_the_fields_are_named(fields):
    with pytest.raises(TypeError, match=next(iter(fields))):
        Case(control=append, **fields)


def test_state_serves_run_tune_and_golden(cli):
    cli.write(
        "bench.py",
        """
        import os
        import numpy as np, qsabench

        def build(config):
            def add(x, total):
                total += x * config["times"] * int(os.environ.get("FACTOR", 1))
            return add

        @qsabench.benchmark(n=[8])
        def add(n):
            space = qsabench.Space(build, times=[2, 1])
            options = {"state": lambda: np.zeros(n), "steps": 3, "space": space}
            return qsabench.Case(inputs=(np.ones(n),), control=build({"times": 1}), **options)
        """,
    )
    assert [each["status"] for each in cli.json("run", "bench.py", *QUICK, code=1)["trials"]] == [
        "mismatch",
        "ok",
    ]
    cli("tune", "bench.py", "--table", "t.json", *QUICK)
    assert '"times": 1' in json.dumps(json.loads((cli.folder / "t.json").read_text()))
    cli("golden", "record", "bench.py", "--out", "g.jsonl")
    assert "state" in cli("golden", "check", "g.jsonl", env={"FACTOR": "2"}, code=1).stdout


def test_a_torch_module_among_the_inputs_is_guarded_and_keeps_its_recorded_hash():
    torch = pytest.importorskip("torch")
    inputs = GuardedInputs([layer := torch.nn.Linear(2, 2)])
    assert inputs.hash == GuardedInputs([type("Linear", (), {})()]).hash
    layer.weight.data += 1
    assert inputs.are_changed()


@pytest.mark.parametrize("seed", range(5))
def test_a_cache_that_a_queue_would_copy_is_always_timed_with_waits(seed):
    def write(new, cache):
        cache["keys"][:, 7:8] = new
        return cache["keys"][:, 4:8]

    def state():
        return {"keys": mx.contiguous(mx.zeros((8, 2048, 64)))}

    options = {"state": state, "steps": 8, "clock": "queued", "blocks": 1, "warmup": 1, "seed": seed}
    assert qsabench.measure(write, write, mx.ones((8, 1, 64)), **options).waits


@pytest.mark.parametrize(
    ("layers", "counts", "undone"), [(2, False, None), (1, True, "state.1"), (0, True, "state.0")]
)
def test_a_side_that_stores_only_a_part_is_wrong(layers, counts, undone):
    def prefill(layers, counts, x, cache):
        cache.update({layer: x + layer for layer in range(layers)}, **{"offset": len(x)} if counts else {})
        return x + 1

    trial = measure(partial(prefill, 2, True), partial(prefill, layers, counts), X, state=dict)
    assert trial.status == ("mismatch" if undone else "ok")
    assert not undone or f"{undone} is left as it began" in trial.error


@pytest.mark.parametrize(("stray", "status"), [(0, "ok"), (0.01, "mismatch"), (float("nan"), "mismatch")])
def test_a_gradient_that_is_zero_but_for_rounding_is_judged_beside_the_others(stray, status):
    torch = pytest.importorskip("torch")

    def step(flipped, x, layer):
        y = layer(x.flip(0) if flipped else x)
        loss = (y - y.mean(0)).square().sum()
        loss.backward()
        layer.bias.grad += stray if flipped else 0
        return loss.detach()

    x = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    trial = measure(partial(step, False), partial(step, True), x, state=lambda: torch.nn.Linear(8, 40))
    assert trial.status == status and (status == "ok" or "bias.grad" in trial.error)


@pytest.mark.parametrize("clears", ["before", "after", "after, to zeros"])
@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (2, "mismatch")])
def test_a_training_step_may_reload_its_model_and_clear_gradients_in_any_way(clears, factor, status):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 4)
    weights = copy.deepcopy(layer.state_dict())

    def state():
        layer.load_state_dict(weights)
        return layer, torch.optim.SGD(layer.parameters(), 0.1)

    def step(clears, factor, x, state):
        layer, optimizer = state
        if clears == "before":
            optimizer.zero_grad()
        (factor * (loss := layer(x).square().mean())).backward()
        optimizer.step()
        if clears != "before":
            optimizer.zero_grad(set_to_none=clears == "after")
        return loss.detach()

    trial = measure(partial(step, clears, 1), partial(step, clears, factor), torch.randn(8), state=state)
    assert (trial.status, codes(trial).count("zero_output")) == (status, 0)


@pytest.mark.parametrize("other", [False, True])
def test_gradients_may_be_cleared_in_another_way_than_the_controls(other):
    torch = pytest.importorskip("torch")

    def step(to_none, x, layer):
        layer(x).square().mean().backward()
        layer.weight.data -= layer.weight.grad
        layer.zero_grad(set_to_none=to_none)
        return layer(x).detach()

    sides = partial(step, other), partial(step, not other)
    assert measure(*sides, torch.ones(8), state=lambda: torch.nn.Linear(8, 4)).status == "ok"


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
@pytest.mark.parametrize("size", [2**-7, 2**-4, 1])
@pytest.mark.parametrize(("factor", "status"), [(1, "ok"), (0.5, "mismatch"), (1.3, "mismatch")])
def test_an_update_is_judged_by_its_own_size(dtype, size, factor, status):
    rate = 128 * size * mx.finfo(dtype).eps / 8

    def step(gradient, state):
        state["w"] = state["w"] - rate * gradient

    def wide(gradient, state):
        state["w"] = (state["w"] - factor * rate * gradient.astype(mx.float32)).astype(dtype)

    gradient = mx.random.normal((64, 64), key=mx.random.key(1)).astype(dtype)
    trial = measure(step, wide, gradient, state=lambda: {"w": mx.random.normal((64, 64)).astype(dtype)})
    assert (trial.status, codes(trial).count("narrow")) == (status, 0)


@pytest.mark.parametrize(
    ("own", "status"), [(lambda: None, "ok"), (dict, "mismatch"), (lambda: [X], "mismatch")]
)
def test_a_state_of_its_own_must_store_something(own, status):
    candidate = Candidate(lambda x, _: x + 1, state=own)
    assert measure(lambda x, cache: (append(x, cache), x + 1)[1], candidate, X, state=Cache).status == status


def test_a_random_state_is_not_a_random_input_again():
    seen = []
    qsabench.arrays.seed_generators(0)
    x = mx.random.normal((8,))
    measure(lambda x, state: seen.append(state) or x, lambda x, _: x, x, state=lambda: mx.random.normal((8,)))
    assert not mx.array_equal(seen[0], x)


def test_the_same_unread_work_on_both_sides_is_no_fault():
    layer, x = nn.BatchNorm(8), mx.random.normal((16, 8), key=mx.random.key(0))
    assert measure(lambda x: nn.relu(layer(x)), lambda x: mx.maximum(layer(x), 0), x).status == "ok"


@pytest.mark.parametrize(("wrong_at", "status"), [(None, "ok"), (7, "mismatch")])
def test_later_steps_are_compared_from_a_file(monkeypatch, wrong_at, status):
    def step(wrong_at, x, count):
        count.append(1)
        return (x * (len(count) + (len(count) == wrong_at))).astype(mx.bfloat16)

    monkeypatch.setattr("qsabench.arrays.exchange._ROOM_BYTES", 0)
    monkeypatch.setattr("qsabench.checks.side._MOST_KEPT_BYTES", 0)
    trial = measure(partial(step, None), partial(step, wrong_at), X, state=list, steps=8)
    assert trial.status == status and (status == "ok" or "step 7 output" in trial.error)
