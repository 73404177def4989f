"""Each layer is judged on the control's own inputs, and the module at fault is named."""

import mlx.nn as nn
import pytest

from qsabench.case.case import resolve
from qsabench.checks.numerics import Numerics
from qsabench.models.stages import layers_of
from qsabench.suites.model import model_benchmarks
from tests.models.trials import remarks, trials

DEEP = """
import mlx.core as mx, mlx.nn as nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.RMSNorm(64), nn.Linear(64, 64)
    def __call__(self, x): return x + 0.02 * self.up(self.norm(x))
def build():
    model = nn.Sequential(nn.Linear(64, 64), *(Block() for _ in range(12)), nn.Linear(64, 64, bias=False))
    model.set_dtype(mx.bfloat16)
    return model, (mx.random.normal((32, 64)).astype(mx.bfloat16),)
"""


def patched_deep(write, change, model=DEEP, **settings):
    write("deep.py", model)
    source = f"import mlx.core as mx, mlx.nn as nn, qsabench, deep\ndef patch(model):\n    {change}"
    return trials("deep.py:build", write("change.py", source), **settings)["forward"]


def test_an_error_that_builds_up_is_traced_to_its_source(write):
    trial = patched_deep(write, "for block in model.layers[1:-1]: block.up.bias += 0.8")
    assert trial.status == "mismatch" and "diverges is layers.1.up (Linear)" in trial.error, trial.error
    assert "relative_rmse" in trial.error and "scale" in trial.limits


@pytest.mark.parametrize(
    "change",
    [
        "model.layers[2].up.bias *= 0",
        "model.layers[2].up.bias *= 0; return mx.compile(model)",
        "model.layers[2].up.bias *= 0; model.layers[2] = mx.compile(model.layers[2])",
        "model.layers[2].up.bias *= 0; return nn.Sequential(model)",
    ],
)
def test_a_fault_that_the_outputs_hide_is_a_mismatch(write, change):
    trial = patched_deep(write, change)
    assert trial.status == "mismatch" and trial.error.startswith("On the control's own inputs, layers.2")
    assert "diverges is layers.2.up (Linear)" in trial.error and trial.relative_rmse < 0.01


def test_the_users_tolerance_decides_alone(write):
    trial = patched_deep(write, "model.layers[2].up.bias *= 0", tolerance={"relative_rmse": 0.05})
    assert (trial.status, remarks(trial)) == ("ok", [])


@pytest.mark.parametrize(
    "change",
    [
        "block = model.layers[2]; block.norm.weight *= 3; block.up.weight /= 3",
        "f = nn.Linear.__call__; nn.Linear.__call__ = lambda m, x: f(m, x + mx.zeros(1)).astype(x.dtype)",
        "return mx.compile(model)",
    ],
)
def test_work_that_moves_within_a_layer_and_other_rounding_pass(write, change):
    trial = patched_deep(write, change)
    assert (trial.status, remarks(trial)) == ("ok", [])


@pytest.mark.parametrize(
    "change",
    [
        # The residual stream is doubled from the first linear layer to the last.
        "first, *blocks, last = model.layers; first.weight *= 2; first.bias *= 2; last.weight /= 2\n"
        "    for block in blocks: block.up.weight *= 2; block.up.bias *= 2",
        "b = model.layers[3]; model.layers[3] = lambda x: x + b.up(b.norm(x)) / 50 + 1e-4",
    ],
)
def test_layers_that_cannot_be_judged_alone_are_named(write, change):
    trial = patched_deep(write, change)
    assert trial.status == "ok" and "judged only through the model's outputs" in remarks(trial)[0]


PARTS = """
import mlx.core as mx, mlx.nn as nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weak, self.scores, self.strong = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)
    def __call__(self, x):
        return x + self.strong(x) + 0.04 * self.weak(x) + mx.softmax(self.scores(x), -1) * 8
def build():
    model = nn.Sequential(Block(), Block())
    model.set_dtype(mx.bfloat16)
    return model, (mx.random.normal((8, 64)).astype(mx.bfloat16),)
"""


@pytest.mark.parametrize(
    ("change", "status"),
    [("model.layers[1].weak.bias *= 0", "mismatch"), ("model.layers[1].scores.bias += 0.25", "ok")],
)
def test_a_module_is_judged_under_its_layers_rounding_unless_the_layer_ignores_it(write, change, status):
    trial = patched_deep(write, change, PARTS)
    assert trial.status == status and (status == "ok" or "inputs, layers.1.weak is off" in trial.error)


ATTENTION = """
import mlx.core as mx, mlx.nn as nn
def rotated(x): return nn.RoPE(32)(x)
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.q_norm, self.k_norm = nn.RMSNorm(32), nn.RMSNorm(32)
    def __call__(self, x):
        q, k = rotated(self.q_norm(self.q(x))), rotated(self.k_norm(self.k(x)))
        return self.out(mx.softmax(q @ k.swapaxes(1, 2) / 4, -1) @ self.v(x))
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.attention, self.mlp = nn.Linear(1, 32), Attention(), nn.Linear(32, 32)
    def __call__(self, x, t):
        x = x + 0.01 * self.attention(x)
        return x + self.mlp(x) + self.time(t)
class Net(nn.Sequential):
    def __call__(self, x, t): return self.layers[1](self.layers[0](x, t), t)
def build():
    model = Net(Block(), Block())
    model.set_dtype(mx.bfloat16)
    return model, (mx.random.normal((1, 24, 32)).astype(mx.bfloat16), mx.array([0.5], mx.bfloat16))
"""
NO_ROPE = "deep.rotated = lambda x: x"
EACH = "qsabench.replace_modules(model, '{}', {})"


@pytest.mark.parametrize(
    "change",
    [
        NO_ROPE,
        f"{NO_ROPE}; {EACH.format('layers.*', 'mx.compile')}",
        f"{NO_ROPE}\n    for each in model.layers: each.attention.q.weight *= 3; each.attention.q.bias *= 3",
        "nn.RMSNorm.__call__ = lambda self, x: mx.fast.rms_norm(x, None, self.eps)",
        EACH.format("layers.1.attention", "lambda m: lambda x: 1.5 * m(x)"),
    ],
    ids=["no rope", "compiled", "after honest work", "two modules", "a module that holds others"],
)
def test_a_fault_in_a_weak_branch_is_a_mismatch(write, change):
    trial = patched_deep(write, change, ATTENTION)
    assert trial.status == "mismatch" and ".attention" in trial.error, trial.error


@pytest.mark.parametrize(
    ("change", "status"),
    [(NO_ROPE, "mismatch"), ("a = model.attention; a.v.weight *= 3; a.v.bias *= 3; a.out.weight /= 3", "ok")],
)
def test_a_model_without_layers_is_one_itself(write, change, status):
    trial = patched_deep(write, change, ATTENTION.replace("Net(Block(), Block())", "Block()"))
    assert (trial.status, remarks(trial)) == (status, [])


def test_two_modules_may_make_up_for_each_other(write):
    change = "a = model.layers[1].attention; a.q_norm.weight *= 3; a.k_norm.weight /= 3"
    trial = patched_deep(write, change, ATTENTION)
    assert (trial.status, remarks(trial)) == ("ok", [])


@pytest.mark.parametrize(
    ("source", "is_wrong"), [(ATTENTION, False), (ATTENTION.replace("nn.RoPE(32)", ""), True)]
)
def test_a_gates_head_may_rename_its_layers(write, tmp_path, source, is_wrong):
    def witness(name, text):
        model = write(name, text) + ":build"
        case = model_benchmarks({"model": model})[0](model=model)
        return resolve(case.control, case.inputs).witness

    witness("base.py", ATTENTION).save(tmp_path / "base")
    source = source.replace("self.layers", "self.blocks").replace(
        "    model.set_dtype", "    model.blocks = model.pop('layers')\n    model.set_dtype"
    )
    opinion = witness("head.py", source).judge(tmp_path / "base")
    assert (bool(opinion.problem), opinion.remarks) == (is_wrong, [])


def test_masked_keys_may_differ_while_the_others_round_otherwise(write):
    model = ATTENTION.replace("self.v(x))", "(self.v(x) * (mx.arange(24) < 12)[:, None]))").replace(
        "0.01", "4"
    )
    other = "lambda m: lambda x: (m(x.astype(mx.float32)) * (mx.arange(24) < 12)[:, None]).astype(x.dtype)"
    trial = patched_deep(write, EACH.format("attention.v", other), model)
    assert (trial.status, remarks(trial)) == ("ok", [])


def test_a_patch_may_not_keep_the_first_timestep(write):
    change = EACH.format("time", "lambda m: lambda t, kept={}: kept.setdefault(0, m(t))")
    assert patched_deep(write, change, ATTENTION).status == "mismatch"


def test_a_layers_fault_stands_where_the_trial_would_forgive_the_outputs(write, monkeypatch):
    monkeypatch.setattr("qsabench.checks.judge.compare", lambda *_, **__: Numerics(None))
    trial = patched_deep(write, "for block in model.layers[1:-1]: block.up.bias += 0.8")
    assert trial.status == "mismatch" and "tolerance=" not in trial.error


@pytest.mark.parametrize(("rows", "status"), [("24:", "ok"), ("23:24", "mismatch")])
def test_masked_positions_may_differ(write, rows, status):
    model = DEEP.replace("nn.Linear(64, 64, bias=False)", "lambda x: x[:24]")
    change = f"qsabench.replace_modules(model, 'layers.*.up', lambda up: lambda x: up(x.at[{rows}].add(9)))"
    assert patched_deep(write, change, model).status == status


@pytest.mark.parametrize(
    ("constant", "change"),
    [
        ("pass", "nn.RMSNorm.__call__ = lambda self, x: mx.fast.rms_norm(x, None, self.eps)"),
        ("self.up.weight *= 0; self.up.bias *= 0", "deep.Block.__call__ = lambda self, x: x"),
    ],
)
def test_fresh_weights_hide_nothing(write, constant, change):
    trial = patched_deep(
        write, change, DEEP.replace("    def __call__", f"        {constant}\n    def __call__")
    )
    assert trial.status == "mismatch" and "in place of constant weights" in trial.error


ROUTED = """
import mlx.core as mx, mlx.nn as nn
class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Identity(), nn.Embedding(2, 64)
    def __call__(self, x): return x + self.experts(self.router(x[:, :2]).argmax(-1))
def build():
    model, x = nn.Sequential(Routed()), mx.random.normal((16, 64))
    model.set_dtype(mx.bfloat16)
    x[3, :2] = TIE
    return model, (x.astype(mx.bfloat16),)
"""
TIP = "qsabench.replace_modules(model, 'router', lambda _: lambda x: x * mx.array([1, 1 + 2**-7], x.dtype))"


def test_a_tie_that_rounding_tips_is_no_fault(write):
    trial = patched_deep(write, TIP, ROUTED.replace("TIE", "1"))
    assert (trial.status, remarks(trial)) == ("ok", []) and trial.max_abs > 0.1


def test_a_tipped_row_makes_no_suspect_of_a_module(write):
    # The experts are so alike that rounding, magnified as the tipped row's difference is, breaks the layer.
    model = ROUTED.replace("TIE", "1").replace(
        "    x[3,", "    w = model.layers[0].experts.weight; w[1] = 1.3 * w[0]; w *= 20\n    x[3,"
    )
    rounded = EACH.format("experts", "lambda m: lambda at: m(at) * (1 + 2**-7)")
    assert patched_deep(write, f"{TIP}; {rounded}", model).status == "ok"


def test_a_tie_hides_no_fault_in_other_rows(write):
    change = f"{TIP}; model.layers[0].experts.weight[1] *= 1.2"
    assert patched_deep(write, change, ROUTED.replace("TIE", "1")).status == "mismatch"


def test_a_model_with_experts_is_tried_on_other_values(write):
    model = ROUTED.replace("TIE", "1").replace("(self, x): return x +", "(self, x, gain): return x * gain +")
    model = model.replace("nn.Sequential(Routed())", "Net(Routed())").replace(
        "16),)", "16), mx.ones(64, x.dtype))"
    )
    model += "class Net(nn.Sequential):\n    def __call__(self, *inputs): return self.layers[0](*inputs)"
    no_gain = EACH.format("layers.0", "lambda m: lambda x, gain: m(x, mx.ones_like(gain))")
    assert "With other values of the inputs" in patched_deep(write, f"{TIP}; {no_gain}", model).error
    assert patched_deep(write, TIP, model).status == "ok"


def test_a_tie_widens_no_limit(write):
    trial = patched_deep(write, "pass", ROUTED.replace("TIE", "mx.array([1, 1 + 2**-7])"))
    assert trial.limits["scale"] <= 2


def test_layers_are_the_outermost_numbered_modules_that_hold_others():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU()), nn.Sequential(nn.ReLU()))

    model = nn.Module()
    model.stem, model.block1, model.block2 = nn.Linear(2, 2), block(), block()
    model.parts = [nn.TransformerEncoder(2, 2, 1), nn.MultiHeadAttention(2, 1), nn.ReLU()]
    assert layers_of(model) == ["block1", "block2", "parts.0.layers.0", "parts.0.layers.1", "parts.1"]
    assert not layers_of(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


@pytest.mark.parametrize(
    "wrapper",
    [
        "lambda x, offset=0: frozen(x, box.update(at=offset))",
        "lambda x, offset=0: rope(x, offset=count(x, offset))",
    ],
    ids=["compiled", "outside the cache"],
)
def test_a_mismatch_that_a_plain_run_lacks_gets_its_likely_causes(llama, write, wrapper):
    source = f"""
    import mlx.core as mx, qsabench
    def wrap(rope):
        box = {{}}
        frozen = mx.compile(lambda x, _: rope(x, offset=box["at"]))
        def count(x, offset):
            box["calls"] = 0 if offset == 0 else box["calls"] + 1
            return offset if box["calls"] <= 10 else 0
        return {wrapper}
    def patch(model):
        qsabench.replace_modules(model, "layers.*.self_attn.rope", wrap)
    """
    trial = trials(llama, write("change.py", source))["decode"]
    assert trial.status == "mismatch" and "the sides agree" in trial.error, trial.error
