"""Finding the norms and RoPE that gave q and k: guessed from what was seen, and proved by replay."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.base.errors import InputError
from qsabench.capture import rotation
from qsabench.capture.capture import Capture
from qsabench.capture.preparation import prepare
from qsabench.capture.recipe import Recipe
from qsabench.capture.rotation import Pairing, Values, as_values
from qsabench.capture.sources import Norm, OperandSource, factors, sources
from qsabench.capture.stored import LazyTensor
from qsabench.capture.trace import TracedCall

# Guesses are made on this many tokens and heads. The proof takes all.
_TOKENS, _HEADS = 48, 8
# A table holds at most a 2 x 2 matrix for each pair of channels.
_TABLE_VALUES_PER_CHANNEL = 2

Description = tuple[dict[str, mx.array], dict[str, Any]]


@dataclass(frozen=True)
class Proof:
    """Tensors and settings whose replay gave q and k, with a relative rms `error` that is only rounding."""

    tensors: dict[str, mx.array]
    settings: dict[str, Any]
    sources: dict[str, OperandSource]
    error: float
    fitted: bool = False


@dataclass(frozen=True, eq=False)
class _Guess:
    """That an operand is `source` after `norm`, of which `sample` is a part, and then perhaps turned."""

    source: OperandSource
    norm: Norm | None
    sample: Values
    limit: float

    @property
    def steps_missed(self) -> int:
        return 0 if self.source.original else 1 if self.norm else 2


def rounding_limit(*dtypes: mx.Dtype) -> float:
    """The relative error that rounding alone can explain."""
    return max(1e-5, *(2 * float(mx.finfo(dtype).eps) for dtype in dtypes))


class Recovery:
    """The search for how a block's `calls` made the `operands`, [tokens, heads, width], from its `inputs`."""

    def __init__(
        self, operands: Mapping[str, mx.array], calls: list[TracedCall], inputs: list[mx.array]
    ) -> None:
        self._operands, self._calls, self._inputs = operands, calls, inputs
        self._tokens = operands["q"].shape[0]
        self._rows = np.linspace(0, self._tokens - 1, min(self._tokens, _TOKENS)).astype(int)
        self._after = np.concatenate([self._sample(operands[name]) for name in "qk"], axis=1)

    def source_of_v(self) -> OperandSource | None:
        v = self._operands["v"]
        found = (source for source, _ in sources("v", self._operands, self._calls, self._inputs))
        return next((s for s in found if s.original and mx.array_equal(s.values().astype(v.dtype), v)), None)

    def proof(self) -> Proof | None:
        """The description that leaves out the fewest steps, and among those the most exact."""

        def steps_missed(pair: tuple[_Guess, _Guess]) -> int:
            return pair[0].steps_missed + pair[1].steps_missed

        pairs = sorted(itertools.product(self._guesses("q"), self._guesses("k")), key=steps_missed)
        for _, group in itertools.groupby(pairs, steps_missed):
            likely = [pair for pair in group if self._agree(*pair)]
            # A fit follows the rounding too, so it could beat the block's own tables if they competed.
            for ropes in (self._seen_ropes, self._fitted_ropes):
                proofs = []
                for q, k in likely:
                    for proof in filter(None, (self._replay(q, k, rope) for rope in ropes(q, k))):
                        if proof.error == 0:
                            return proof
                        proofs.append(proof)
                if proofs:
                    return replace(
                        min(proofs, key=lambda proof: proof.error), fitted=ropes == self._fitted_ropes
                    )
        return None

    def _sample(self, x: mx.array) -> Values:
        return as_values(x[mx.array(self._rows), :_HEADS])

    def _guesses(self, name: str) -> Iterator[_Guess]:
        reached = self._operands[name]
        after = self._sample(reached)
        for source, norms in sources(name, self._operands, self._calls, self._inputs):
            x, limit = source.values(mx.array(self._rows)), rounding_limit(source.array.dtype, reached.dtype)
            for norm in norms:
                before = as_values(_normed(x[:, :_HEADS], norm))
                if rotation.may_be_turned(before, after, limit):
                    yield _Guess(source, norm, before, limit)

    def _agree(self, q: _Guess, k: _Guess) -> bool:
        """Whether one epsilon and one rotation, which is all that a capture has, can serve both guesses."""
        if q.norm and k.norm and q.norm.eps != k.norm.eps:
            return False
        return rotation.may_be_turned(np.concatenate([q.sample, k.sample], axis=1), self._after, q.limit)

    @cached_property
    def _tables(self) -> list[Values]:
        largest = _TABLE_VALUES_PER_CHANNEL * self._tokens * self._operands["q"].shape[2]
        return rotation.possible_tables(factors(self._calls, largest), self._tokens)

    def _seen_ropes(self, q: _Guess, k: _Guess) -> Iterator[Description]:
        yield from (_of_fast_rope(call.arguments) for call in reversed(self._calls) if call.kind == "rope")
        yield {}, {}
        before, found = np.concatenate([q.sample, k.sample], axis=1), []
        for pairing in rotation.pairings(before, self._after, q.limit):
            fitted, energy = pairing.fit(before, self._after)
            cos, sin = (
                rotation.recognised(part, energy, self._tables, self._rows, q.limit)
                for part in (fitted.real, fitted.imag)
            )
            if cos and sin:
                found.append((pairing, cos, sin))
        # The slowest pairs barely turn, so several widths can agree. A whole table is the best evidence.
        for pairing, cos, sin in sorted(found, key=lambda each: (len(each[1] + each[2]), -each[0].width)):
            tensors, settings = _of_tables(pairing, np.hstack(cos), np.hstack(sin))
            yield tensors, settings
            yield tensors, settings | {"rope_precision": "operands"}

    def _fitted_ropes(self, q: _Guess, k: _Guess) -> Iterator[Description]:
        """Tables fitted to q and k, for a rotation whose own were never seen, as inside a custom kernel."""
        sample = np.concatenate([q.sample, k.sample], axis=1)
        # Half the limit, because this fit has no table to confirm it.
        possible = rotation.pairings(sample, self._after, q.limit / 2)
        untouched = [each for each in possible if (sample == self._after)[..., each.width :].all()]
        for pairing in untouched[:1] or possible[-1:]:
            before = [_normed(guess.source.values()[:, :_HEADS], guess.norm) for guess in (q, k)]
            after = [self._operands[name][:, :_HEADS] for name in "qk"]
            fitted, _ = pairing.fit(*(as_values(mx.concatenate(x, axis=1)) for x in (before, after)))
            if abs(fitted.imag).max() > q.limit:
                yield _of_tables(pairing, fitted.real, fitted.imag)

    def _replay(self, q: _Guess, k: _Guess, rope: Description) -> Proof | None:
        guesses, dtype = {"q": q, "k": k}, self._operands["q"].dtype
        tensors = {name: guess.source.values().astype(dtype) for name, guess in guesses.items()}
        tensors["v"], settings = self._operands["v"].astype(dtype), dict(rope[1])
        for name, guess in guesses.items():
            if guess.norm:
                tensors[f"{name}_norm"], settings["norm_eps"] = guess.norm.weight, guess.norm.eps
        tensors |= rope[0]
        try:
            stored = {name: LazyTensor.of(array) for name, array in tensors.items()}
            preparation = Capture("the block", stored, Recipe().changed(settings)).preparation()
        except InputError:
            return None
        found, expected = (
            mx.concatenate(parts, axis=1).astype(mx.float32)
            for parts in (
                [prepare(name, tensors[name], preparation)[0].swapaxes(0, 1) for name in guesses],
                [self._operands[name] for name in guesses],
            )
        )
        # Token by token, so that a few which the block treats differently do not vanish among the rest.
        error, size = (mx.square(x).sum(axis=(1, 2)) for x in (found - expected, expected))
        if not mx.all(error <= q.limit**2 * size):
            return None
        if preparation.rope:  # Other frameworks need the tables, even where MLX computes its own.
            tensors |= {"rope_cos": preparation.rope.cos, "rope_sin": preparation.rope.sin}
        relative = float(mx.sqrt(error.sum() / size.sum())) if error.any() else 0.0
        return Proof(tensors, settings, {"q": q.source, "k": k.source}, relative)


def _normed(x: mx.array, norm: Norm | None) -> mx.array:
    return mx.fast.rms_norm(x, norm.weight, norm.eps) if norm else x


def _of_tables(pairing: Pairing, cos: Values, sin: Values) -> Description:
    settings = {"rope_width": pairing.width, "rope_pairing": "interleaved" if pairing.interleaved else "half"}
    return {"rope_cos": mx.array(cos, mx.float32), "rope_sin": mx.array(sin, mx.float32)}, settings


def _of_fast_rope(given: Mapping[str, Any]) -> Description:
    settings = {
        "rope_base": None if given.get("base") is None else float(given["base"]),
        "rope_width": int(given["dims"]),
        "rope_pairing": "interleaved" if given["traditional"] else "half",
        "rope_scale": float(given["scale"]),
        "rope_offset": int(mx.array(given["offset"]).reshape(-1)[0]),
    }
    return {} if given.get("freqs") is None else {"rope_freqs": given["freqs"]}, settings
