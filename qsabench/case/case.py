"""One set of inputs, a control, and the candidates to try against it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

from qsabench.case.space import Config, Space
from qsabench.case.tolerance import Tolerance

Function = Callable[..., Any]
MOST_STEPS = 100_000


class Skip(Exception):
    """Raise this, with the reason, where a case or a candidate cannot run on this machine."""


@dataclass(frozen=True)
class Candidate:
    """A callable with more to say about itself.

    `params` are its own parameters, such as a tile; they join the trial's id. `implementation` says what
    really runs. `skip` is a reason not to run it, and `warning` is shown beside its result. `state` takes
    the place of the case's. `same_as_control` marks one that runs the control's own code, such as a
    fallback, and the table then says so.

    `tolerance` applies where the case has none, and a control's where the candidate has none either. After
    a mismatch, `explain()` may return a sentence to add to the message. `weight_bytes` is memory that the
    side holds between calls. It counts towards its peak, which the table then shows. `timed_state` makes
    the states of the timed calls, where those should not all start as the checked ones do.
    """

    fn: Function
    _: KW_ONLY
    params: Mapping[str, Any] = field(default_factory=dict)
    implementation: str | None = None
    skip: str | None = None
    warning: str | None = None
    state: Callable[[], Any] | None = None
    same_as_control: bool = False
    tolerance: Tolerance | None = None
    explain: Callable[[], str | None] | None = None
    weight_bytes: int | None = None
    timed_state: Callable[[], Any] | None = None
    # What it was built from, if that took work.
    entry: "Deferred | None" = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check_state(self.state)

    def is_same_as(self, other: "Candidate") -> bool:
        return self.fn is other.fn and self.state is other.state


@dataclass(frozen=True)
class Deferred:
    """A control or candidate that takes work to set up, such as compiling or repacking weights.

    `build(*inputs)` returns the callable or `Candidate`. It runs outside the clock, only when the trial
    does, and may raise `Skip`.
    """

    build: Callable[..., Function | Candidate]
    _: KW_ONLY
    params: Mapping[str, Any] = field(default_factory=dict)


Entry = Function | Candidate | Deferred


class Fastest:
    """A control that is whichever of `options` is quickest on this machine, for the case at hand.

    The options must compute the same, and one that raises `Skip` is left out. They are raced once for a
    run, and the result records the order. A candidate that builds on the control reads it from `ranking`
    when it is built. Where nothing is timed, as for golden records, the order stays as given.
    """

    def __init__(self, options: Mapping[str, Entry], /) -> None:
        if not isinstance(options, Mapping) or not options:
            raise TypeError("Fastest takes a dict of names and callables, with at least one.")
        for name, entry in options.items():
            _check_entry(name, entry)
        self.options = dict(options)
        self.ranking = list(options)


@dataclass(frozen=True, kw_only=True)
class Case:
    """Each candidate is one trial, in which both sides are called as `fn(*inputs)`.

    `inputs` may be a function that returns them, so that listing computes nothing. A name in
    `candidates` may have a list of them that differ in `params`; with no candidates the control runs
    against itself. `view` maps outputs to what is compared, outside the clock. `flops` and `bytes`, for
    one call, give rates; either may be a function of the variant's name.

    `reference` gives the truth, such as the same maths in float32, and is never timed. A candidate that is
    about as near to it as the control, or nearer, passes.

    The sides are also compared on other values of the inputs. `domain(*inputs)` says whether a candidate has
    to handle those.

    `tune` chooses among the configs of `space`, or else among the candidates, and files the choice under
    `shape`, which by default is the case's parameters. With a space and no candidates, each config is one.

    `state()` makes what a side may change, such as a cache or an optimiser. It is each side's last argument,
    and is made afresh, outside the clock, for every `steps` calls. `items` is the work of one call with its
    unit, such as (1, "tok"), and is shown as a rate. Without `compare_state`, only the outputs are compared.

    With `fresh_process`, `run` starts a new worker after each trial, for candidates that leave traces.

    The parameters named in `flat_params` also stand beside `group` in a trial's JSON.
    """

    control: Entry | Fastest
    inputs: Sequence[Any] | Callable[[], Sequence[Any]] = ()
    candidates: Mapping[str, Entry | Sequence[Entry]] = field(default_factory=dict)
    tolerance: Tolerance | None = None
    reference: Function | None = None
    domain: Callable[..., object] | None = None
    view: Callable[[Any], Any] | None = None
    flops: float | Callable[[str], float] | None = None
    bytes: float | Callable[[str], float] | None = None
    space: Space | None = None
    shape: Mapping[str, Any] | None = None
    flat_params: Sequence[str] = ()
    state: Callable[[], Any] | None = None
    steps: int = 1
    items: tuple[float, str] | None = None
    compare_state: bool = True
    fresh_process: bool = False

    def __post_init__(self) -> None:
        if not (callable(self.inputs) or isinstance(self.inputs, tuple | list)):
            raise TypeError("Case.inputs should be a tuple or a function. For one input, write (x,).")
        if not isinstance(self.candidates, Mapping):
            raise TypeError("Case.candidates should be a dict of names and callables.")
        if self.tolerance is not None and not isinstance(self.tolerance, Tolerance):
            raise TypeError("Case.tolerance should be a qsabench.Tolerance.")
        if self.reference is not None and not callable(self.reference):
            raise TypeError("Case.reference should be a function of the inputs, not what it returns.")
        if self.domain is not None and not callable(self.domain):
            raise TypeError("Case.domain should be a function of the inputs that returns a bool.")
        if self.space is not None and not isinstance(self.space, Space):
            raise TypeError("Case.space should be a qsabench.Space.")
        if self.shape is not None and not isinstance(self.shape, Mapping):
            raise TypeError("Case.shape should be a dict of names and values.")
        _check_state(self.state)
        if (
            isinstance(self.steps, bool)
            or not isinstance(self.steps, int)
            or not 1 <= self.steps <= MOST_STEPS
        ):
            raise TypeError(f"steps should be a whole number from 1 to {MOST_STEPS:,}, not {self.steps!r}.")
        match self.items:
            case None | (Real(), str()):
                pass
            case _:
                raise TypeError(
                    f'items should be a number and its unit, such as (1, "tok"), not {self.items!r}.'
                )
        for name, entry in [("control", self.control), *self.entries()]:
            if entry is not self.control or not isinstance(entry, Fastest):
                _check_entry(name, entry)

    def amounts(self, variant: str) -> dict[str, float]:
        """The `flops`, `bytes` and `items` of one call, as far as they are given."""
        given = {"flops": self.flops, "bytes": self.bytes, "items": self.items[0] if self.items else None}
        found = {name: float(x(variant) if callable(x) else x) for name, x in given.items() if x is not None}
        for name, amount in found.items():
            if not 0 <= amount < math.inf:
                raise ValueError(f"{name} should be a finite number of at least 0, not {amount:g}.")
        return found

    def entries(self) -> Iterator[tuple[str, Entry | Fastest]]:
        """Each trial's variant name and candidate."""
        if self.space and not self.candidates:
            yield from (("config", configured(self.space, config)) for config in self.space.configs)
        elif not self.candidates:
            yield "self", self.control
        for name, value in self.candidates.items():
            for entry in value if isinstance(value, Sequence) and not isinstance(value, str) else [value]:
                yield name, entry

    def make_inputs(self) -> tuple[Any, ...]:
        inputs = self.inputs() if callable(self.inputs) else self.inputs
        return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)


def configured(space: Space, config: Config) -> Deferred:
    """The candidate that `space` builds for `config`."""
    return Deferred(partial(_resolve_config, space, config), params=config)


def _resolve_config(space: Space, config: Config, *inputs: Any) -> Candidate:
    return resolve(space.built(config), inputs)


def resolve(entry: Entry | Fastest, inputs: Sequence[Any]) -> Candidate:
    """An entry that is ready to call. Raises `Skip` if it asks for that."""
    if isinstance(entry, Fastest):
        return _first_ranked(entry, inputs)
    built = entry.build(*inputs) if isinstance(entry, Deferred) else entry
    candidate = built if isinstance(built, Candidate) else Candidate(built)
    if candidate.skip:
        raise Skip(candidate.skip)
    return replace(candidate, entry=entry) if isinstance(entry, Deferred) else candidate


def _first_ranked(control: Fastest, inputs: Sequence[Any]) -> Candidate:
    reasons = []
    for name in control.ranking:
        try:
            chosen = resolve(control.options[name], inputs)
            return replace(chosen, implementation=chosen.implementation or name)
        except Skip as reason:
            reasons.append(reason)
    raise reasons[0]


def _check_entry(name: object, entry: object) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"A candidate's name should be a string, not {name!r}.")
    if not (callable(entry) or isinstance(entry, Candidate | Deferred)):
        raise TypeError(
            f"{name!r} is of type {type(entry).__name__}. Pass the function, not what it returns."
        )


def _check_state(state: object) -> None:
    # An `mlx.nn` module is callable too, and is a mapping.
    if state is not None and (not callable(state) or isinstance(state, Mapping)):
        raise TypeError("state should be a function that makes a new state. Pass it, not what it returns.")
