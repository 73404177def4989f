"""The profile, on a scripted clock, and the benchmark that it writes."""

import runpy

import mlx.nn as nn
import numpy as np
import pytest

from qsabench import InputError
from qsabench.clocks.wall import WallClock
from qsabench.models import profile, waits
from qsabench.models.calls import find_modules, folded_paths
from qsabench.models.load import load
from qsabench.models.one_module import benchmark_source
from qsabench.models.phases import phase_of
from qsabench.models.variant import patched, replace_modules, stock
from qsabench.models.waits import Waits
from qsabench.report.of_profile import report_of_profile
from qsabench.report.terminal import render
from qsabench.result.profile import Profile
from qsabench.result.schema import Environment
from tests.models.trials import trial_of, trials

WAIT_MS = 0.2


@pytest.fixture
def now(monkeypatch):
    """Nanoseconds, which pass only in a wait and where a test says."""
    time, evaluate = [0.0], Waits.evaluate

    def waiting(self, arrays):
        evaluate(self, arrays)
        time[0] += WAIT_MS * 1e6
        return 0.0, WAIT_MS / 1e3

    monkeypatch.setattr(Waits, "evaluate", waiting)
    return time


def profiled(now, loaded, variant, *sizes):
    wall = WallClock(lambda: now[0], tick_ns=1)
    return profile.profile_phase(phase_of(loaded, *sizes), variant, 0, wall)


def slowed(now, loaded, **milliseconds):
    def taking(ms):
        def wrap(module):
            def call(*args):
                now[0] += ms * 1e6
                return module(*args)

            return call

        return wrap

    def patch(model):
        for path, ms in milliseconds.items():
            replace_modules(model, path, taking(ms))

    return patched(loaded, patch)


def test_own_times_leave_out_children_and_waits_and_add_up(write, now):
    loaded = load("net.py:build")
    found = profiled(now, loaded, slowed(now, loaded, up=2, mlp=1, head=11), None, None)
    rows = {each.path: each for each in found.modules}
    assert (found.name, found.ms, found.modules_ms) == ("forward", pytest.approx(20), pytest.approx(20))
    assert [each.path for each in found.modules[:3]] == ["head", "blocks.*.mlp.up", "blocks.*.mlp"]
    mlp = rows["blocks.*.mlp"]
    assert (mlp.calls, mlp.shapes, rows["blocks.*"].shapes) == (3, ["5x32"], ["5x32 32"])
    assert (mlp.ms, mlp.share, mlp.ms_with_children, mlp.gain) == pytest.approx((3, 0.15, 9, 20 / 11))
    assert "unused" not in rows and rows["(model)"].gain is None


def test_a_prompt_is_not_charged_for_logits_that_nothing_reads(llama, now, monkeypatch):
    loaded, widths, evaluate = load(llama), [], Waits.evaluate
    monkeypatch.setattr(
        Waits,
        "evaluate",
        lambda self, arrays: (widths.append(arrays[0].shape), evaluate(self, arrays))[1],
    )
    found = profiled(now, loaded, stock(loaded), 6, None)
    assert {each.path: each.calls for each in found.modules}["model.layers.*.mlp"] == 2
    # Three rounds of the first layer's gate, up and their product. The last layer only fills its cache.
    assert widths.count((1, 6, 96)) == 9 and (1, 6, 8) not in widths
    found = profiled(now, loaded, stock(loaded), 6, 2)
    assert widths.count((1, 1, 8)) == 6 and (found.tokens, found.context) == (1, 6)
    assert {each.path: each.calls for each in found.modules}["model.embed_tokens.as_linear"] == 1


def test_only_layers_of_one_class_are_folded():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    assert [folded_paths(model)[f"layers.{at}"] for at in range(3)] == ["layers.*", "layers.1", "layers.*"]
    assert list(find_modules(model, "layers.*", "")) == ["layers.0", "layers.2"]
    with pytest.raises(InputError, match=r"Did you mean 'layers\.\*'"):
        find_modules(model, "layer.*", "--emit")
    model.transformer_blocks = [nn.ReLU(), nn.ReLU()]
    del model["layers"]
    with pytest.raises(InputError, match=r"Did you mean 'transformer_blocks\.1'"):
        find_modules(model, "blocks.1", "--block")


def test_projections_of_different_sizes_get_a_row_each(write, now):
    source = """
        import mlx.core as mx
        import mlx.nn as nn
        def build():
            blocks = (nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)) for _ in range(3))
            return nn.Sequential(*blocks), (mx.ones((1, 2)),)
        """
    loaded = load(f"{write('stacked.py', source)}:build")
    rows = profiled(now, loaded, stock(loaded), None, None).modules
    linears = {each.path: (each.calls, each.shapes) for each in rows if each.kind == "Linear"}
    assert linears == {"layers.*.layers.0": (3, ["1x2"]), "layers.*.layers.2": (3, ["1x8"])}
    assert len(find_modules(loaded.model, "layers.*.layers.2", "")) == 3
    assert len(find_modules(loaded.model, "layers.*.layers.*", "")) == 6


def test_a_path_may_have_both_a_star_and_an_index():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)) for _ in range(2)))
    assert list(find_modules(model, "*.layers.2", "")) == ["layers.0.layers.2", "layers.1.layers.2"]
    assert benchmark_source("m", model, "*.layers.2", [], decodes=False)[0] == "layers.*.layers.2"


@pytest.mark.parametrize("path", ["mlp", "self_attn", "layers.1", "own"])
def test_an_emitted_file_is_a_benchmark_and_a_patch(llama, write, path):
    model, path, prompts = ("net.py:build", "mlp", []) if path == "own" else (llama, path, [5])
    text = benchmark_source(model, load(model).model, path, prompts, decodes=True)[1]
    wrong = text.replace("return module(", "return -module(")
    for source, status in ((text, "ok"), (wrong, "mismatch")):
        names = runpy.run_path(write("emitted.py", source))
        (benchmark,) = (value for name, value in names.items() if name.endswith("_alone"))
        points = benchmark.points("cpu")
        assert len(points) == 1 + len(prompts)
        assert [trial_of(benchmark(**point)).status for point in points] == [status] * len(points)
        assert {trial.status for trial in trials(model, "emitted.py").values()} == {status}


def test_on_a_gpu_a_wait_is_corrected_by_its_own_length(monkeypatch):
    def scripted(self, size, length):
        work = length * size**3 * 1e-14
        return 1e-5 * (1 + length), work + (2e-5 if work < 5e-5 else 1.5e-4)

    monkeypatch.setattr(waits, "active_backend", lambda: "cuda")
    monkeypatch.setattr(Waits, "_products", scripted)
    launch, device = Waits(WallClock()).corrected(np.array([0, 4e-5, 4e-5]), np.array([0, 2.1e-5, 2.15e-3]))
    assert [*launch, *device] == pytest.approx([0, 3e-5, 3e-5, 0, 1e-6, 2e-3], abs=1e-6)


def test_unlike_modules_at_one_path_are_told_apart_by_class(write, now):
    loaded = load("net.py:build")
    loaded.model.blocks[0].mlp = nn.Identity()
    assert {"blocks.*.mlp:Identity", "blocks.*.mlp:Mlp", "head"} <= set(
        profiled(now, loaded, stock(loaded), None, None).names()
    )
    assert benchmark_source("", loaded.model, "mlp:Mlp", [], decodes=False)[0] == "blocks.*.mlp:Mlp"
    for path, count in (("mlp:Mlp", 2), ("mlp", 3)):
        replace_modules(loaded.model, path, (seen := []).append)
        assert len(seen) == count


FUNCTIONS = """
import mlx.core as mx, mlx.nn as nn
def apply_rotary(x): return mx.fast.rope(x, 8, traditional=False, base=10.0, scale=1.0, offset=0)
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.joined_projection_with_a_long_name = nn.RMSNorm(64), nn.Linear(64, 128, bias=False)
    def __call__(self, x):
        q = self.joined_projection_with_a_long_name(self.norm(x)).reshape(1, 2, -1, 8)
        q = apply_rotary(mx.fast.rms_norm(q, None, 1e-5))
        y = mx.fast.scaled_dot_product_attention(q, q, q, scale=1.0, mask="causal")
        return y.reshape(128, -1)[:, :64]
def build(): return nn.Sequential(Attention(), Attention()), (mx.ones((128, 64)),)
"""


def test_functions_get_rows_and_rows_get_rates(write, now):
    loaded = load(f"{write('functions.py', FUNCTIONS)}:build")
    phase = profiled(now, loaded, stock(loaded), None, None)
    rows = {each.path.removeprefix("layers.*."): each for each in phase.modules}
    functions = {path: each.calls for path, each in rows.items() if each.kind == "function"}
    assert functions == {"apply_rotary()": 2, "rms_norm()": 2, "scaled_dot_product_attention()": 2}
    linear, attention = rows["joined_projection_with_a_long_name"], rows["scaled_dot_product_attention()"]
    assert (linear.flops, linear.bytes) == (2 * 2 * 128 * 64 * 128, 2 * 4 * (2 * 128 * 64 + 128 * 128))
    assert attention.flops == 2 * 4 * 2 * 8 * (1024 * 1025 // 2)
    assert (rows["norm"].flops, rows["layers.*"].bytes) == (None, None)

    timed = [each.model_copy(update={"ms": 0.001}) for each in (linear, rows["norm"], attention)]
    saved = Profile(
        model="m", top=2, phases=[phase.model_copy(update={"modules": timed})], environment=Environment()
    )
    lines = render(report_of_profile(saved)).plain.splitlines()
    assert max(map(len, lines)) <= 80 and "Not shown: 1 row" in lines[2]
    assert "long_name" in lines[4] and "4.19 TFLOP/s" in lines[4] and "132 GB/s" in lines[5]
