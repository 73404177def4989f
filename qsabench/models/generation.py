"""What generation does that the timed phases do not. These small runs are only checked."""

from typing import Any

import mlx.core as mx

from qsabench.arrays import finish, seed_generators
from qsabench.arrays.walk import Leaves, output_leaves
from qsabench.machine.backend import active_backend
from qsabench.models.calls import arrays_in
from qsabench.models.load import LanguageModel
from qsabench.models.phases import Phase, fill
from qsabench.models.variant import Variant

# The lengths of the batch's prompts, and of one prompt's pieces.
_PROMPTS, _PIECES = (4, 2), (3, 3)
# The second step reads what the first one stored.
_STEPS = 2
# One token that should have left the window changes little, so a check goes this far beyond it.
_BEYOND = 1.25
# The most bytes of weights, times tokens, that a run past the window may take: a second or a few.
_MOST_WORK = {"cpu": 2e9, "metal": 5e12, "cuda": 5e13}


class Generation(Phase):
    """Reads a prompt in some way, and then decodes a few tokens."""

    gives_logits = True

    def __init__(self, text: mx.array) -> None:
        # Plain numbers, so that a process with another MLX can read them.
        self.inputs = (text.tolist(),)

    def outputs(self, variant: Variant, arguments: tuple[Any, ...] | None = None) -> Leaves:
        seed_generators(0)
        text = mx.array(self.inputs[0])
        cache, logits = self._read(variant, text[:, :-_STEPS])
        for at in range(text.shape[1] - _STEPS, text.shape[1]):
            logits.append(variant(text[:, at : at + 1], cache=cache))
            finish(logits)
        return output_leaves(mx.concatenate([each.reshape(-1, each.shape[-1]) for each in logits]))

    def _read(self, variant: Variant, prompt: mx.array) -> tuple[list[Any], list[mx.array]]:
        """The filled cache, and the prompt's logits that are to be compared."""
        raise NotImplementedError


class InPieces(Generation):
    name, setting = "pieces", "a prompt that is read in two pieces"
    shows_parts = True

    def _read(self, variant: Variant, prompt: mx.array) -> tuple[list[Any], list[mx.array]]:
        cache = variant.new_cache()
        fill(variant, prompt[:, : _PIECES[0]], cache)
        return cache, fill(variant, prompt[:, _PIECES[0] :], cache)


class InABatch(Generation):
    """As in mlx-lm, the shorter prompt is padded on the right, and the caches then line the two up."""

    name, setting = "batch", "a batch of two unequal prompts"

    def _read(self, variant: Variant, prompt: mx.array) -> tuple[list[Any], list[mx.array]]:
        cache, padding = variant.new_cache(len(_PROMPTS)), [max(_PROMPTS) - each for each in _PROMPTS]
        with variant.edits:
            for each in cache:
                each.prepare(lengths=list(_PROMPTS), right_padding=padding)
        fill(variant, prompt, cache)
        with variant.edits:
            for each in cache:
                each.finalize()
        finish(arrays_in(cache))
        return cache, []


class PastTheWindow(Generation):
    name, setting = "window", "a prompt that is longer than the sliding window"

    def _read(self, variant: Variant, prompt: mx.array) -> tuple[list[Any], list[mx.array]]:
        fill(variant, prompt, cache := variant.new_cache())
        return cache, []


def generation_checks(loaded: LanguageModel, control: Variant, reached: int) -> tuple[list[Generation], int]:
    """The checks for a trial that has `reached` a position, and a window that none passes, or 0."""
    checks: list[Generation] = [InPieces(loaded.tokens(sum(_PIECES) + _STEPS))]
    if control.can_batch():
        checks.append(InABatch(loaded.tokens(max(_PROMPTS) + _STEPS, len(_PROMPTS))))
    window = max(_windows(control.new_cache()), default=0)
    length = int(_BEYOND * window) + 2 * _STEPS
    if not window or reached >= length:
        return checks, 0
    if length * control.weight_bytes > _MOST_WORK[active_backend()]:
        return checks, window if reached <= window else 0
    return [*checks, PastTheWindow(loaded.tokens(length))], 0


def _windows(caches: Any) -> list[int]:
    """The sizes of mlx-lm's rotating and chunked caches. A layer may have a list of caches."""
    found = []
    for cache in caches:
        found += _windows(getattr(cache, "caches", ()))
        found += filter(None, (getattr(cache, name, None) for name in ("max_size", "chunk_size")))
    return found
