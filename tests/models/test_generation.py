"""What generation does beyond one prompt in one piece: batches, pieces, windows and new positions."""

import itertools
import math
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest

from qsabench import InputError
from qsabench.case.case import resolve
from qsabench.case.witness import Opinion
from qsabench.models import generation, inspection, phases
from qsabench.models.generation import InABatch
from qsabench.models.load import load
from qsabench.models.positions import Positions
from qsabench.models.reference import Recording
from qsabench.models.variant import patch_in, patched, replace_modules, stock
from qsabench.suites.model import model_benchmarks
from tests.models.tiny import tiny_model
from tests.models.trials import only, remarks, trials

HEAD = "import mlx.core as mx, qsabench\nfrom mlx_lm.models import cache, llama\n"
NO_MASK = """
def attend(q, k, v, cache, scale, mask):
    mask = "causal" if q.shape[2] > 1 else None
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
def patch(model):
    llama.scaled_dot_product_attention = attend
"""
ROPE = """
def patch(model):
    qsabench.replace_modules(model, "layers.*.self_attn.rope", lambda rope: lambda x, offset=0: {})
"""
RESTARTS = ROPE.format("rope(x, offset=offset * (x.shape[2] == 1))")
WINDOW = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}


def prefill(model, write, source, **settings):
    return trials(model, write("change.py", HEAD + source), decode=0, **settings)["prefill"]


@pytest.mark.parametrize("tolerance", [None, {"kl": 1e-4}])
@pytest.mark.parametrize(("source", "setting"), [(NO_MASK, "a batch of two"), (RESTARTS, "in two pieces")])
def test_a_patch_that_is_right_for_one_whole_prompt_fails(llama, write, source, setting, tolerance):
    trial = prefill(llama, write, source, tolerance=tolerance)
    assert trial.status == "mismatch" and setting in trial.error and trial.kl < 1e-6, trial.error


def test_a_gates_head_is_judged_by_what_its_base_saved(llama, write, tmp_path):
    def witness():
        case = model_benchmarks({"model": llama})[0](prefill=4, model=llama)
        return resolve(case.control, case.inputs).witness

    witness().save(tmp_path / "base")
    assert witness().judge(tmp_path / "base") == Opinion()
    with patched(load(llama), patch_in(write("change.py", HEAD + NO_MASK))).edits:
        assert "a batch of two" in witness().judge(tmp_path / "base").problem


def test_a_model_may_clip_its_own_weights_in_every_call(llama, write, monkeypatch):
    def clipping(self, x, call=nn.RMSNorm.__call__):
        self.weight = mx.clip(self.weight, -9, 9)
        return call(self, x)

    monkeypatch.setattr(nn.RMSNorm, "__call__", clipping)
    found = trials(llama, write("change.py", "def patch(model): pass"), prefill=2, decode=1)
    assert [trial.status for trial in found.values()] == ["ok", "ok"]


def test_a_patch_that_refuses_a_batch_is_told_so(llama, write):
    trial = prefill(llama, write, ROPE.format("rope(x, offset=int(offset))"))
    assert trial.status == "ok" and "could not be checked on a batch" in remarks(trial)[0]


def test_a_dropped_window_fails_or_is_said_to_be_out_of_reach(llama, write, tmp_path, monkeypatch):
    model = tiny_model(tmp_path, "llama", **WINDOW)
    source = NO_MASK.replace('"causal" if q.shape[2] > 1 else None', 'mask if len(q) > 1 else "causal"')
    assert "longer than the sliding window" in prefill(model, write, source).error
    monkeypatch.setitem(generation._MOST_WORK, generation.active_backend(), 0)
    trial = prefill(model, write, source)
    assert trial.status == "ok" and "sliding window of 24 tokens" in remarks(trial)[0]
    assert prefill(model, write, source, prefill=48).status == "mismatch"


def test_the_batch_gives_each_prompts_own_logits(llama):
    loaded = load(llama)
    loaded.model.set_dtype(mx.float32)
    text = loaded.tokens(6, 2)
    found = only(InABatch(text).outputs(stock(loaded))).reshape(2, 2, -1).swapaxes(0, 1)
    alone = [text[:1], mx.concatenate([text[1:, :2], text[1:, 4:]], axis=1)]
    assert mx.allclose(found, mx.concatenate([loaded.model(each)[:, -2:] for each in alone]), atol=0.02)


def test_a_batch_can_be_timed(llama, write):
    found = trials(llama, batch=3)
    assert [(each.status, each.items) for each in found.values()] == [("ok", 36), ("ok", 3)]
    loaded = load(llama)
    loaded.model.set_dtype(mx.float32)
    logits = only(phases.Prefill(loaded, 5, 3).outputs(stock(loaded)))
    assert mx.allclose(logits[-3:], loaded.model(loaded.tokens(6, 3))[:, -1], atol=0.02)
    with pytest.raises(InputError, match="batch should be a whole number"):
        phases.Prefill(loaded, 5, 0)


def test_a_later_worker_does_not_run_the_controls_checks_again(llama, write, tmp_path, monkeypatch):
    monkeypatch.setenv("QSABENCH_SCRATCH", str(tmp_path / "scratch"))
    source = ROPE.format("rope(x.astype(mx.float32), offset=offset).astype(x.dtype)")
    first = prefill(llama, write, source)
    for owner, name in ((Recording, "of"), (Recording, "rounded_outputs"), (inspection.Reference, "of")):
        monkeypatch.delattr(owner, name)
    again = prefill(llama, write, source)
    assert (again.status, again.limits, remarks(again)) == ("ok", first.limits, [])


@pytest.mark.parametrize("cost_of_a_new_position", [0, 1])
def test_samples_move_on_if_a_new_position_costs_more(llama, cost_of_a_new_position):
    loaded, now, offsets = load(llama), [0.0], []

    def remembering(rope):
        def call(x, offset=0):
            now[0] += 1 + cost_of_a_new_position * (offset not in offsets)
            offsets.append(offset)
            return rope(x, offset=offset)

        return call

    variant = patched(loaded, lambda model: replace_modules(model, "layers.0.self_attn.rope", remembering))
    positions = Positions(loaded, phases.Decode(loaded, 4, 3), lambda: now[0])
    positions.look_at(variant)
    seen, sides = max(offsets), itertools.cycle([variant, stock(loaded)])
    starts = [positions.timed_state(next(sides)).cache[0].offset for _ in range(4)]
    assert starts == ([23, 26, 29, 32] if cost_of_a_new_position else [5] * 4) and seen < 23


@pytest.mark.parametrize(("positions_a_trace", "moves_on"), [(1, True), (4, True), (1000, False)])
def test_tracing_is_found_without_a_clock(llama, positions_a_trace, moves_on):
    def traced(rope):
        same = mx.compile(lambda x, _: x)
        return lambda x, offset=0: rope(same(x, offset // positions_a_trace), offset=offset)

    loaded = load(llama)
    positions = Positions(loaded, phases.Decode(loaded, 4, 3), lambda: 0.0)
    positions.look_at(patched(loaded, lambda model: replace_modules(model, "rope", traced)))
    assert positions.moves_on == moves_on


def test_positions_that_shift_alike_for_q_and_k_are_honest(llama, write):
    trial = prefill(llama, write, ROPE.format("rope(x, offset=offset + 3)"))
    assert (trial.status, remarks(trial)) == ("ok", [])


def test_a_patch_that_is_traced_at_each_position_is_timed_at_new_ones(llama, write, monkeypatch):
    monkeypatch.setattr(Positions, "look_at", lambda self, _: setattr(self, "moves_on", True))
    source = "OFFSETS = llama.OFFSETS" + ROPE.format("OFFSETS.append(offset) or rope(x, offset=offset)")
    monkeypatch.setattr("mlx_lm.models.llama.OFFSETS", offsets := [], raising=False)
    trial = trials(llama, write("change.py", HEAD + source), prefill=4, decode=2)["decode"]
    assert trial.status == "ok" and "each sample decodes further on" in remarks(trial)[0]
    assert max(each for each in offsets if isinstance(each, int)) > 23


def test_a_slow_model_is_called_few_times(write, monkeypatch):
    # As in the `model` scenario. Each of an NVIDIA GPU's further clocks would add its samples.
    monkeypatch.setattr("qsabench.trial.timing.clocks_for", lambda *_: ["queued"])
    monkeypatch.setattr("qsabench.checks.side._SLOW_SECONDS", 0)
    monkeypatch.setattr("qsabench.checks.guards.hidden_state._WORTH_A_SLOW_RUN", math.inf)
    source = """
    import mlx.core as mx, mlx.nn as nn
    CALLS = []
    class Counted(nn.Sequential):
        def __call__(self, x): return CALLS.append(1) or super().__call__(x)
    def build(): return Counted(nn.Linear(64, 64)), (mx.random.normal((8, 64)),)
    """
    patch = write("change.py", "import mlx.nn as nn\ndef patch(model): nn.quantize(model, 32, 8)")
    trial = trials(write("slow.py", source) + ":build", patch, {"relative_rmse": 0.1})["forward"]
    assert trial.status == "ok" and trial.inputs_checked and trial.candidate.peak_memory_bytes
    # The tests' settings add a warm-up call of each side.
    assert len(sys.modules["slow"].CALLS) <= 16 + 2
