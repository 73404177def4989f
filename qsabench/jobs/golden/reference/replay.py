"""Replaying the three reference formats through the plain operator. Only their inputs come here.

The records hold no arrays: `_ramp` and `_projection` generate them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays.mlx_compile import uncompiled
from qsabench.jobs.golden.hashing import exact_digest
from qsabench.jobs.golden.records import Outputs, Produced
from qsabench.jobs.golden.reference import kinds as r
from qsabench.kernels import qsa
from qsabench.machine.backend import active_backend

HEADS = 4
_PERIOD = 257
_GROUP = 64
# The commit runs have events that no field announces. Each comes before the step named.
_NEW_BANK_STEPS = {False: range(3, 7), True: range(3, 9)}
_LATER_BUDGETS = qsa.Budgets(selector_scratch_bytes=2**20, prefill_score_workspace_bytes=2**21)
_RESERVE_STEP, _RESERVED = 9, (2048, 512)
_TRIM_STEP, _TRIMMED = 10, 3


def replay_run(run: Sequence[Any]) -> list[Produced]:
    """The outputs of each step, given a run's inputs in order."""
    with without_cpu_compiler():
        if isinstance(run[0], r.EagerInputs):
            produced = list(map(_eager, run))
        else:
            produced = list(_prefix(run) if isinstance(run[0], r.PrefixInputs) else _commit(run))
    # MLX keeps freed buffers, and a file may ask for ever new sizes.
    mx.clear_cache()
    return produced


def without_cpu_compiler() -> AbstractContextManager[None]:
    """On the CPU, run compiled graphs operation by operation.

    Fusing them there means some thirty runs of the C++ compiler, which take far longer than the replay,
    and would make the bits depend on whether that compiler contracts multiplies and adds.
    """
    return uncompiled() if active_backend() == "cpu" else nullcontext()


def _eager(given: r.EagerInputs) -> Produced:
    dtype, config = getattr(mx, given.dtype), qsa.Config(ratio=given.ratio, topk=given.topk, tf32=given.tf32)
    switches = {"large", "flash", "decode", "gather", "minimum", "maximum", "tile"}
    queries = _ramp((given.rows, HEADS, config.head_dim), 181, dtype)
    pooled = _ramp(((given.pos + given.rows) // given.ratio, config.head_dim), 182, dtype)
    chosen = qsa.select(queries, pooled, given.pos, config, qsa.Routing(**given.model_dump(include=switches)))
    return _produced(r.EagerOutputs, _named(chosen), lane=chosen.lane, tail=chosen.tail)


def _prefix(run: Sequence[r.PrefixInputs]) -> Iterator[Produced]:
    first, hidden = run[0], 64
    dtype, outputs = getattr(mx, first.dtype), (HEADS + 1) * first.dim
    norm_dtype = mx.float32 if first.kind == "promoted" else dtype
    bits = {"q4": 4, "q8": 8}.get(first.kind)
    weights = qsa.Weights(
        query_norm=_ramp((first.dim,), 185, norm_dtype),
        key_norm=_ramp((first.dim,), 186, norm_dtype),
        rotation=qsa.Rotation(mx.array([1 / (i + 1) for i in range(first.rot // 2)], mx.float32), 1.125),
        projection=_projection(outputs, hidden, bits, 187, dtype),
    )
    indexer = qsa.Indexer(qsa.Config(head_dim=first.dim, tf32=first.tf32), weights)
    cache, routing = qsa.IndexerCache(), qsa.Routing(gather=True, decode=True, minimum=0)
    for given in run:
        cache.trim(given.trim)
        pos, supplied = cache.offset, given.kind == "supplied"
        if supplied:
            x = _ramp((1, given.rows, 2 * outputs), 191 + 7 * given.step, dtype)[..., ::2]
        else:
            x = _ramp((1, given.rows, hidden), 190 + 7 * given.step, dtype)
        chosen = indexer(x, cache, routing, supplied=supplied)
        arrays = _present(raw=cache.raw, pooled=cache.pooled, mirror=cache.mirror) | _named(chosen)
        yield _produced(
            r.PrefixOutputs,
            arrays,
            pos=pos,
            offset=cache.offset,
            pooled_len=cache.pooled_len,
            lane=chosen.lane,
            names=list(arrays),
        )
        cache.advance(given.rows)


def _commit(run: Sequence[r.CommitInputs]) -> Iterator[Produced]:
    # The producer in a report is a property of the device, and the recording one had tensor units.
    indexer = qsa.CompiledIndexer(qsa.Config(topk=8), _commit_weights(run[0]), tensor_units=True)
    cache = qsa.IndexerCache()
    for previous, given in zip([run[0], *run], run, strict=False):
        if given.step in _NEW_BANK_STEPS[given.quantized]:
            indexer.budgets, indexer.weights = _LATER_BUDGETS, _commit_weights(given)
        elif given.frequencies != previous.frequencies:
            indexer.weights = replace(indexer.weights, rotation=_commit_weights(given).rotation)
        if given.step == _RESERVE_STEP:
            cache.reserve(*_RESERVED)
        if given.step == _TRIM_STEP:
            cache.trim(_TRIMMED)
        cache.offset = given.pos
        if given.supplied:
            x = _ramp((1, given.rows, 704), 63 + given.step, mx.bfloat16)[..., :640]
        else:
            x = _ramp((1, given.rows, 128), 43 + given.step, mx.bfloat16)
        # Hashed after the call, to show that it has left them alone.
        before = _present(raw_before=cache.raw, pooled_before=cache.pooled)
        chosen = indexer(x, cache, supplied=given.supplied, mode=given.mode)
        yield _produced(
            r.CommitOutputs,
            _named(chosen) | _present(raw=cache.raw, pooled=cache.pooled) | before,
            kind=chosen.lane,
            tail=chosen.tail,
            pooled_len=cache.pooled_len,
            report=indexer.report(),
        )
        cache.advance(given.rows)


def _commit_weights(given: r.CommitInputs) -> qsa.Weights:
    bits, salt = (4, 75) if given.quantized else (None, 231)
    return qsa.Weights(
        query_norm=_ramp((128,), 72, mx.bfloat16),
        key_norm=_ramp((128,), 73, mx.bfloat16),
        rotation=qsa.Rotation(mx.array(given.frequencies, mx.float32)),
        projection=_projection(640, 128, bits, salt, mx.bfloat16),
    )


def _ramp(shape: tuple[int, ...], salt: int, dtype: mx.Dtype) -> mx.array:
    """Element i is ((17 i + 13 salt) mod 257 - 128) / 128, which every float dtype holds exactly."""
    period = ((17 * np.arange(_PERIOD) + 13 * salt) % _PERIOD - 128).astype(np.float32) / 128
    size = math.prod(shape)
    return mx.tile(mx.array(period).astype(dtype), size // _PERIOD + 1)[:size].reshape(shape)


def _projection(
    outputs: int, inputs: int, bits: int | None, salt: int, dtype: mx.Dtype
) -> qsa.Dense | qsa.Quantized:
    if bits is None:
        return qsa.Dense(_ramp((outputs, inputs), salt, dtype))
    words = (2654435761 * np.arange(outputs * inputs * bits // 32, dtype=np.uint64) + 12345) % 2**32
    scales, biases = (_ramp((outputs, inputs // _GROUP), each, dtype) / 64 for each in (salt, salt + 1))
    codes = mx.array(words.astype(np.uint32)).reshape(outputs, -1)
    return qsa.Quantized(codes, scales, biases, bits, _GROUP)


def _named(selection: qsa.Selection) -> dict[str, mx.array]:
    names = ("indices", "valid") if len(selection.arrays) == 2 else ("selection",)
    return dict(zip(names, selection.arrays, strict=False))


def _present(**buffers: mx.array | None) -> dict[str, mx.array]:
    return {name: buffer for name, buffer in buffers.items() if buffer is not None}


def _produced(model: type[Outputs], arrays: dict[str, mx.array], /, **fields: Any) -> Produced:
    shapes = [list(array.shape) for array in arrays.values()]
    # The reference records hash float32, whatever the dtype.
    digests = [exact_digest(array, "<f4") for array in arrays.values()]
    return Produced(model(shapes=shapes, sha256=digests, **fields), tuple(arrays))
