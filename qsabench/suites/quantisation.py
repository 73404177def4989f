"""The quantisation that a benchmark of a captured block uses unless it is told another."""

import qsabench

BITS = (8, 4)
GROUP_SIZES = (32, 64, 128)
_USUAL_GROUP_SIZE = 64


def quantisation(
    capture: qsabench.Capture, bits: int | None, group_size: int | None = None
) -> tuple[int | None, int]:
    """The bits and the group size: those given, or else those of the model's own matmul."""
    own_bits, own_size = capture.recipe.weight_bits, capture.recipe.weight_group_size
    if group_size is None:
        group_size = own_size if own_size in GROUP_SIZES else _USUAL_GROUP_SIZE
    if bits is not None or not own_bits:
        return bits, group_size
    if own_bits not in BITS:
        capture.note(f"The model's weights have {own_bits} bits, which no kernel takes, so they are decoded.")
        return None, group_size
    capture.note(f"As in the model, the weights are quantised to {own_bits} bits, in groups of {group_size}.")
    return own_bits, group_size
