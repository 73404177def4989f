"""The inputs behind the reference records, which hold none themselves."""

import math

import mlx.core as mx
import numpy as np

from qsabench.kernels.qsa import Quantized

_PERIOD = 257
_GROUP = 64


def ramp(shape: tuple[int, ...], salt: int, dtype: mx.Dtype) -> mx.array:
    """Element i is ((17 i + 13 salt) mod 257 - 128) / 128, which every float dtype holds exactly."""
    period = ((17 * np.arange(_PERIOD) + 13 * salt) % _PERIOD - 128).astype(np.float32) / 128
    size = math.prod(shape)
    return mx.tile(mx.array(period).astype(dtype), size // _PERIOD + 1)[:size].reshape(shape)


def quantized(outputs: int, inputs: int, bits: int, salt: int, dtype: mx.Dtype) -> Quantized:
    """Word i of the codes is (2654435761 i + 12345) mod 2^32."""
    words = (2654435761 * np.arange(outputs * inputs * bits // 32, dtype=np.uint64) + 12345) % 2**32
    scales, biases = (ramp((outputs, inputs // _GROUP), each, dtype) / 64 for each in (salt, salt + 1))
    return Quantized(mx.array(words.astype(np.uint32)).reshape(outputs, -1), scales, biases, bits, _GROUP)
