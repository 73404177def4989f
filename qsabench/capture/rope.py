"""Building a capture's RoPE from its recipe and its saved frequencies or tables.

`shape` is that of q, [tokens, heads, head width]. `where` names the capture in errors.
"""

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.capture.preparation import Angles, Rope
from qsabench.capture.recipe import Recipe


def from_frequencies(freqs: mx.array | None, recipe: Recipe, shape: tuple[int, ...], where: str) -> Rope:
    """The RoPE that `mx.fast.rope` applies, with `freqs` or else with the recipe's `rope_base`."""
    width = recipe.rope_width or shape[2] // 2 * 2
    if freqs is not None and 2 * freqs.size != width:
        raise InputError(f"{where}: rope_freqs has {freqs.size} values. Set rope_width to twice that.")
    angles = Angles(recipe.rope_base, freqs, recipe.rope_scale, recipe.rope_offset)
    return Rope.from_angles(angles, shape[0], width, recipe.rope_pairing == "interleaved")


def from_tables(cos: mx.array, sin: mx.array, recipe: Recipe, shape: tuple[int, ...], where: str) -> Rope:
    """The RoPE that multiplies by the tables `cos` and `sin`, in their dtype."""
    tokens, _, head_width = shape
    interleaved = recipe.rope_pairing == "interleaved"
    if cos.shape != sin.shape or cos.shape[0] < tokens:
        raise InputError(
            f"{where}: rope_cos and rope_sin have the shapes {list(cos.shape)} and {list(sin.shape)}, "
            f"and should both be [{tokens}, RoPE width / 2]."
        )
    cos, sin = _without_repeats(mx.stack([cos[:tokens], sin[:tokens]]), recipe.rope_width, interleaved)
    if 2 * cos.shape[1] > head_width or recipe.rope_width not in (None, 2 * cos.shape[1]):
        raise InputError(
            f"{where}: rope_cos has {cos.shape[1]} columns, too many or too few for a RoPE width of "
            f"{recipe.rope_width or head_width}. Check rope_width and rope_pairing (half or interleaved)."
        )
    wide = mx.contiguous(cos.astype(mx.float32)), mx.contiguous(sin.astype(mx.float32))
    return Rope(*wide, interleaved, dtype=cos.dtype)


def _without_repeats(tables: mx.array, width: int | None, interleaved: bool) -> mx.array:
    """Keep one column for each pair of channels. Many models store each angle twice, once for each."""
    columns = tables.shape[-1]
    if columns % 2 or width == 2 * columns:
        return tables
    first, second = (tables[..., ::2], tables[..., 1::2]) if interleaved else mx.split(tables, 2, axis=-1)
    return first if mx.array_equal(first, second) else tables
