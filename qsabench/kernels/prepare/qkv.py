"""The fused preparation as one call, for use in a model."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.capture.preparation import Angles, Preparation, Rope, prepare
from qsabench.kernels.dispatch import Choice, Refusal
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.kernels.prepare.launch import Operands, PrepareKernel, check_tables, plain
from qsabench.kernels.probe import noise

Prepare = Callable[[Operands, Preparation], dict[str, mx.array]]


class _Steps(NamedTuple):
    """All of a `Preparation` but its arrays. `angles` is whether its RoPE stands for `mx.fast.rope`."""

    normed: tuple[str, ...]
    eps: float
    interleaved: bool
    angles: bool
    dtype: mx.Dtype


def prepare_qkv(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation
) -> tuple[mx.array, mx.array, mx.array]:
    """[tokens, heads, width] operands, normed and rotated, as the [1, heads, tokens, width] of attention.

    q and k take one launch, or MLX's own operations where no kernel can run. v becomes a view.
    """
    if (q.ndim, k.ndim, v.ndim) != (3, 3, 3):
        raise InputError(f"q, k and v should be [tokens, heads, width], not {q.shape}, {k.shape}, {v.shape}.")
    prepared = choose(q, k, preparation).function({"q": q, "k": k}, preparation)
    return prepared["q"], prepared["k"], prepare("v", v, preparation)


def choose(q: mx.array, k: mx.array, preparation: Preparation) -> Choice[Prepare]:
    """What `prepare_qkv` runs for q and k. It is chosen once for arrays of these shapes and dtypes."""
    norms, rope = preparation.norms, preparation.rope
    tables = (rope.cos, rope.sin) if rope else ()
    form = (rope.interleaved, bool(rope.angles), rope.dtype) if rope else (False, False, mx.float32)
    steps = _Steps(tuple(norms), preparation.eps, *form)
    return _chosen(steps, q, k, *norms.values(), *tables)


@PREPARE.once_per_shape
def _chosen(steps: _Steps, q: mx.array, k: mx.array, *arrays: mx.array) -> Choice[Prepare]:
    # A probe would learn nothing from weights and tables of zeros.
    filled = [noise(x.shape, x.dtype, seed) for seed, x in enumerate(arrays)]
    norms, tables = dict(zip(steps.normed, filled, strict=False)), filled[len(steps.normed) :]
    angles = Angles(None) if steps.angles else None
    rope = Rope(tables[0], tables[1], steps.interleaved, angles, steps.dtype) if tables else None
    arguments = {"q": q, "k": k}, Preparation(norms, steps.eps, rope)
    check_tables(arguments[0], rope)
    found = PREPARE.find(*arguments)
    if isinstance(found, Refusal):
        return Choice(plain, "plain MLX", found.reason)
    # cuDNN lays its output out like q, so this order saves a copy before the output projection.
    token_major = found.bind_token_major if isinstance(found, PrepareKernel) else None
    fused = (token_major or found.bind)(*arguments)
    # The constants that it was bound to are noise, so the real ones are no longer optional.
    return Choice(lambda given, constants: fused(given, constants), found.label)
