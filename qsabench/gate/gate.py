"""Running a gate: match the trials, then time them in fresh pairs of processes until each is decided."""

import os
import random
import shutil
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.gate.contest import Contest, Series, ready
from qsabench.gate.sides import Pair
from qsabench.result.comparison import Comparison, Row, nothing_matched, nothing_timed, unmatched_row
from qsabench.result.sameness import environment_changes
from qsabench.result.trial import SELF, WHOLE_CASE, Side
from qsabench.runner.bench import Planned, TracerCrashed
from qsabench.runner.gpu_turn import gpu_turn
from qsabench.runner.progress import Progress
from qsabench.runner.select import all_trials, check_names, is_selected
from qsabench.stats.pairs import MOST_PAIRS, Evidence

DEFAULT_THRESHOLD = 3.0


@dataclass(frozen=True)
class Rules:
    strict: bool = False
    allow_missing: bool = False
    pairs: int = MOST_PAIRS


def run_gate(pair: Pair, rules: Rules, scratch: Path, progress: Progress) -> Comparison:
    try:
        return _run(pair, rules, scratch, progress)
    except TracerCrashed:
        # Both sides must launch their work alike, so what was measured so far cannot be kept.
        pair.base.turn_graphs_off()
        pair.head.turn_graphs_off()
        return _run(pair, rules, scratch, progress)


def _run(pair: Pair, rules: Rules, scratch: Path, progress: Progress) -> Comparison:
    settings = pair.head.job.settings
    coin = random.Random(settings.seed)
    with pair.base, pair.head:
        _spawn(pair, coin)
        with gpu_turn([pair.base, pair.head], progress):
            rows, contests = _match(pair, rules)
            progress.begin(rules.pairs)
            for number in range(rules.pairs):
                unsettled = [contest for contest in contests if not contest.is_settled]
                if unsettled and number:
                    _spawn(pair, coin)
                for contest in unsettled:
                    progress.working_on(f"pair {number + 1}: {contest.id}")
                    contest.play(pair, number, scratch / "outputs", coin)
                    shutil.rmtree(scratch / "outputs", ignore_errors=True)
                progress.advance()
    rows |= {contest.id: contest.row(rules.strict) for contest in contests}

    found = [row for row in rows.values() if row]
    problem, opened = nothing_matched(found), pair.head.opened
    failure = (
        "No trial was timed, which --strict does not pass." if rules.strict and nothing_timed(found) else None
    )
    return Comparison(
        passed=not problem and not failure and not any(row.fails for row in found),
        failure=failure,
        paired=True,
        problem=problem,
        threshold=settings.threshold,
        base=pair.base_name,
        head=pair.head_name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=opened.environment,
        environment_changes=environment_changes(pair.base.opened.environment, opened.environment),
        warnings=opened.warnings + pair.head.warnings + nothing_timed(found),
        skipped=[identifier for identifier, row in rows.items() if row is None],
        rows=found,
    )


def _spawn(pair: Pair, coin: random.Random) -> None:
    """Start both workers, in random order. They import side by side, and then share one core."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    benches = coin.sample([pair.base, pair.head], 2)
    for bench in benches:
        bench.stop()
    for index, bench in enumerate(benches):
        if cores:
            bench.launch = replace(bench.launch, cores=(cores[-1 - index % len(cores)], cores[-1]))
        bench.spawn()
    for bench in benches:
        try:
            bench.start()
        except InputError as error:
            raise (pair.base_error(error) if bench is pair.base else error) from None


def _match(pair: Pair, rules: Rules) -> tuple[dict[str, Row | None], list[Contest]]:
    """Rows for the trials of one side alone, with a place kept for each contest, and the contests."""
    listed = [all_trials(bench) for bench in (pair.base, pair.head)]
    check_names(pair.head, [each.trial for side in listed for each in side])
    base, head = (
        {each.trial.id: each for each in side if is_selected(bench.job, each.trial, bench.opened.unused_keys)}
        for bench, side in zip((pair.base, pair.head), listed, strict=True)
    )
    unbuilt = {each.trial.case: each for each in head.values() if each.trial.variant == WHOLE_CASE}

    base_cases = {each.trial.case for each in base.values()}

    def series() -> Series:
        return Series(Evidence(pair.head.job.settings.threshold, rules.strict, rules.pairs))

    rows: dict[str, Row | None] = {}
    contests = []
    controls: dict[tuple[int, int], Series] = {}
    for identifier in base | head:
        before, after = base.get(identifier), head.get(identifier)
        if before and after:
            arms: dict[Side, Series] = {"control": controls.setdefault((before.case, after.case), series())}
            if after.trial.variant != SELF:
                arms["candidate"] = series()
            contests.append(Contest(before, after, arms, rules.allow_missing))
            rows[identifier] = None
        elif before and before.trial.variant != WHOLE_CASE:
            rows[identifier] = _lost_row(before, unbuilt.get(before.trial.case), pair, rules)
        elif after and not (after.trial.variant == WHOLE_CASE and after.trial.case in base_cases):
            rows[identifier] = unmatched_row(
                None, ready(pair.head, after, guard=True).trial, rules.allow_missing
            )
    return rows, contests


def _lost_row(before: Planned, unbuilt: Planned | None, pair: Pair, rules: Rules) -> Row | None:
    """A trial that the head lacks, maybe because its whole case failed or was skipped there."""
    after = unbuilt.trial.model_copy(update={"id": before.trial.id}) if unbuilt else None
    return unmatched_row(ready(pair.base, before, guard=False).trial, after, rules.allow_missing)
