"""Linear layers without a bias, dense or quantised. Each rounds its product once, to the input's dtype."""

from dataclasses import dataclass

import mlx.core as mx

from qsabench.machine.backend import active_backend

# Metal has one quantised kernel for a few rows and another for many, and they round differently. The
# switch is known only to lie between 8 and 33 rows.
_FEW_ROWS = 8


@dataclass(frozen=True, eq=False)
class Dense:
    """A linear layer whose `weight` is [outputs, inputs]."""

    weight: mx.array

    def __call__(self, x: mx.array) -> mx.array:
        return _product(x, self.weight)


@dataclass(frozen=True, eq=False)
class Quantized:
    """MLX's affine weights of 4 or 8 bits, as `mx.quantize` returns them: code * scale + bias.

    The product is rounded as Metal's kernels round it, on every back end. With `stock` it is
    `mx.quantized_matmul`, which is quicker on a GPU and rounds as that back end does.
    """

    codes: mx.array
    scales: mx.array
    biases: mx.array
    bits: int = 4
    group_size: int = 64
    stock: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise ValueError(f"bits should be 4 or 8, not {self.bits}")
        groups = (self.codes.shape[0], self.codes.shape[1] * 32 // self.bits / self.group_size)
        if self.codes.dtype != mx.uint32 or not self.scales.shape == self.biases.shape == groups:
            raise ValueError(
                f"{self.codes.dtype} codes {self.codes.shape}, scales {self.scales.shape} and biases "
                f"{self.biases.shape} are no {self.bits}-bit weights in groups of {self.group_size}"
            )

    def __call__(self, x: mx.array) -> mx.array:
        if self.stock:
            return mx.quantized_matmul(
                x, self.codes, self.scales, self.biases, group_size=self.group_size, bits=self.bits
            ).astype(x.dtype)
        outputs, groups = self.scales.shape
        shifts = mx.arange(0, 32, self.bits, dtype=mx.uint32)
        unpacked = (self.codes[..., None] >> shifts) & (2**self.bits - 1)
        codes = unpacked.reshape(outputs, groups, self.group_size).astype(mx.float32)
        scales, biases = self.scales.astype(mx.float32), self.biases.astype(mx.float32)
        if x.size > _FEW_ROWS * x.shape[-1]:
            weight = codes * scales[..., None] + biases[..., None]
            return _product(x, weight.reshape(outputs, -1).astype(x.dtype))

        grouped = x.reshape(-1, groups, self.group_size).swapaxes(0, 1)
        dots = grouped.astype(mx.float32) @ codes.transpose(1, 2, 0)
        terms = dots * scales.T[:, None] + self._group_sums(grouped) * biases.T[:, None]
        return mx.sum(terms, axis=0).reshape(*x.shape[:-1], outputs).astype(x.dtype)

    def _group_sums(self, grouped: mx.array) -> mx.array:
        """What a bias multiplies. At 4 bits, each four inputs are first added up in their own dtype."""
        if self.bits == 4:
            grouped = grouped[..., 0::4] + grouped[..., 1::4] + grouped[..., 2::4] + grouped[..., 3::4]
        return mx.sum(grouped.astype(mx.float32), axis=-1, keepdims=True)


Projection = Dense | Quantized


def _product(x: mx.array, weight: mx.array) -> mx.array:
    # A GPU accumulates 16-bit products in float32 by itself. On the CPU, widening first is also quicker.
    wide = x.astype(mx.float32) if active_backend() == "cpu" else x
    return (wide @ weight.T).astype(x.dtype)
