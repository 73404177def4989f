"""Building a trial's stored record, once, from what its steps found."""

import statistics
from dataclasses import dataclass
from typing import Any

from qsabench.arrays.fingerprint import leaves_fingerprint
from qsabench.arrays.walk import Leaves
from qsabench.case.case import Candidate
from qsabench.checks.failure import Failure, users_code
from qsabench.checks.pair import Pair
from qsabench.checks.projection import projections
from qsabench.result.trial import SIDES, Arm, Caution, Projection, Side, Trial
from qsabench.result.warnings import Implementation
from qsabench.trial.checking import warnings_of
from qsabench.trial.setup import Setup
from qsabench.trial.timing import Timed

_MOST_STORED_PARTS = 256


@dataclass(frozen=True)
class Recorder:
    """`blank` holds the trial's names."""

    blank: Trial
    setup: Setup
    control: Candidate
    candidate: Candidate

    def failed(self, failure: Failure) -> Trial:
        return failure.ending(self._trial([]))

    def passed(self, pair: Pair, timed: Timed | None = None, **more: Any) -> Trial:
        survey = pair.survey
        return self._trial(
            [*warnings_of(pair), *(timed.warnings if timed else [])],
            inputs_checked=survey.checked,
            inputs_refused=survey.refused,
            inputs_prepared=[operand.name for operand in survey.prepared],
            **pair.numerics.stored(),
            **(self._rates() | _times(timed) | self._arms(pair, timed) if timed else more),
        )

    def _trial(self, warnings: list[Caution], **found: Any) -> Trial:
        control, candidate, inputs = self.control, self.candidate, self.setup.inputs
        remarks = filter(None, dict.fromkeys((control.warning, candidate.warning)))
        tolerance = self.setup.tolerance(control, candidate)
        return Trial(
            **self.blank.model_dump(include={"id", "group", "variant", "params", "candidate_params"}),
            **(self.blank.model_extra or {}),
            status="ok",
            limits=tolerance.limits() if tolerance else None,
            implementation=candidate.implementation,
            control_implementation=control.implementation,
            same_as_control=bool(candidate.same_as_control) or candidate.is_same_as(control),
            warnings=[*(Implementation(remark=text) for text in remarks), *warnings],
            steps=self.setup.case.steps,
            input_hash=inputs.hash,
            input_parts=inputs.parts if len(inputs.parts) <= _MOST_STORED_PARTS else {},
            **found,
        )

    def _rates(self) -> dict[str, Any]:
        case = self.setup.case
        with users_code("trial"):
            return {**case.amounts(self.blank.variant), "item_unit": case.items[1] if case.items else None}

    def _arms(self, pair: Pair, timed: Timed) -> dict[str, Arm]:
        # Sides with the same bits are read once.
        by_bits = {side.kept.bits: side for side in pair.sides.values()}
        summaries = {bits: self._summary(side.first, pair) for bits, side in by_bits.items()}
        return {name: self._arm(name, pair, timed, *summaries[pair.sides[name].kept.bits]) for name in SIDES}

    def _summary(self, outputs: Leaves, pair: Pair) -> tuple[str, list[Projection]]:
        return leaves_fingerprint(outputs), projections(
            outputs, pair.judge.tolerance, self.setup.inputs.arrays
        )

    def _arm(self, name: Side, pair: Pair, timed: Timed, digest: str, projected: list[Projection]) -> Arm:
        side, deciding, items = pair.sides[name], timed.deciding, self.setup.case.items
        samples, weight_bytes = deciding.ms(name), side.given.weight_bytes
        wall = timed.by_clock.get("wall") if deciding.timer.clock.name != "wall" else None
        peak = side.peak_bytes()
        # The rates then stand to each other about as the speedup says.
        usual = statistics.median if deciding.judged.estimate.estimator == "median" else statistics.fmean
        return Arm.of(
            samples,
            first_call_ms=float(f"{side.first_call_ms:.7g}"),
            peak_memory_bytes=None if peak is None else peak + (weight_bytes or 0),
            weight_bytes=weight_bytes,
            output_hash=digest,
            projections=projected,
            repeats=deciding.timer.calls(side.work),
            items_per_s=1e3 * items[0] / usual(samples) if items and items[0] else None,
            kernels=next((each.kernels[name] for each in timed.by_clock.values() if each.kernels), None),
            wall_median_ms=wall.median_ms(name) if wall else None,
            wall_samples_ms=wall.ms(name) if wall else None,
            reference_error=pair.numerics.reference_errors.get(name),
        )


def _times(timed: Timed) -> dict[str, Any]:
    deciding = timed.deciding
    speedups = {f"{name}_speedup": each.judged.estimate.speedup for name, each in timed.by_clock.items()}
    return {
        **deciding.judged.stored(),
        "reduction_pct": 100 * (1 - deciding.median_ms("candidate") / deciding.median_ms("control")),
        "seconds_to_decide": timed.seconds_to_decide,
        "by_clock": {name: each.result() for name, each in timed.by_clock.items()},
        "clock": deciding.timer.clock.name,
        "tick_ms": deciding.timer.tick_ms,
        "repeats": deciding.timer.repeats,
        "waits": deciding.timer.waits,
        "sampling_seconds": sum(each.samples.seconds for each in timed.by_clock.values()),
        "order": deciding.samples.order,
        **{name: speedup for name, speedup in speedups.items() if name in Trial.model_fields},
    }
