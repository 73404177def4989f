"""`synthetic-h3`: seeded stand-ins for the first block of a large video diffusion transformer.

The widths and largest magnitudes are those of a recorded block with 4,181 tokens, whose activations
cannot be shipped. Everything is generated on the device, and only when it is used.
"""

import zlib
from functools import partial

import mlx.core as mx

from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor

NAME = "synthetic-h3"
RECIPE = Recipe(origin="synthetic", layer=0, causal=False, norm_eps=1e-5)

_TOKENS, _HEADS, _HEAD_WIDTH = 4181, 56, 128
# Each linear layer's input: its width, its usual spread, and its largest magnitude.
_LINEARS = {
    "qkv": (5376, 0.5, 10.0625),
    "out": (7168, 1.0, 38.75),
    "fc1": (5376, 0.25, 3.21875),
    "fc2": (14336, 2.0, 4640.0),
}
_OUTLIER_CHANNELS = 8
# RoPE turns 16 pairs by each of a token's frame, row and column, which leaves 32 channels alone.
_FREQUENCIES, _ROWS, _COLUMNS, _BASE = 16, 15, 26, 10_000.0


def tensors() -> dict[str, LazyTensor]:
    made = {
        name: LazyTensor((_TOKENS, width), "bfloat16", partial(_with_outliers, name, width, spread, largest))
        for name, (width, spread, largest) in _LINEARS.items()
    }
    operand, table = (_TOKENS, _HEADS, _HEAD_WIDTH), (_TOKENS, 3 * _FREQUENCIES)
    for name in ("q", "k", "v"):
        made[name] = LazyTensor(operand, "bfloat16", partial(_normal, name, operand, 0.0, 1.5))
    for name in ("q_norm", "k_norm"):
        made[name] = LazyTensor((_HEAD_WIDTH,), "bfloat16", partial(_normal, name, (_HEAD_WIDTH,), 1.0, 0.1))
    made["rope_cos"] = LazyTensor(table, "float32", lambda: mx.cos(_angles()))
    made["rope_sin"] = LazyTensor(table, "float32", lambda: mx.sin(_angles()))
    return made


def _key(name: str) -> mx.array:
    return mx.random.key(zlib.crc32(name.encode()))


def _normal(name: str, shape: tuple[int, ...], mean: float, spread: float) -> mx.array:
    return mx.random.normal(shape, loc=mean, scale=spread, key=_key(name)).astype(mx.bfloat16)


def _with_outliers(name: str, width: int, spread: float, largest: float) -> mx.array:
    """Activations in which, as in real blocks, a few channels carry large values, up to `largest`."""
    outlier = mx.arange(width) % (width // _OUTLIER_CHANNELS) == 17
    x = mx.random.normal((_TOKENS, width), key=_key(name)) * mx.where(outlier, largest / 3.5, spread)
    return mx.clip(x, -largest, largest).astype(mx.bfloat16)


def _angles() -> mx.array:
    token = mx.arange(_TOKENS)
    position = mx.stack([token // (_ROWS * _COLUMNS), token // _COLUMNS % _ROWS, token % _COLUMNS], axis=1)
    frequencies = _BASE ** (-mx.arange(_FREQUENCIES) / _FREQUENCIES)
    return (position[:, :, None] * frequencies).reshape(_TOKENS, -1)
