"""Time by module.

MLX is lazy, so each module's work is evaluated as the module returns, and the cost of that wait is taken off.
Waiting also ends the overlap of host and device, so the two are timed apart, and only the one that bounds the
whole is counted.
"""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import finish, library_of
from qsabench.base.collector import collector_paused
from qsabench.clocks.wall import Clock
from qsabench.models.calls import ROOT, Around, ModuleCall, arrays_in, folded_paths
from qsabench.models.functions import WithFunctions, is_function
from qsabench.models.graph import never_computed
from qsabench.models.phases import Decode, FillCache, Phase
from qsabench.models.variant import Variant
from qsabench.models.waits import Waits
from qsabench.models.work import CallWork, work_of
from qsabench.result.profile import ModuleTime, PhaseProfile

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 25
# The host bounds a run of which the device's work explains less than this share.
_EXPLAINED = 0.75


@dataclass
class _Row:
    """The calls of the modules that are folded together."""

    calls: int = 0
    flops: float = 0
    bytes: float = 0
    shapes: dict[str, None] = field(default_factory=dict)


# A module's folded path and its class, and those of each call that is under way, the outermost first.
_Name = tuple[str, str]
_Stack = tuple[_Name, ...]


def profile_phase(phase: Phase, variant: Variant, budget: float, wall: Clock) -> PhaseProfile:
    """Plain and instrumented runs take turns for about `budget` seconds. All times are medians."""
    _run_ms(phase, variant, wall)
    probe = _Probe(phase, variant, wall)
    plain, rounds, end = list[float](), list[dict[_Stack, float]](), wall.seconds() + budget
    with collector_paused():
        while len(rounds) < _FEWEST_ROUNDS or (wall.seconds() < end and len(rounds) < _MOST_ROUNDS):
            plain.append(_run_ms(phase, variant, wall))
            rounds.append(probe.own_ms(plain[-1]))
    own, inclusive = defaultdict[_Name, float](float), defaultdict[_Name, float](float)
    for stack in dict.fromkeys(stack for each in rounds for stack in each):
        own[stack[-1]] += (ms := statistics.median(each.get(stack, 0.0) for each in rounds) / phase.steps)
        for name in set(stack):
            inclusive[name] += ms
    total = sum(own.values()) or 1.0
    modules = [
        ModuleTime(
            path=name[0],
            kind=name[1],
            calls=round(row.calls / phase.steps, 3),
            shapes=list(row.shapes),
            ms=own[name],
            flops=row.flops / phase.steps or None,
            bytes=row.bytes / phase.steps or None,
            share=own[name] / total,
            ms_with_children=inclusive[name],
            gain=total / rest if (rest := total - inclusive[name]) > 1e-9 * total else None,
        )
        for name, row in probe.rows.items()
    ]
    return PhaseProfile(
        name=phase.name,
        tokens=phase.tokens,
        context=phase.prompt.shape[1] if isinstance(phase, Decode) else None,
        batch=phase.batch,
        ms=statistics.median(plain) / phase.steps,
        modules_ms=sum(own.values()),
        bound_by=probe.bound_by,
        modules=sorted(modules, key=lambda module: -module.ms),
    )


def _run_ms(phase: Phase, variant: Variant, wall: Clock) -> float:
    arguments, start = phase.arguments(variant), wall.seconds()
    for _ in range(phase.steps):
        returned = phase.step(variant, *arguments)
    finish(arrays_in([returned, arguments]))
    return (wall.seconds() - start) * 1e3


class _Probe:
    """Making one runs the phase once, to list its calls and find those whose results nothing needs."""

    def __init__(self, phase: Phase, variant: Variant, wall: Clock) -> None:
        self._phase, self._variant, self._wall = phase, variant, wall
        self._waits = Waits(wall)
        self._folded, self._idle = folded_paths(variant.model, by_size=True), list[bool]()
        self.rows, self.bound_by = defaultdict[_Name, _Row](_Row), "device"
        outputs: list[list[mx.array]] = []
        work: dict[int, tuple[_Row, CallWork]] = {}

        def around(call: ModuleCall) -> Any:
            row = self.rows[self._name(call)]
            row.calls += 1
            inputs = arrays_in((call.args, call.kwargs), sealed=True)
            row.shapes[" ".join("x".join(map(str, each.shape)) or "scalar" for each in inputs)] = None
            number = len(self._idle) + len(outputs)
            outputs.append(own := [])
            own += arrays_in(returned := call.proceed(), sealed=True)
            work[number] = row, work_of(call, returned)
            if call.path == ROOT:
                needed = _state_of(call) + ([] if isinstance(phase, FillCache) else own)
                idle = iter(never_computed([array for each in outputs for array in each], needed))
                self._idle += [sum(islice(idle, len(each))) == len(each) for each in outputs]
                outputs.clear()
            return returned

        self._run(around)
        for number, (row, done) in work.items():
            if not self._idle[number]:
                row.flops, row.bytes = row.flops + done.flops, row.bytes + done.bytes

    def own_ms(self, plain_ms: float) -> dict[_Stack, float]:
        """From two instrumented runs. Python is several times slower just after a wait, so one has none."""
        owners, times = self._stretches(evaluates=True)
        python, lazy = times[:, 0], self._stretches(evaluates=False)[1][:, 0]
        # A module that evaluates something itself gets all of the pending work in the lazy run.
        python = np.minimum(python, lazy) if len(lazy) == len(python) else python
        launch, device = self._waits.corrected(times[:, 1], times[:, 2])
        # While a GPU works on one token, the host builds the next one's graph.
        by_device = device + python * (not (isinstance(self._phase, Decode) and self._waits.on_gpu))
        is_host = self._waits.on_gpu and 1e3 * by_device.sum() < _EXPLAINED * plain_ms
        self.bound_by, found = "host" if is_host else "device", defaultdict[_Stack, float](float)
        for owner, seconds in zip(owners, python + launch if is_host else by_device, strict=True):
            found[owner] += 1e3 * float(seconds)
        return found

    def _stretches(self, evaluates: bool) -> tuple[list[_Stack], Any]:
        """Each stretch between module boundaries: its owner, and its seconds of Python, launch and wait."""
        wall, idle, stack = self._wall, iter(self._idle), list[_Name]()
        owners, times, last = list[_Stack](), list[tuple[float, float, float]](), 0.0

        def charge(until: float, values: Any, call: ModuleCall | None = None) -> None:
            arrays = arrays_in([_state_of(call) if call else [], values], sealed=True) if evaluates else []
            is_pending = any(library_of(array).unstarted_work(array) for array in arrays)
            owners.append(tuple(stack))
            times.append((until - last, *(self._waits.evaluate(arrays) if is_pending else (0.0, 0.0))))

        def around(call: ModuleCall) -> Any:
            nonlocal last
            now, is_idle = wall.seconds(), next(idle, False)
            if stack:
                charge(now, () if is_idle else (call.args, call.kwargs))
            stack.append(self._name(call))
            last = wall.seconds()
            returned = call.proceed()
            charge(wall.seconds(), () if is_idle else returned, call)
            stack.pop()
            last = wall.seconds()
            return returned

        self._run(around)
        return owners, np.array(times)

    def _run(self, around: Around) -> None:
        arguments = self._phase.arguments(self._variant)
        watched = self._variant.watched(WithFunctions(self._variant.model, around))
        for _ in range(self._phase.steps):
            returned = self._phase.step(watched, *arguments)
        finish(arrays_in([returned, arguments]))

    def _name(self, call: ModuleCall) -> _Name:
        path, _, method = call.path.rpartition(".")
        folded = self._folded.get(call.path) or f"{self._folded.get(path, path)}.{method}"
        return folded, "function" if is_function(call) else type(call.module).__name__


def _state_of(call: ModuleCall) -> list[mx.array]:
    """The arrays in the objects that a call is given, such as a cache."""
    plain = set(map(id, arrays_in((call.args, call.kwargs), sealed=True)))
    return [array for array in arrays_in((call.args, call.kwargs)) if id(array) not in plain]
