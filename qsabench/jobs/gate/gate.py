"""Running a gate: match the trials, then time them in fresh pairs of processes until each is decided."""

import random
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.jobs.gate.series import Series
from qsabench.jobs.gate.sides import WorkerPair, base_error
from qsabench.jobs.gate.trial import GatedTrial, warm_up
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.progress import Progress
from qsabench.jobs.select import all_trials, check_names, is_selected
from qsabench.result.comparison import Comparison, Row, Waivers, not_compared, nothing_matched, unmatched_row
from qsabench.result.sameness import environment_changes
from qsabench.result.trial import SELF, WHOLE_CASE, Side, Trial
from qsabench.stats.estimate import METHOD
from qsabench.stats.pairs import MOST_PAIRS
from qsabench.worker.client import Planned, TracerCrashed, WorkerClient, retried

DEFAULT_THRESHOLD = 3.0


@dataclass(frozen=True)
class GateRules(Waivers):
    pairs: int = MOST_PAIRS


def run_gate(pair: WorkerPair, rules: GateRules, scratch: Path, progress: Progress) -> Comparison:
    def attempt() -> Comparison:
        try:
            return _run(pair, rules, scratch, progress)
        except TracerCrashed:
            # Both sides must launch their work alike, so what was measured so far cannot be kept.
            pair.base.turn_graphs_off()
            pair.head.turn_graphs_off()
            raise

    return retried(attempt)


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
    rows |= {trial.id: trial.row() for trial in gated}

    found = [row for row in rows.values() if row]
    problem, opened = nothing_matched(found), pair.head.opened
    nothing_timed = rules.strict and not any(row.arms or row.fails for row in found) and not problem
    failure = "No trial was timed, which --strict does not pass." if nothing_timed else None
    return Comparison(
        passed=not problem and not failure and not any(row.fails for row in found),
        failure=failure,
        paired=True,
        problem=problem,
        threshold=settings.threshold,
        method=METHOD,
        base=pair.base_name,
        head=pair.head_name,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        environment=opened.environment,
        environment_changes=environment_changes(pair.base.opened.environment, opened.environment),
        control_rankings=pair.head.rankings,
        warnings=opened.warnings + pair.head.warnings + not_compared(found),
        skipped=[identifier for identifier, row in rows.items() if row is None],
        rows=found,
    )


def _spawn(pair: WorkerPair, coin: random.Random) -> None:
    """Start both workers, in random order. They import their libraries side by side."""
    clients = coin.sample([pair.base, pair.head], 2)
    for client in clients:
        client.stop()
        client.spawn()
    for client in clients:
        try:
            client.start()
        except InputError as error:
            if client is pair.base:
                raise base_error(error, pair.base_name, pair.exported) from None
            raise


def _match(pair: WorkerPair, rules: GateRules) -> tuple[dict[str, Row | None], list[GatedTrial]]:
    """Rows for the trials of one side alone, with a place kept for each trial, and those trials."""
    listed = [_listed(pair.base, retry=True), _listed(pair.head, retry=False)]
    check_names(pair.head, [each.trial for side in listed for each in side])
    base, head = (
        {
            each.trial.id: each
            for each in side
            if is_selected(client.job, each.trial, client.opened.unused_keys)
        }
        for client, side in zip((pair.base, pair.head), listed, strict=True)
    )
    rows: dict[str, Row | None] = {}
    gated = []
    controls: dict[tuple[int, int], Series] = {}
    every_series: list[Series] = []

    def series() -> Series:
        every_series.append(Series(pair.head.job.settings.threshold, rules.strict, rules.pairs))
        return every_series[-1]

    for identifier, before, after in _matched(base, head):
        if before and after and WHOLE_CASE not in (before.trial.variant, after.trial.variant):
            cases = before.case, after.case
            controls[cases] = controls.get(cases) or series()
            arms: dict[Side, Series] = {"control": controls[cases]}
            if after.trial.variant != SELF:
                arms["candidate"] = series()
            gated.append(GatedTrial(before, after, arms, rules))
            rows[identifier] = None
        else:
            alone = _alone(pair.base, before, identifier, False), _alone(pair.head, after, identifier, True)
            rows[identifier] = unmatched_row(*alone, rules)
    for each in every_series:
        each.rivals = len(every_series)
    return rows, gated


def _alone(client: WorkerClient, planned: Planned | None, identifier: str, guard: bool) -> Trial | None:
    """Check a trial that the other side lacks."""
    return warm_up(client, planned, guard)[0].model_copy(update={"id": identifier}) if planned else None


def _listed(client: WorkerClient, retry: bool) -> list[Planned]:
    """A side's trials. With `retry`, a case that cannot be built gets a second chance in a new worker."""
    planned = all_trials(client)
    if retry and any(each.trial.failed for each in planned):
        client.stop()
        return all_trials(client)
    return planned


def _matched(
    base: dict[str, Planned], head: dict[str, Planned]
) -> Iterator[tuple[str, Planned | None, Planned | None]]:
    """Each id with its trial on both sides. A case that a side could not build stands for its trials."""
    unbuilt = [
        {each.trial.case: each for each in side.values() if each.trial.variant == WHOLE_CASE}
        for side in (base, head)
    ]
    built = {each.trial.case for each in (*base.values(), *head.values()) if each.trial.variant != WHOLE_CASE}
    for identifier, each in (base | head).items():
        case = each.trial.case
        if each.trial.variant != WHOLE_CASE or case not in built:
            yield (
                identifier,
                base.get(identifier) or unbuilt[0].get(case),
                head.get(identifier) or unbuilt[1].get(case),
            )
