"""The fused preparation as one call, for use in a model."""

from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.capture.preparation import Angles as Angles
from qsabench.capture.preparation import Preparation as Preparation
from qsabench.capture.preparation import Rope as Rope
from qsabench.capture.preparation import prepare
from qsabench.kernels.dispatch import Choice, Refusal
from qsabench.kernels.fused_call import OnArrays, transformable
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.kernels.prepare.launch import Operands, PrepareKernel, check_tables, plain
from qsabench.kernels.prepare.steps import Steps, arrays_of
from qsabench.kernels.probe import noise

Prepare = Callable[[Operands, Preparation], dict[str, mx.array]]


def prepare_qkv(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation
) -> tuple[mx.array, mx.array, mx.array]:
    """[tokens, heads, width] operands, normed and rotated, as the [1, heads, tokens, width] of attention.

    q and k take one launch, or MLX's own operations where no kernel can run. v becomes a view. The operands
    may have a batch axis in front, whose sequences then share the positions.
    """
    if {q.ndim, k.ndim, v.ndim} not in ({3}, {4}) or not q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        raise InputError(
            "q, k and v should be [tokens, heads, width], or batches of that, "
            f"not {q.shape}, {k.shape}, {v.shape}."
        )
    if q.ndim == 4:
        return _batched(q, k, v, preparation)
    prepared = choose(q, k, preparation).function({"q": q, "k": k}, preparation)
    return prepared["q"], prepared["k"], prepare("v", v, preparation)


def choose(q: mx.array, k: mx.array, preparation: Preparation) -> Choice[Prepare]:
    """What `prepare_qkv` runs for one sequence's q and k. It is chosen once for these shapes and dtypes."""
    return _chosen(Steps.of(preparation), q, k, *arrays_of(preparation))


def _batched(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation
) -> tuple[mx.array, mx.array, mx.array]:
    """The batch is prepared as one long sequence, in which the positions repeat."""
    batch, tokens = q.shape[:2]
    if batch > 1 and (rope := preparation.rope):
        if k.shape[1] != tokens:
            raise InputError(f"In a batch, q and k need as many tokens, not {tokens} and {k.shape[1]}.")
        check_tables({"q": q[0], "k": k[0]}, rope)
        cos, sin = (mx.tile(table[:tokens], (batch, 1)) for table in (rope.cos, rope.sin))
        preparation = replace(preparation, rope=replace(rope, cos=cos, sin=sin))
    joined = prepare_qkv(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), preparation)
    q, k = (mx.unflatten(y.squeeze(0).swapaxes(0, 1), 0, (batch, -1)).swapaxes(1, 2) for y in joined[:2])
    return q, k, v.swapaxes(1, 2)


@PREPARE.once_per_shape
def _chosen(steps: Steps, q: mx.array, k: mx.array, *arrays: mx.array) -> Choice[Prepare]:
    # A probe would learn nothing from weights and tables of zeros.
    filled = [noise(x.shape, x.dtype, seed) for seed, x in enumerate(arrays)]
    arguments = {"q": q, "k": k}, steps.preparation(filled)
    check_tables(arguments[0], arguments[1].rope)
    found = PREPARE.find(*arguments)
    if isinstance(found, Refusal):
        return Choice(plain, "plain MLX", found.reason)
    # cuDNN lays its output out like q, so this order saves a copy before the output projection.
    token_major = found.bind_token_major if isinstance(found, PrepareKernel) else None
    fused = (token_major or found.bind)(*arguments)

    def on_arrays(function: Prepare) -> OnArrays:
        def run(arrays: list[mx.array]) -> list[mx.array]:
            prepared = function({"q": arrays[0], "k": arrays[1]}, steps.preparation(arrays[2:]))
            return [prepared["q"], prepared["k"]]

        return run

    # The constants that it was bound to are noise, so the real ones are no longer optional.
    run = transformable(on_arrays(fused), on_arrays(plain))

    def prepared(given: Operands, constants: Preparation) -> dict[str, mx.array]:
        return dict(zip("qk", run([given["q"], given["k"], *arrays_of(constants)]), strict=True))

    return Choice(prepared, found.label)
