"""The `bench` fixture. pytest loads this file in every run, so the work is imported only when it is used."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from qsabench.pytest_plugin.measured import Measured
    from qsabench.result.trial import Trial

_MEASURED = pytest.StashKey["Measured"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("qsabench")
    group.addoption(
        "--qsabench-out", metavar="FILE", help="Save the trials of the `bench` fixture as a result."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Relay(config))
    if config.getoption("qsabench_out"):
        _measured(config)


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Callable[..., Trial]:
    """`qsabench.measure` under the test's name. A candidate that is wrong or raises fails the test."""
    import qsabench

    def measure(*arguments: Any, **options: Any) -> Trial:
        __tracebackhide__ = True
        measured = _measured(request.config)
        trial = measured.named(qsabench.measure(*arguments, **options), request.node, options)
        if trial.status == "skipped":
            pytest.skip(trial.error or "")
        if trial.failed:
            raise AssertionError("\n".join(filter(None, (str(trial), trial.error_detail))))
        return trial

    return measure


class _Relay:
    """Trials travel in their test's report, so that a crash of a pytest-xdist worker loses no earlier one."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        outcome = yield
        if measured := self._config.stash.get(_MEASURED, None):
            outcome.get_result().qsabench = measured.take_unsent()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for sent in getattr(report, "qsabench", ()):
            _measured(self._config).receive(sent)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if (measured := session.config.stash.get(_MEASURED, None)) and not hasattr(session.config, "workerinput"):
        measured.finish(session)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if measured := config.stash.get(_MEASURED, None):
        terminalreporter.section("qsabench")
        terminalreporter.write_line(measured.summary())


def _measured(config: pytest.Config) -> Measured:
    from qsabench.pytest_plugin.measured import Measured

    if _MEASURED not in config.stash:
        config.stash[_MEASURED] = Measured(config)
    return config.stash[_MEASURED]
