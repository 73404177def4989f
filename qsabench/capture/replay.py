"""From a capture's tensors and recipe to the arguments of its attention."""

from typing import TYPE_CHECKING

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.capture.layout import ADVICE, OPERANDS, TABLES
from qsabench.capture.preparation import Angles, Preparation, Rope

if TYPE_CHECKING:
    from qsabench.capture.capture import Capture


def check_operands(capture: "Capture") -> None:
    capture.require(*OPERANDS)
    q, k, v = (capture.shape(name) for name in OPERANDS)
    read_as = f"q, k and v read as [tokens, heads, head width] = {list(q)}, {list(k)} and {list(v)}"
    if not (q[0] == k[0] == v[0] and q[2] == k[2] and k[1] == v[1] and q[1] % k[1] == 0):
        raise InputError(
            f"{capture.name}: {read_as}, which do not fit: they need the same tokens, q and k the same "
            f"head width, and k and v a number of heads that divides q's. {ADVICE}"
        )


def preparation(capture: "Capture") -> Preparation:
    check_operands(capture)
    recipe, width = capture.recipe, capture.shape("q")[2]
    norms = {}
    for name in ("q", "k"):
        if f"{name}_norm" in capture:
            weight = capture[f"{name}_norm"]
            if weight.size != width:
                raise InputError(f"{capture.name}: {name}_norm has {weight.size} values, and a head {width}.")
            weight = 1 + weight if recipe.norm_form == "offset" else weight
            norms[name] = weight.astype(getattr(mx, capture.dtype(name)))
    found = Preparation(norms, recipe.norm_eps, _rope(capture))
    mx.eval(found.arrays())
    return found


def _rope(capture: "Capture") -> Rope | None:
    recipe = capture.recipe
    tokens, _, head_width = capture.shape("q")
    interleaved = recipe.rope_pairing == "interleaved"
    if recipe.rope_width and recipe.rope_width > head_width:
        raise InputError(f"{capture.name}: rope_width is {recipe.rope_width}, and a head only {head_width}.")
    if recipe.rope_base is not None or "rope_freqs" in capture:
        width = recipe.rope_width or head_width // 2 * 2
        freqs = capture["rope_freqs"].astype(mx.float32) if recipe.rope_base is None else None
        if freqs is not None and 2 * freqs.size != width:
            raise InputError(
                f"{capture.name}: rope_freqs has {freqs.size} values. Set rope_width to twice that."
            )
        angles = Angles(recipe.rope_base, freqs, recipe.rope_scale, recipe.rope_offset)
        return Rope.from_angles(angles, tokens, width, interleaved)
    if not any(name in capture for name in TABLES):
        return None
    capture.require(*TABLES)
    cos, sin = (capture[name].astype(mx.float32) for name in TABLES)
    if cos.shape != sin.shape or cos.shape[0] < tokens:
        raise InputError(
            f"{capture.name}: rope_cos and rope_sin have the shapes {list(cos.shape)} and {list(sin.shape)}, "
            f"and should both be [{tokens}, RoPE width / 2]."
        )
    cos, sin = _one_column_a_pair(mx.stack([cos[:tokens], sin[:tokens]]), recipe.rope_width, interleaved)
    if 2 * cos.shape[1] > head_width or recipe.rope_width not in (None, 2 * cos.shape[1]):
        raise InputError(
            f"{capture.name}: rope_cos has {cos.shape[1]} columns, too many or too few for a RoPE width of "
            f"{recipe.rope_width or head_width}. Check rope_width and rope_pairing (half or interleaved)."
        )
    return Rope(mx.contiguous(cos), mx.contiguous(sin), interleaved)


def _one_column_a_pair(tables: mx.array, width: int | None, interleaved: bool) -> mx.array:
    """Many models store each angle twice, once for each channel of its pair."""
    columns = tables.shape[-1]
    if columns % 2 or width == 2 * columns:
        return tables
    first, second = (tables[..., ::2], tables[..., 1::2]) if interleaved else mx.split(tables, 2, axis=-1)
    return first if mx.array_equal(first, second) else tables
