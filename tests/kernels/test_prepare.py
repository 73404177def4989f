"""The plain preparation against its definition, and the CUDA kernel against the plain one."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.capture.preparation import Angles, Preparation, Rope, prepare
from qsabench.kernels import dispatch
from qsabench.kernels.prepare import cuda, fused, metal
from tests.compared import compare

TOKENS = 37
HEADS = {"q": 6, "k": 3, "v": 3}
# names, dtype, head width, RoPE width, interleaved, norms, angles from a base
CASES = [
    *((names, mx.bfloat16, 128, 96, False, True, False) for names in ("q", "k", "v", "kv", "qk", "qkv")),
    ("qkv", mx.float16, 64, 64, True, False, True),
    ("qkv", mx.float32, 80, 20, False, True, True),
    ("qkv", mx.float32, 512, 64, True, True, False),
    ("qk", mx.bfloat16, 6, 0, False, True, False),
]


def make(names, dtype, width, rotated, interleaved, norms, based, tokens=TOKENS):
    mx.random.seed(0)
    operands = {name: mx.random.normal((tokens, HEADS[name], width)).astype(dtype) for name in names}
    weights = {name: (1 + 0.2 * mx.random.normal((width,))).astype(dtype) for name in "qk"} if norms else {}
    rope = None
    if based:
        rope = Rope.from_angles(Angles(10_000.0), tokens, rotated, interleaved)
    elif rotated:
        angles = mx.random.uniform(0, 6, (tokens, rotated // 2))
        rope = Rope(mx.cos(angles), mx.sin(angles), interleaved)
    return operands, Preparation(weights, 1e-5, rope)


def by_definition(name, x, preparation):
    x = np.array(x.astype(mx.float32), np.float64)
    if name in preparation.norms:
        weight = np.array(preparation.norms[name].astype(mx.float32))
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + preparation.eps) * weight
    if (rope := preparation.rope) and name != "v":
        pairs = np.arange(rope.width // 2)
        first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + rope.width // 2)
        turn = np.array(rope.cos) + 1j * np.array(rope.sin)
        if rope.angles:
            turn = np.exp(1j * np.arange(TOKENS)[:, None] * rope.angles.base ** (-2 * pairs / rope.width))
        turned = (x[..., first] + 1j * x[..., second]) * turn[:, None]
        x[..., first], x[..., second] = turned.real, turned.imag
    return x.transpose(1, 0, 2)[None]


@pytest.mark.parametrize("case", CASES[5:], ids=str)
def test_plain_follows_the_definition(case):
    operands, preparation = make(*case)
    for name, x in operands.items():
        expected = mx.array(by_definition(name, x, preparation)).astype(x.dtype)
        assert compare({"x": expected}, {"x": prepare(name, x, preparation)}, None).problem is None


@pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_cuda_kernel_matches_plain(case):
    operands, preparation = make(*case)
    expected = {name: prepare(name, x, preparation) for name, x in operands.items()}
    assert compare(expected, cuda.fuse(operands, preparation)(operands), None).problem is None


def test_a_metal_kernel_that_fails_its_probe_falls_back_with_the_message(monkeypatch):
    monkeypatch.setattr(fused, "active_backend", lambda: "metal")
    monkeypatch.setattr(dispatch, "active_backend", lambda: "metal")
    broken = replace(metal.KERNEL, probe=lambda *_: "error: use of undeclared identifier")
    monkeypatch.setattr(fused.PREPARE, "kernels", (broken,))
    operands, preparation = make(*CASES[5])
    fusion = fused.PREPARE.choose(operands, preparation)
    assert fusion.implementation.startswith("mx.compile")
    assert "undeclared identifier" in fused.fallback_warning(fusion)
    expected = {name: prepare(name, x, preparation) for name, x in operands.items()}
    assert compare(expected, fusion.function(operands), None).problem is None


def test_a_back_end_without_a_kernel_falls_back_without_a_warning(monkeypatch):
    monkeypatch.setattr(fused.PREPARE, "kernels", (cuda.KERNEL, metal.KERNEL))
    with mx.stream(mx.cpu):
        choice = fused.PREPARE.choose(*make(*CASES[5]))
        assert choice.implementation.startswith("mx.compile")
        assert fused.fallback_warning(choice) is None


def test_the_fallback_says_when_nothing_is_fused(monkeypatch):
    monkeypatch.setattr(fused, "active_backend", lambda: "cpu")
    monkeypatch.setenv("PATH", "")
    assert "no C++ compiler" in fused.compile_label()


def test_a_gpu_kernel_does_not_pass_over_a_norm_of_v():
    operands, preparation = make(*CASES[5])
    normed = replace(preparation, norms={"v": preparation.norms["q"]})
    assert "no norm for v" in cuda.KERNEL.unsupported(operands, normed)


@pytest.mark.parametrize("shape", [(6, 1, 4), (1, 6, 1, 4), (1, 1, 6, 4)])
def test_rope_tables_may_have_axes_to_broadcast_over(shape):
    table = mx.arange(24.0).reshape(6, 4)
    rope = Rope(table.reshape(shape), -table.reshape(shape))
    assert mx.array_equal(rope.cos, table) and mx.array_equal(rope.sin, -table)


@pytest.mark.parametrize(("cos", "sin"), [((6, 2, 4), (6, 2, 4)), ((4,), (4,)), ((6, 4), (6, 2))])
def test_other_rope_tables_are_refused_by_name(cos, sin):
    with pytest.raises(ValueError, match="RoPE's tables"):
        Rope(mx.ones(cos), mx.ones(sin))
