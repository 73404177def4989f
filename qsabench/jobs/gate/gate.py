"""Running a gate: match the trials, then time them in fresh pairs of processes until each is decided."""

import os
import random
import shutil
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.jobs.gate.sides import WorkerPair
from qsabench.jobs.gate.trial import GatedTrial, Series, warm_up
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.progress import Progress
from qsabench.jobs.select import all_trials, check_names, is_selected
from qsabench.result.comparison import Comparison, Row, nothing_matched, nothing_timed, unmatched_row
from qsabench.result.sameness import environment_changes
from qsabench.result.trial import SELF, WHOLE_CASE, Side
from qsabench.stats.pairs import MOST_PAIRS, Evidence
from qsabench.worker.client import Planned, TracerCrashed

DEFAULT_THRESHOLD = 3.0


@dataclass(frozen=True)
class GateRules:
    strict: bool = False
    allow_missing: bool = False
    pairs: int = MOST_PAIRS


def run_gate(pair: WorkerPair, rules: GateRules, scratch: Path, progress: Progress) -> Comparison:
    try:
        return _run(pair, rules, scratch, progress)
    except TracerCrashed:
        # Both sides must launch their work alike, so what was measured so far cannot be kept.
        pair.base.turn_graphs_off()
        pair.head.turn_graphs_off()
        return _run(pair, rules, scratch, progress)


def _run(pair: WorkerPair, rules: GateRules, scratch: Path, progress: Progress) -> Comparison:
    settings = pair.head.job.settings
    coin = random.Random(settings.seed)
    pair.head.rankings = pair.base.rankings
    with pair.base, pair.head:
        _spawn(pair, coin)
        with gpu_lock([pair.base, pair.head], progress):
            rows, gated = _match(pair, rules)
            progress.begin(rules.pairs)
            for number in range(rules.pairs):
                unsettled = [trial for trial in gated if not trial.is_settled]
                if unsettled and number:
                    _spawn(pair, coin)
                for trial in unsettled:
                    progress.working_on(f"pair {number + 1}: {trial.id}")
                    trial.sample_in(pair, number, scratch / "outputs", coin)
                    shutil.rmtree(scratch / "outputs", ignore_errors=True)
                progress.advance()
    rows |= {trial.id: trial.row(rules.strict) for trial in gated}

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
        control_rankings=pair.head.rankings,
        warnings=opened.warnings + pair.head.warnings + nothing_timed(found),
        skipped=[identifier for identifier, row in rows.items() if row is None],
        rows=found,
    )


def _spawn(pair: WorkerPair, coin: random.Random) -> None:
    """Start both workers, in random order. They import side by side, and then share one core."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    clients = coin.sample([pair.base, pair.head], 2)
    for client in clients:
        client.stop()
    for index, client in enumerate(clients):
        if cores:
            client.launch = replace(client.launch, cores=(cores[-1 - index % len(cores)], cores[-1]))
        client.spawn()
    for client in clients:
        try:
            client.start()
        except InputError as error:
            raise (pair.base_error(error) if client is pair.base else error) from None


def _match(pair: WorkerPair, rules: GateRules) -> tuple[dict[str, Row | None], list[GatedTrial]]:
    """Rows for the trials of one side alone, with a place kept for each trial, and those trials."""
    listed = [all_trials(client) for client in (pair.base, pair.head)]
    check_names(pair.head, [each.trial for side in listed for each in side])
    base, head = (
        {
            each.trial.id: each
            for each in side
            if is_selected(client.job, each.trial, client.opened.unused_keys)
        }
        for client, side in zip((pair.base, pair.head), listed, strict=True)
    )
    unbuilt = {each.trial.case: each for each in head.values() if each.trial.variant == WHOLE_CASE}

    base_cases = {each.trial.case for each in base.values()}

    def series() -> Series:
        return Series(Evidence(pair.head.job.settings.threshold, rules.strict, rules.pairs))

    rows: dict[str, Row | None] = {}
    gated = []
    controls: dict[tuple[int, int], Series] = {}
    for identifier in base | head:
        before, after = base.get(identifier), head.get(identifier)
        if before and after:
            arms: dict[Side, Series] = {"control": controls.setdefault((before.case, after.case), series())}
            if after.trial.variant != SELF:
                arms["candidate"] = series()
            gated.append(GatedTrial(before, after, arms, rules.allow_missing))
            rows[identifier] = None
        elif before and before.trial.variant != WHOLE_CASE:
            rows[identifier] = _lost_row(before, unbuilt.get(before.trial.case), pair, rules)
        elif after and not (after.trial.variant == WHOLE_CASE and after.trial.case in base_cases):
            rows[identifier] = unmatched_row(None, warm_up(pair.head, after, guard=True), rules.allow_missing)
    return rows, gated


def _lost_row(before: Planned, unbuilt: Planned | None, pair: WorkerPair, rules: GateRules) -> Row | None:
    """A trial that the head lacks, maybe because its whole case failed or was skipped there."""
    after = unbuilt.trial.model_copy(update={"id": before.trial.id}) if unbuilt else None
    return unmatched_row(warm_up(pair.base, before, guard=False), after, rules.allow_missing)
