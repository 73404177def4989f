"""The standard tensors: their names, and bringing each to its standard shape."""

import re
from collections.abc import Mapping

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.base.errors import InputError, unknown
from qsabench.capture.preparation import OPERANDS as OPERANDS
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor

LINEARS = ("qkv", "out", "fc1", "fc2")
TABLES = ("rope_cos", "rope_sin")
WEIGHTS = tuple(f"{name}.weight" for name in LINEARS)
VECTORS = ("q_norm", "k_norm", "rope_freqs")
STANDARD = (*LINEARS, *WEIGHTS, *OPERANDS, *VECTORS, *TABLES)
# RoPE's angles need float32, whatever the activations have.
CASTABLE = tuple(name for name in STANDARD if not name.startswith("rope_"))
PER_TOKEN = (*LINEARS, *OPERANDS, *TABLES)
RANDOM = "random"
ADVICE = "If tokens and heads are swapped, use --set layout=tokens or --set layout=heads."


def renamed(tensors: Mapping[str, LazyTensor], names: Mapping[str, str], where: str) -> dict[str, LazyTensor]:
    """Give `tensors` their standard names, in any letter case. `names` maps a standard name to the file's."""
    result = {key: tensor for key, tensor in tensors.items() if key.lower() not in STANDARD}
    for name in STANDARD:
        spellings = [key for key in tensors if key.lower() == name]
        if len(spellings) > 1 and name not in names:
            raise InputError(
                f"{where} has both {spellings[0]!r} and {spellings[1]!r}, which differ only in letter case. "
                f"Choose one with --map {name}={spellings[0]}."
            )
        if spellings:
            result[name] = tensors[spellings[0]]
    for ours, theirs in names.items():
        if ours not in STANDARD:
            raise unknown("standard tensor name", ours, STANDARD, f"--map {ours}={theirs}")
        if theirs in tensors:
            result[ours] = tensors[theirs]
        elif ours in WEIGHTS and theirs == RANDOM:
            result.pop(ours, None)
        else:
            raise unknown("tensor", theirs, tensors, where)
    for linear in LINEARS:
        if linear in names and f"{linear}.weight" not in names:
            result |= _weight_of_mapped(linear, tensors, names, f"{linear}.weight" in result, where)
    return result


def _weight_of_mapped(
    linear: str, tensors: Mapping[str, LazyTensor], names: Mapping[str, str], has_one: bool, where: str
) -> dict[str, LazyTensor]:
    """The weight that belongs to a layer's mapped input, so that random values do not take its place."""
    theirs, spelled = names[linear], {key.lower(): key for key in tensors}
    for stem in (theirs.lower(), re.sub(r"[._/](x|in|inputs?)$", "", theirs.lower())):
        for key in (stem + separator + "weight" for separator in "._/"):
            if key in spelled:
                return {f"{linear}.weight": tensors[spelled[key]]}
    fitting = [
        key
        for key, tensor in tensors.items()
        if re.search(r"weight|(^|[._/])w($|[._/\d])", key.lower())
        and tensor.shape[1:] == tensors[theirs].shape[-1:]
        and key not in names.values()
        and key.lower().removesuffix(".weight") not in spelled.keys() - {key.lower()}
    ]
    if fitting and not has_one:
        raise InputError(
            f"{where}: --map {linear}={theirs} leaves {linear} without a weight, and the file has some that "
            f"fit: {', '.join(fitting[:12])}. Add --map {linear}.weight={fitting[0]}, or "
            f"--map {linear}.weight={RANDOM} for seeded random values."
        )
    return {}


def standard_form(name: str, x: mx.array, recipe: Recipe, where: str) -> mx.array:
    """`x` in the shape that the format gives for `name`, without a batch axis."""
    if name not in STANDARD:
        return x

    def wrong(expected: str) -> InputError:
        return InputError(f"{where}: {name} has the shape {list(x.shape)}, and should be {expected}.")

    if x.size == 0:
        raise wrong("not empty")
    if name in OPERANDS:
        if x.ndim == 4 and x.shape[0] != 1:
            raise wrong("a batch of one. Save a single sequence")
        if x.ndim not in (3, 4):
            raise wrong("[tokens, heads, head width] or [1, heads, tokens, head width]")
        head_major = recipe.layout == "heads" or (recipe.layout is None and x.ndim == 4)
        x = x.reshape(x.shape[-3:])
        return x.swapaxes(0, 1) if head_major else x
    if name in LINEARS:
        if x.ndim < 2:
            raise wrong("[tokens, width]")
        return x.reshape(-1, x.shape[-1])
    if name in VECTORS:
        if x.ndim == 0 or x.size != x.shape[-1]:
            raise wrong("one vector, shared by all heads")
        return x.reshape(-1)
    if x.ndim < 2 or sum(n > 1 for n in x.shape[:-1]) > 1:
        raise wrong("[tokens, RoPE width / 2]" if name in TABLES else "[outputs, inputs]")
    return x.reshape(-1, x.shape[-1])


def check_operands(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], where: str) -> None:
    """Raise an error unless an attention can take operands of these shapes."""
    if not (q[0] == k[0] == v[0] and q[2] == k[2] and k[1] == v[1] and q[1] % k[1] == 0):
        raise InputError(
            f"{where}: q, k and v read as [tokens, heads, head width] = {list(q)}, {list(k)} and {list(v)}, "
            "which do not fit: they need the same tokens, q and k the same head width, and k and v a number "
            f"of heads that divides q's. {ADVICE}"
        )


def with_tokens(x: mx.array, tokens: int) -> mx.array:
    """The first `tokens` rows of `x`, repeated from the start if there are fewer."""
    copies = ceil_div(tokens, x.shape[0])
    return (mx.tile(x, (copies,) + (1,) * (x.ndim - 1)) if copies > 1 else x)[:tokens]
