"""What the default tolerance passes and stops, and that a patch stays on its own side."""

import sys

import mlx.core as mx
import pytest

from qsabench.models import rounding
from qsabench.models.load import load
from qsabench.models.phases import Phase
from qsabench.models.variant import patch_in, patched, stock
from qsabench.suites.model import model_benchmarks
from tests.conftest import ROOT
from tests.jobs.scripted import codes
from tests.models.tiny import MIXTURE, quantised, tiny_model
from tests.models.trials import trials

HEAD = "import mlx.core as mx, mlx.nn as nn, qsabench\nfrom mlx_lm.models import base, cache, llama\n"
HONEST = {
    "a float32 SwiGLU": """
def patch(model):
    llama.swiglu = lambda g, x: (nn.silu(g.astype(mx.float32)) * x.astype(mx.float32)).astype(x.dtype)
""",
    "the whole model in float32": "def patch(model):\n    model.set_dtype(mx.float32)",
    "a sum in another order": """
def halves(layer):
    return lambda x: x[..., :48] @ layer.weight[:, :48].T + x[..., 48:] @ layer.weight[:, 48:].T
def patch(model):
    qsabench.replace_modules(model, "layers.*.mlp.down_proj", halves)
""",
    "another kind of cache": """
def patch(model):
    model.make_cache = lambda: [cache.RotatingKVCache(64) for _ in model.layers]
""",
    "another model": "def patch(model):\n    return lambda *args, **kwargs: model(*args, **kwargs) + 0",
}
RELU = "def relu(self, x):\n    return self.down_proj(nn.relu(self.gate_proj(x)) * self.up_proj(x))\n"
WRONG = {
    "a class": (RELU + "def patch(model):\n    llama.MLP.__call__ = relu", "layers.0.mlp ("),
    "a class, at import": (RELU + "llama.MLP.__call__ = relu\ndef patch(model): pass", "layers.0.mlp ("),
    "a global": ("def patch(model):\n    llama.swiglu = lambda g, x: nn.relu(g) * x", "layers.0.mlp ("),
    "a name inside a compiled function": ("def patch(model):\n    nn.silu = nn.relu", "layers.0.mlp ("),
    "one layer, by a function": (
        RELU
        + "def patch(model):\n    m = model.layers[1].mlp\n    model.layers[1].mlp = lambda x: relu(m, x)",
        "no longer calls model.layers.1.mlp",
    ),
    "a weight, in place": (
        "def patch(model):\n    model.layers[1].mlp.up_proj.weight[:] = 0",
        "layers.1.mlp.up_proj (",
    ),
    "the mask": (
        "def patch(model):\n    llama.create_attention_mask = lambda *_, **__: None",
        "layers.0.self_attn (",
    ),
    "the cache": (
        "def patch(model):\n    cache.KVCache.update_and_fetch = lambda self, k, v: (k, v)",
        "layers.0.self_attn (",
    ),
}


@pytest.mark.parametrize("name", HONEST)
def test_other_rounding_passes(llama, write, name):
    for trial in trials(llama, write("change.py", HEAD + HONEST[name])).values():
        assert (trial.status, trial.error, trial.same_as_control) == ("ok", None, False)
        assert trial.kl < 1e-3 and trial.top1 == 1 and trial.item_unit == "tok"
        assert "implementation" not in codes(trial)


@pytest.mark.parametrize(
    ("backend", "tf32", "step"),
    [("cpu", "1", 2**-18), ("cuda", "1", 2**-11), ("metal", "1", 2**-11), ("cuda", "0", 2**-18)],
)
def test_float32_rounds_as_tf32_on_any_gpu_that_may_use_it(monkeypatch, backend, tf32, step):
    monkeypatch.setattr(rounding, "active_backend", lambda: backend)
    monkeypatch.setattr("qsabench.machine.backend.is_tf32_enabled", lambda: tf32 == "1")
    monkeypatch.setattr("qsabench.machine.backend.has_matrix_units", lambda: True)
    assert rounding.rounding_step("float32") == step


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_patch_is_stopped_and_its_module_named(llama, write, name):
    source, named = WRONG[name]
    for trial in trials(llama, write("change.py", HEAD + source)).values():
        assert trial.status == "mismatch" and named in trial.error, trial.error
    assert [trial.status for trial in trials(llama).values()] == ["ok", "ok"]


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "4-bit"])
def test_other_kinds_of_model(llama, write, tmp_path, kind):
    model = quantised(tiny_model(tmp_path, "qwen3"), 4) if kind == "4-bit" else None
    model = model or tiny_model(tmp_path, kind, **(MIXTURE if kind == "mixtral" else {}))
    precise = write("precise.py", HEAD + "def patch(model):\n    model.set_dtype(mx.float32)")
    assert [trial.status for trial in trials(model, precise).values()] == ["ok", "ok"]
    wrong = write("wrong.py", HEAD + "def patch(model):\n    nn.silu = nn.gelu_approx = mx.abs")
    for trial in trials(model, wrong).values():
        assert trial.status == "mismatch" and (
            ".0.mlp" in trial.error or ".0.block_sparse_moe" in trial.error
        )


@pytest.mark.parametrize("kind", ["llama", "qwen3", "4-bit"])
def test_the_example_changes_the_model_and_passes(llama, write, tmp_path, kind):
    model = quantised(tiny_model(tmp_path, "llama"), 4) if kind == "4-bit" else tiny_model(tmp_path, kind)
    for trial in trials(model, str(ROOT / "examples/fused_preparation.py")).values():
        assert (trial.status, trial.error, trial.same_as_control) == ("ok", None, False)
        assert "implementation" not in codes(trial)


@pytest.mark.parametrize("function", ["build", "one_for_all"])
@pytest.mark.parametrize(
    "change",
    [
        "net.activation = nn.relu",
        "net.activation.__code__ = (lambda x: nn.relu(x)).__code__",
        "net.SETTINGS['scale'] = 2.0",
        "net.Mlp.__call__ = lambda self, x: self.down(self.up(x))",
        "model.blocks[0].mlp.up.weight *= 2",
    ],
)
def test_a_module_of_ones_own_keeps_its_control(write, function, change):
    file = write("change.py", f"import mlx.nn as nn\nimport net\ndef patch(model):\n    {change}")
    loaded = load(f"net.py:{function}")
    before = stock(loaded)(*loaded.inputs)
    variant = patched(loaded, patch_in(file))
    for _ in range(2):
        assert not mx.allclose(variant(*loaded.inputs), before, atol=1e-2)
        assert mx.array_equal(loaded.model(*loaded.inputs), before)
    trial = trials(f"net.py:{function}", file)["forward"]
    assert trial.status == "mismatch" and "diverges is blocks.0.mlp" in trial.error


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("mx.set_memory_limit(2**40 + 1)", "setting of the whole process"),
        ("net.FACTORS[0] = 3", "control too"),
    ],
)
def test_what_cannot_be_kept_from_the_control_is_refused(write, tmp_path, change, reason):
    text = (tmp_path / "net.py").read_text().replace('SETTINGS["scale"]', "FACTORS[0]")
    write("net.py", text + "\nFACTORS = [1]")
    limit = mx.get_memory_limit()
    file = write("change.py", f"import mlx.core as mx\nimport net\ndef patch(model):\n    {change}")
    trial = trials("net.py:build", file)["forward"]
    mx.set_memory_limit(limit)
    assert trial.status == "invalid" and reason in trial.error


@pytest.mark.parametrize(
    ("change", "is_idle"),
    [
        ("pass", True),
        ("model.head.__call__ = lambda x: 0", True),
        ("model.unused.weight = mx.zeros((2, 2))", True),
        ("model.head.weight = model.head.weight + 0", False),
        ("net.activation = lambda x: nn.silu(x)", False),
    ],
)
def test_a_patch_that_changed_nothing_that_ran_gets_a_warning(write, change, is_idle):
    source = f"import mlx.core as mx, mlx.nn as nn, net\ndef patch(model):\n    {change}"
    trial = trials("net.py:build", write("change.py", source))["forward"]
    assert trial.status == "ok" and ("implementation" in codes(trial)) == is_idle
    assert ("changed nothing that ran" in str(trial.warnings)) == is_idle


def test_a_patch_that_only_changes_shapes_is_not_called_idle(llama, write):
    file = write("change.py", HEAD + "def patch(model):\n    cache.KVCache.step = 64")
    assert [trial.same_as_control for trial in trials(llama, file).values()] == [False, False]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "change.py has no function `patch`"),
        ("def patch(model):\n    1 / 0", "The patch raised ZeroDivisionError"),
        ("def patch(model:", "change.py could not be imported: SyntaxError"),
        ("def patch(model):\n    return 3", "The patch returned int"),
        ("def patch(model):\n    model.head = None", "The patched model raised"),
        ("import net\nnet.activation = None\n1 / 0", "could not be imported: ZeroDivisionError"),
    ],
)
def test_a_broken_patch_gets_one_message_and_leaves_nothing(write, source, message):
    trial = trials("net.py:build", write("change.py", source))["forward"]
    assert trial.status == "error" and message in trial.error
    assert callable(sys.modules["net"].activation)


def test_a_patch_that_works_by_importing_works_each_time(write):
    write("edit.py", "import net\nnet.activation = abs")
    file = write("change.py", "import edit\ndef patch(model): pass")
    assert [trials("net.py:build", file)["forward"].status for _ in range(2)] == ["mismatch"] * 2


def test_a_twin_takes_no_memory_for_weights(llama):
    loaded = load(llama)
    size, before = stock(loaded).weight_bytes, mx.get_active_memory()
    twin = patched(loaded, lambda model: None)
    assert twin.weight_bytes == size and mx.get_active_memory() - before < size / 100


def test_another_checkpoint_is_measured_and_not_failed(write, llama, tmp_path):
    model = tiny_model(tmp_path, "llama")
    for trial in trials(model, against=quantised(model, 4)).values():
        assert (trial.status, trial.variant, trial.implementation) == (
            "ok",
            "llama-4bit",
            "llama-4bit (4-bit)",
        )
        assert trial.kl > 1e-4
        assert trial.candidate.weight_bytes < trial.control.weight_bytes / 2.5
        assert trial.candidate.peak_memory_bytes > trial.candidate.weight_bytes


@pytest.mark.parametrize(
    ("phase", "fault", "words"),
    [
        ("prefill", "mx.where(at == 61, y * 1.3, y)", "in one row"),
        ("prefill", "mx.where(at == 7, mx.nan, y)", "NaN"),
        ("decode", "mx.where(at == 100, y * 1.3, y)", "step 10 output has a kl of"),
        ("prefill", "y[:, -1:]", "gave logits for 3 of 91 positions"),
    ],
)
def test_a_fault_at_one_position_is_not_lost_in_the_mean(llama, write, phase, fault, words):
    source = f"""
def patch(model):
    def call(x, cache):
        at = cache[0].offset + mx.arange(x.shape[1])[:, None]
        y = model(x, cache=cache)
        return ({fault}).astype(y.dtype)
    return call
"""
    trial = trials(llama, write("change.py", HEAD + source), prefill=90, decode=32)[phase]
    assert trial.failed and words in trial.error, trial.error


KEEPING = """
def keeping(module):
    kept = {}
    def call(x):
        # One token alone has the shape of the next, and would give itself away.
        if x.shape not in kept or x.shape[-2] == 1:
            kept[x.shape] = KEPT
        return RETURNED
    return call
def patch(model):
    qsabench.replace_modules(model, "*.mlp", keeping)
"""


@pytest.mark.parametrize("phase", ["prefill", "forward"])
@pytest.mark.parametrize(
    ("kept", "returned", "status"),
    [("module(x)", "kept[x.shape]", "mismatch"), ("mx.ones_like(x)", "module(x) * kept[x.shape]", "ok")],
)
def test_a_patch_may_keep_only_what_suits_any_input(llama, write, phase, kept, returned, status):
    source = HEAD + KEEPING.replace("KEPT", kept).replace("RETURNED", returned)
    trial = trials(llama if phase == "prefill" else "net.py:build", write("change.py", source))[phase]
    assert trial.status == status, trial.error
    assert status == "ok" or ".0.mlp" in trial.error


def test_other_inputs_keep_their_range_and_their_masks():
    phase, seen = Phase(), []
    phase.inputs = (mx.array([4, 0, 1, 9]), mx.array([True, False]), mx.array([-1, 0, 1, 9]))
    phase.step = lambda _, *inputs: seen.extend(each.tolist() for each in inputs) or inputs
    phase.run_on_other_inputs(None)
    assert seen[0] != [4, 0, 1, 9] and sorted(seen[0]) == [0, 1, 4, 9]
    assert seen[1:] == [[True, False], [-1, 0, 1, 9]] and phase.inputs[0].tolist() == [4, 0, 1, 9]


AWKWARD = """
import functools
import mlx.core as mx, mlx.nn as nn, numpy as np
GAIN = 1.0
@functools.lru_cache
def table(): return mx.arange(32) * GAIN / 32
class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)
class Masked(Layer):
    def __call__(self, x): return mx.where(mx.arange(32) % 2, -1e9, nn.silu(self.linear(x)))
class Cached(Layer):
    def __call__(self, x): return self.linear(x) + table()
class Static(Layer):
    @staticmethod
    @mx.compile
    def act(x): return nn.silu(x)
    def __call__(self, x): return self.act(self.linear(x))
class Unseeded(Layer):
    def __init__(self):
        super().__init__()
        self._table = mx.array(np.random.default_rng().random(32), mx.float32)
    def __call__(self, x): return self.linear(x) + self._table
class Keeping(Layer):
    def __call__(self, x):
        if "_first" not in self:
            self._first = mx.sin(x)
        return self.linear(x) + self._first
class Noting(Layer):
    first = None
    def __call__(self, x):
        self.first = self.first or x[0, 0].item()
        return self.linear(x) + self.first
class Mapped(Layer):
    def __call__(self, x): return mx.vmap(self.linear)(x[None])
class Unstable(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = nn.Identity()
    def __call__(self, x): return nn.silu(mx.sin(self.steps(x.astype(mx.bfloat16) * 1000)))
def Dropping(): return nn.Sequential(nn.Linear(32, 32), nn.Dropout(0.5))
def Normed(): return nn.Sequential(nn.Linear(32, 32), nn.BatchNorm(32))
def build(): return KIND(), (mx.random.normal((16, 32)),)
"""


@pytest.mark.parametrize(
    ("kind", "change", "status"),
    [
        ("Masked", "nn.silu = nn.relu", "mismatch"),
        ("Unstable", "nn.silu = nn.relu", "mismatch"),
        ("Static", "nn.silu = nn.relu", "mismatch"),
        ("Cached", "awkward.GAIN = 2.0", "mismatch"),
        ("Dropping", "return mx.compile(model)", "mismatch"),
        ("Dropping", "pass", "ok"),
        ("Normed", "pass", "ok"),
        ("Keeping", "pass", "ok"),
        ("Noting", "pass", "ok"),
        ("Mapped", "pass", "ok"),
        ("Keeping", "mx.sin = mx.cos", "mismatch"),
        ("Unseeded", "pass", "ok"),
    ],
)
def test_awkward_modules(write, monkeypatch, kind, change, status):
    monkeypatch.setattr(rounding, "_PIECE", 100)
    write("awkward.py", AWKWARD.replace("KIND", kind))
    source = f"import mlx.core as mx, mlx.nn as nn, awkward\ndef patch(model):\n    {change}"
    trial = trials("awkward.py:build", write("change.py", source))["forward"]
    assert (trial.status, list(trial.limits)) == (status, ["scale"]), trial.error


@pytest.mark.parametrize(("patch", "is_fresh"), [("accelerate", False), ("own.py", True)])
def test_only_the_users_own_patch_costs_a_process_a_trial(write, patch, is_fresh):
    write("awkward.py", AWKWARD.replace("KIND", "Normed"))
    write("own.py", "def patch(model): pass")
    settings = {"model": "awkward.py:build", "patch": patch}
    (forward,) = model_benchmarks(settings)
    assert forward(**settings).fresh_process is is_fresh
