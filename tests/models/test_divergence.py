"""Which module is named, after a mismatch and where the model's outputs hide a fault."""

import mlx.core as mx
import mlx.nn as nn
import pytest

from qsabench.models.divergence import Diagnosis
from qsabench.models.load import load
from qsabench.models.phases import Forward
from qsabench.models.variant import StandIn, patched, stock
from tests.models.trials import trials

DEEP = """
import mlx.core as mx, mlx.nn as nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.RMSNorm(64), nn.Linear(64, 64)
    def __call__(self, x): return x + 0.02 * self.up(self.norm(x))
def build():
    model = nn.Sequential(*(Block() for _ in range(24)))
    model.set_dtype(mx.bfloat16)
    return model, (mx.random.normal((32, 64)).astype(mx.bfloat16),)
"""


def patched_deep(write, change):
    write("deep.py", DEEP)
    source = f"import mlx.core as mx, qsabench\ndef patch(model):\n    {change}"
    return trials("deep.py:build", write("change.py", source))["forward"]


def remarks(trial):
    return [each.message for each in trial.warnings if each.code == "implementation"]


def test_an_error_that_builds_up_is_traced_to_its_source(write):
    trial = patched_deep(write, "for block in model.layers: block.up.bias += 0.4")
    assert trial.status == "mismatch" and "diverges is layers.0.up (Linear)" in trial.error, trial.error


def test_a_fault_that_the_outputs_hide_gets_a_warning(write):
    trial = patched_deep(write, "model.layers[2].up.bias *= 0")
    (remark,) = remarks(trial)
    assert trial.status == "ok" and "changes the output of layers.2.up (Linear)" in remark


def test_a_change_that_another_module_makes_up_for_passes(write):
    trial = patched_deep(write, "block = model.layers[2]; block.norm.weight *= 3; block.up.weight /= 3")
    assert trial.status == "ok" and "layers.2.norm (RMSNorm)" in remarks(trial)[0]


ROUTED = """
import mlx.core as mx, mlx.nn as nn
class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Identity(), nn.Embedding(2, 64)
    def __call__(self, scores): return self.experts(self.router(scores).argmax(-1))
def build():
    return nn.Sequential(Routed(), lambda x: 1 + x / 100), (mx.ones((1, 2), mx.bfloat16),)
"""


def test_a_tie_that_rounding_tips_is_no_fault(write):
    write("routed.py", ROUTED)
    loaded = load("routed.py:build")

    def tipped(model):
        model.layers[0].router = StandIn(nn.Identity(), lambda x: x * mx.array([1, 1 + 2**-7], x.dtype))

    diagnosis = Diagnosis(Forward(loaded), stock(loaded), patched(loaded, tipped))
    # Rounding need not tip the same ties in every run.
    diagnosis._rounded = diagnosis._ours
    assert "layers.0" in diagnosis.first() and diagnosis.hidden() is None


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
