"""Guards against outputs whose agreement shows less than it seems to."""

from qsabench.arrays import by_library, is_array
from qsabench.checks.numerics import listed
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.side import BoundSide
from qsabench.result.trial import Caution

# An output under this share of the largest one, such as a length, is no work beside it.
_SLIGHT = 1 / 256
_BLANKS = {
    "no_finite_output": (
        "only NaN or infinity",
        "Look for overflow, or inputs outside the function's range.",
    ),
    "empty_output": ("no elements", "Look at the shapes and slices."),
    "zero_output": ("only zeros", "Look for underflow, or inputs and weights that are zero."),
    "loose_tolerance": (
        "huge values, such as a mask, that outweigh far different ones",
        "Leave `relative_rmse` out, or use `scale`, so that each value is judged by its neighbours.",
    ),
}
STATE_UNCHECKED = Caution(
    code="state_unchecked",
    message="The states differ in structure, so they were not compared. The outputs of one more step were. "
    "Make sure that the outputs depend on all that the state should hold.",
)
_NEAR_EMPTY = Caution(
    code="near_empty",
    message="A time is close to that of an empty call, so it may measure overhead or a free view rather "
    "than work. Use larger inputs, and return arrays that have to be computed.",
)
_ONLY_VIEWS = Caution(
    code="near_empty",
    message="The candidate only returns views where the control computes or copies, so whatever reads them "
    "may pay instead. Time that step too, or return arrays that have to be computed.",
)


def show_something(pair: Pair) -> list[Caution]:
    # A state often has parts that are still empty or zero.
    blank = {
        path: code
        for path, code in pair.numerics.blank.items()
        if not path.startswith("state") or code == "no_finite_output"
    }
    return [STATE_UNCHECKED] * pair.control.takes_extra_step + [
        Caution(
            code=code,
            message=f"Both sides have {what} in {listed(paths)}, so agreement there shows little. {advice}",
        )
        for code, (what, advice) in _BLANKS.items()
        if (paths := [path for path, found in blank.items() if found == code])
    ]


def take_work(pair: Pair, speeds: Speeds) -> list[Caution]:
    def returns_views(side: BoundSide) -> bool:
        arrays = list(filter(is_array, side.outputs.values()))
        largest = max((array.nbytes for array in arrays), default=0)
        groups = by_library(array for array in arrays if array.nbytes > _SLIGHT * largest)
        return bool(groups) and all(
            library.are_views(arrays, pair.inputs.arrays, side.run) for library, arrays in groups.items()
        )

    if returns_views(pair.candidate) and not returns_views(pair.control):
        return [_ONLY_VIEWS]
    return [_NEAR_EMPTY] if speeds.near_empty else []
