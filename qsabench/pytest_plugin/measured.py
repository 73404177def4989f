"""The trials of one pytest run: naming them, saving them, and their closing table."""

import re
import sys
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import pytest
from pydantic import BaseModel

from qsabench.base.destination import Destination
from qsabench.base.errors import InputError
from qsabench.base.privacy import public_path, scrub
from qsabench.jobs.peaks import remembered_peaks
from qsabench.report import terminal
from qsabench.report.of_result import report_of_result
from qsabench.result.ids import label, trial_id
from qsabench.result.kinds import RESULT
from qsabench.result.schema import Environment, JobSelection, Result
from qsabench.result.settings import Settings
from qsabench.result.trial import Trial
from qsabench.result.write import to_bytes
from qsabench.stats.estimate import METHOD


class Benched(BaseModel):
    """One call of `bench`. `full_name` is the test's name with its file."""

    trial: Trial
    full_name: str
    settings: Settings
    environment: Environment


class Measured:
    """Making one refuses a `--qsabench-out` that could not be written, before any test runs."""

    def __init__(self, config: pytest.Config) -> None:
        self._unsent, self._received, self._calls = list[str](), list[Benched](), Counter[tuple[str, str]]()
        self._environment: Environment | None = None
        self._out, self._result, self._remark = None, Result(), ""
        if out := config.getoption("qsabench_out"):
            self._out = Destination(config.invocation_params.dir / out, RESULT, flag="--qsabench-out")
            try:
                self._out.check()
            except InputError as error:
                raise pytest.UsageError(str(error)) from None

    def named(self, trial: Trial, test: pytest.Function, options: Mapping[str, Any]) -> Trial:
        """`trial` under the name and the parameters of `test`. It is kept for the test's report."""
        from qsabench.machine.environment import describe_environment

        self._environment = self._environment or describe_environment(test.path.parent)
        variant = trial.variant.strip("<>")
        self._calls[test.nodeid, variant] += 1
        if (number := self._calls[test.nodeid, variant]) > 1:
            variant += f"#{number}"
        full_name = scrub(test.nodeid.partition("[")[0])
        trial = trial.model_copy(update={"variant": variant, "params": _params(test)})
        named = _named(trial, full_name.partition("::")[2] or test.originalname)
        settings = Settings(**{name: options[name] for name in options.keys() & Settings.model_fields})
        call = Benched(trial=named, full_name=full_name, settings=settings, environment=self._environment)
        self._unsent.append(call.model_dump_json())
        return named

    def take_unsent(self) -> list[str]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def receive(self, sent: str) -> None:
        self._received.append(Benched.model_validate_json(sent))

    def finish(self, session: pytest.Session) -> None:
        # A test that was interrupted has no report.
        for sent in self.take_unsent():
            self.receive(sent)
        if not self._received:
            self._remark = "No test called `bench`, so nothing was saved."
            return
        environment, settings = self._received[0].environment, {call.settings for call in self._received}
        self._result = Result(
            complete=not (session.shouldfail or session.exitstatus == pytest.ExitCode.INTERRUPTED),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            command=["pytest"],
            selection=JobSelection(target="pytest"),
            settings=settings.pop() if len(settings) == 1 else None,
            method=METHOD,
            environment=environment,
            peaks=remembered_peaks(environment),
            trials=_told_apart(self._received),
        )
        try:
            if self._out:
                self._out.write(to_bytes(self._result))
                self._remark = f"Saved {public_path(str(self._out.path))}"
        except InputError as error:
            self._remark, session.exitstatus = f"error: {error}", pytest.ExitCode.USAGE_ERROR

    def summary(self) -> str:
        if not self._result.trials:
            return self._remark
        # pytest has said whether it was stopped, and has no --resume.
        report = report_of_result(self._result.model_copy(update={"complete": True}), by_group=False)
        width = terminal.width_of(sys.stdout)
        lines = [terminal.render(report, width)]
        for each in report.warnings:
            lines += terminal.wrapped(f"warning: {each.message} ({each.who})", width)
        text = "\n".join(line.plain for line in lines)
        if flag := re.search(r"--(budget|blocks|threshold|clock|sustain)\b", text):
            text += f"\nGive {flag[0]} to `bench` as the keyword `{flag[1]}`."
        return f"{text}\n{self._remark}".rstrip()


def _params(test: pytest.Function) -> dict[str, Any]:
    """As `run` would name them. If one is no number, word or shape, then pytest's id stands for all."""
    from qsabench.worker.labels import plain

    if not (spec := getattr(test, "callspec", None)):
        return {}
    params = {name: plain(value) for name, value in spec.params.items()}
    if all(re.fullmatch(r"[\w.+-]{1,40}", label(each)) for each in params.values()):
        return params
    return {"id": scrub(spec.id)}


def _named(trial: Trial, group: str) -> Trial:
    return trial.model_copy(update={"id": trial_id(group, trial.variant, trial.params), "group": group})


def _told_apart(calls: list[Benched]) -> list[Trial]:
    """Tests of one name get their full names, and a test that ran again gets a number."""
    tests = Counter(group for group, _ in {(call.trial.group, call.full_name) for call in calls})
    trials, seen = [], Counter[str]()
    for call in calls:
        trial = _named(call.trial, call.full_name) if tests[call.trial.group] > 1 else call.trial
        seen[trial.id] += 1
        trials.append(
            trial.model_copy(update={"id": f"{trial.id}#{seen[trial.id]}"}) if seen[trial.id] > 1 else trial
        )
    return trials
