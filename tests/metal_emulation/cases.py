"""Seeded inputs for the Metal kernels, each with the control's answer."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from qsabench.capture import preparation as plain_prepare
from qsabench.kernels.matmul import metal as metal_matmul
from qsabench.kernels.matmul import plain as plain_matmul
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.prepare import metal as metal_prepare
from qsabench.kernels.probe import noise


@dataclass(frozen=True)
class Product:
    """Operands so coarse that every order of summation is exact, so the bits must equal the control's."""

    kernel: str
    config: TileConfig
    shape: tuple[int, int, int]
    dtype: mx.Dtype = mx.bfloat16
    bits: int | None = None
    group_size: int = 64

    def operands(self, dtype):
        m, n, k = self.shape
        random = np.random.default_rng(self.shape)
        x = mx.array(random.integers(-4, 5, (m, k)), dtype)
        if self.bits is None:
            return x, mx.array(random.integers(-4, 5, (n, k)), dtype)
        packed = mx.array(random.integers(0, 2**32, (n, k * self.bits // 32), np.uint32))
        groups = (n, k // self.group_size)
        scales = random.choice([-0.25, -0.125, 0.125, 0.25], groups)
        biases = -scales * random.integers(0, 2**self.bits, groups)
        scales, biases = (mx.array(values.astype(np.float32)).astype(dtype) for values in (scales, biases))
        return x, plain_matmul.QuantizedWeight(packed, scales, biases, self.bits, self.group_size)

    def __call__(self):
        x, weight = self.operands(self.dtype)
        return metal_matmul.bind(self.kernel, x, weight, self.config)(x, weight)

    def verify(self, y):
        # An M5 would round the float32 operands to TF32.
        with mx.stream(mx.cpu):
            expected = plain_matmul.matmul(*self.operands(mx.float32)).astype(self.dtype)
        assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_array_equal(floats(y), floats(expected))


@dataclass(frozen=True)
class Prepared:
    """`variant` names the operands. `rotated` is RoPE's width, and 0 for none."""

    variant: str = "qkv"
    tokens: int = 19
    heads: tuple[int, int] = (5, 3)
    width: int = 128
    rotated: int = 96
    interleaved: bool = False
    norms: str = "qk"
    dtype: mx.Dtype = mx.bfloat16

    def operands(self):
        # Heads of unlike size show a norm that is taken over the wrong values, and tiny ones a wrong epsilon.
        operands = {}
        for seed, name in enumerate(self.variant):
            shape = (self.tokens, self.heads[name != "q"])
            sizes = mx.array(10.0 ** np.random.default_rng(seed).uniform(-3, 1, (*shape, 1)), mx.float32)
            operands[name] = (noise((*shape, self.width), mx.float32, seed) * sizes).astype(self.dtype)
        return operands

    def preparation(self):
        norms = {name: noise((self.width,), self.dtype, ord(name)) for name in self.norms}
        angles = 3 * noise((self.tokens, self.rotated // 2), mx.float32, seed=9)
        rope = plain_prepare.Rope(mx.cos(angles), mx.sin(angles), self.interleaved) if self.rotated else None
        return plain_prepare.Preparation(norms, 1e-5, rope)

    def __call__(self):
        operands = self.operands()
        return metal_prepare.fuse(operands, self.preparation())(operands)

    def verify(self, outputs):
        assert sorted(outputs) == sorted(self.variant)
        for name, x in self.operands().items():
            expected = plain_prepare.prepare(name, x, self.preparation())
            assert (outputs[name].shape, outputs[name].dtype) == (expected.shape, expected.dtype)
            got, wanted = floats(outputs[name]), floats(expected)
            # The norm, its weight and the rotation each round once. In float32 the order of the norm's sum
            # and a GPU's fused multiply-adds show too. What is only copied must be exact.
            computed = name in self.norms or (self.rotated and name != "v")
            steps = (8 if self.dtype == mx.float32 else 3) if computed else 0
            limit = steps * mx.finfo(self.dtype).eps * np.abs(wanted).max(axis=-1, keepdims=True)
            assert np.all(np.abs(got - wanted) <= limit), f"{name} differs from the control"


def floats(x):
    return np.array(x.astype(mx.float32))
