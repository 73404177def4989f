"""Every warning that a result can hold, with its figures and its remedy.

To add one, write a subclass of `Known` with its fields and its `text`, and a row in docs/method.md.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import model_validator
from pydantic.alias_generators import to_snake

from qsabench.result.trial import Caution


class Known(Caution):
    """A warning whose code is its class's name in snake case, and whose message is `text` with its fields."""

    text: ClassVar[str]
    code: str = ""
    message: str = ""

    @model_validator(mode="before")
    @classmethod
    def _in_stored_form(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {**fields, "code": cls.stored_code(), "message": cls.message_for([fields]), "figures": fields}

    @classmethod
    def stored_code(cls) -> str:
        return cls.model_fields["code"].default or to_snake(cls.__name__)

    @classmethod
    def message_for(cls, figures: Sequence[dict[str, Any]]) -> str:
        return cls.text.format_map({name: _Shown([each[name] for each in figures]) for name in figures[0]})


def merge_key(warning: Caution) -> tuple[str, str]:
    """What is equal among the warnings that differ only in their measured figures."""
    if not _kind_with_range(warning):
        return warning.code, warning.message
    return warning.code, repr([each for each in warning.figures.values() if not isinstance(each, float)])


def merged_message(alike: Sequence[Caution]) -> str:
    """One message for warnings with the same `merge_key`, with the range of each figure."""
    kind = _kind_with_range(alike[0])
    return kind.message_for([each.figures for each in alike]) if kind else alike[0].message


def listed(names: Iterable[str], most: int = 4, separator: str = ", ") -> str:
    """The first few of `names`, and how many are left."""
    names = list(names)
    return separator.join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def _kind_with_range(warning: Caution) -> type[Known] | None:
    """The class of a warning that has a measured figure. One from another release may fit no class."""
    types = {name: type(value) for name, value in warning.figures.items()}
    if float not in types.values():
        return None
    for kind in Known.__subclasses__():
        if kind.stored_code() == warning.code:
            fields = kind.model_fields.keys() - Caution.model_fields.keys()
            return kind if types == {name: kind.model_fields[name].annotation for name in fields} else None
    return None


@dataclass(frozen=True)
class _Shown:
    """One field of several alike warnings, as their message shows it."""

    values: list[Any]

    def __format__(self, spec: str) -> str:
        if isinstance(self.values[0], list):
            return listed(map(str, self.values[0]))
        low, high = format(min(self.values), spec), format(max(self.values), spec)
        return low if low == high else f"{low} to {high}"


# The timing.


class Drift(Known):
    change: float
    text = (
        "The control's time changed by {change:+.0%} during the trial. A speedup holds, but not the "
        "absolute times: close other work, and let a hot machine cool."
    )


class Stalls(Known):
    text = (
        "Some calls take far longer than the usual one. The verdict counts them, so it need not follow the "
        "median times. Look for recompiling, allocation or locks."
    )


class FewBlocks(Known):
    least: int
    text = (
        "Under {least} blocks, so the interval is wide, and rare stalls are missed. Raise --budget or "
        "--blocks."
    )


class ClocksDisagree(Known):
    by_device: str
    host: str
    by_host: str
    deciding: str
    text = (
        "The GPU's own time says {by_device}, but {host} time, which includes launching the work, says "
        "{by_host}. The verdict is by the {deciding} clock, and --clock chooses another."
    )


class OrderingCost(Known):
    microseconds: float
    share: float
    text = (
        "Keeping queued calls in order adds up to {microseconds:.0f} µs to each, which is {share:.0%} of the "
        "quicker side's time, so the sides may be further apart than they read. Use larger inputs."
    )


class NoDeviceClock(Known):
    why: str
    text = "No device clock: {why}."


class CudaGraphsOff(Known):
    text = (
        "CUPTI crashed on one of MLX's CUDA graphs, so this was measured with MLX_USE_CUDA_GRAPHS=0 on both "
        "sides, where independent kernels do not overlap. --clock queued keeps the graphs."
    )


class NearEmpty(Known):
    text = (
        "A time is close to that of an empty call, so it may measure overhead or a free view rather than "
        "work. Use larger inputs, and return arrays that have to be computed."
    )


class OnlyViews(Known):
    code: str = "near_empty"
    text = (
        "The candidate only returns views where the control computes or copies, so whatever reads them may "
        "pay instead. Time that step too, or return arrays that have to be computed."
    )


class ProfileRough(Known):
    phase: str
    share: float
    text = (
        "In {phase}, the modules add up to {share:.0%} of the whole, so take their shares as rough. Modules "
        "that are about as quick as a wait cannot be timed well alone."
    )


# The checks.


class NoFiniteOutput(Known):
    paths: list[str]
    text = (
        "Both sides have only NaN or infinity in {paths}, so agreement there shows little. Look for "
        "overflow, or inputs outside the function's range."
    )


class EmptyOutput(Known):
    paths: list[str]
    text = (
        "Both sides have no elements in {paths}, so agreement there shows little. Look at the shapes and "
        "slices."
    )


class ZeroOutput(Known):
    paths: list[str]
    text = (
        "Both sides have only zeros in {paths}, so agreement there shows little. Look for underflow, or "
        "inputs and weights that are zero."
    )


class Narrow(Known):
    inputs: list[str]
    problem: str
    text = (
        "The sides agree on the given inputs, but not on {inputs}. On the first, {problem} "
        "`gate` and `check` fail on that. If such inputs need no handling, say so with `domain=`."
    )


class DependentInputs(Known):
    inputs: list[str]
    arrays: list[str]
    text = (
        "The sides differ on {inputs}. That proves nothing if {arrays}, which only the candidate reads, is "
        "computed from it. To check the candidate there, compute that array in the call or in a `Deferred`."
    )


class UnopenedObjects(Known):
    code: str = "unopened"
    places: list[str]
    text = (
        "{places} cannot be looked into, so any arrays there are neither evaluated, varied nor compared. "
        "Pass them in a container or a plain object."
    )


class StateUnchecked(Known):
    text = (
        "The states differ in structure, so they were not compared. The outputs of one more step were. Make "
        "sure that the outputs depend on all that the state should hold."
    )


class HiddenState(Known):
    text = (
        "The control stores arrays in every call that are not among its outputs, so they are not compared. "
        "If they matter, as a cache does, pass them through `state=`."
    )


class CacheUnchecked(Known):
    text = (
        "The candidate was not seen to follow its inputs, so a cached answer cannot be ruled out. Pass the "
        "arrays that it reads in `inputs`."
    )


class Implementation(Known):
    remark: str
    text = "{remark}"


# Lossy changes.


class SeedsAlike(Known):
    text = (
        "Every seed gave the control the same result, so they count as one. Draw the inputs or the sampler's "
        "noise from the global generators, without a key or a seed of your own."
    )


class Unrepeatable(Known):
    change: float
    text = (
        "The control's result differs by {change:.1e} of its size between two runs on one seed. That is part "
        "of every error here, and of the floor. If the sampler draws noise, use the global generators."
    )


class NotRanked(Known):
    why: str
    text = "The patch's modules could not be ranked. {why}"


# The machine.


class Battery(Known):
    text = "The machine is on battery, where clocks are lower and vary more. Plug it in."


class LowPower(Known):
    text = "Low-power mode is on, which holds the clocks down. Turn it off."


class Throttling(Known):
    text = "The chip is slowing itself down because of heat. Let it cool, and run again."


class PowerCap(Known):
    text = (
        "The GPU is at its power cap, so alternating calls share one clock speed, and a gain or loss from "
        "power draw is hidden. --sustain 1 shows it."
    )


class OtherProcesses(Known):
    text = (
        "Another process is using this GPU, which disturbs the times. Stop it, or choose another card with "
        "CUDA_VISIBLE_DEVICES."
    )


class PeaksNotSaved(Known):
    text = (
        "The peaks could not be saved in the cache folder, so runs will not show shares of them. Set "
        "XDG_CACHE_HOME to a folder that you can write to."
    )


# A capture.


class PartialCapture(Known):
    gaps: str
    text = "The capture is not the whole block. {gaps}"


class SlowBackend(Known):
    tokens: int
    fewer: int
    text = (
        "MLX's CPU back end may take minutes a call on {tokens:,} tokens. --set tokens={fewer} runs on the "
        "first few."
    )


class Layout(Known):
    tensor: str
    shape: list[int]
    advice: str
    text = "{tensor} reads as [tokens, heads, head width] = [{shape}]: more heads than tokens. {advice}"


class NonFiniteInput(Known):
    tensor: str
    text = (
        "{tensor} holds NaN or infinity, and outputs that are NaN on both sides count as equal. Capture it "
        "again, or use a dtype with a wider range."
    )


# A whole run.


class CodeChanged(Known):
    modules: list[str]
    text = (
        "The code changed during the run ({modules}), and a new worker loaded it, so earlier trials measured "
        "other code. Run again."
    )


class OtherControl(Known):
    case: str
    first: str
    second: str
    text = (
        "The shards of {case} chose different controls, {first} and {second}, so its speedups are not "
        "comparable with each other. Measure that case in one run, with --filter."
    )


# A base against a head.


class Incomplete(Known):
    base: str
    text = "{base} is incomplete, so trials that it lacks count as new."


class OtherDevice(Known):
    text = "The runs come from different devices, so absolute times are never gated."


class OtherMode(Known):
    text = "The runs differ in --cache or --sustain, so their times are not comparable."


class OtherClock(Known):
    text = "The runs used different clocks, so their absolute times are not comparable."


class AbsoluteChange(Known):
    trials: int
    worst: str
    change: float
    text = (
        "The control's absolute time moved in {trials} of the trials, most in {worst} ({change:+.0%}). That "
        "is the machine, or a change to both arms, which speedups hide. `qsabench gate` tells which."
    )


class OutputsChanged(Known):
    ids: list[str]
    text = (
        "From the same inputs, {ids} gave other bits at the head. `compare` fails only a difference well "
        "past the tolerance: `qsabench gate` checks every element."
    )


class InputsChanged(Known):
    ids: list[str]
    text = "The inputs of {ids} changed, so speed and outputs were not compared there."


class BaseSkipped(Known):
    ids: list[str]
    text = (
        "The base skipped {ids}, so speed and outputs were not compared there. --share gives a gate's base "
        "data that git lacks."
    )


class NothingTimed(Known):
    text = (
        "Every shared trial has other inputs or did not run at the base, so this says nothing about speed or "
        "outputs."
    )
