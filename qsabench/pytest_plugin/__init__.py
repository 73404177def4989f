"""The `bench` fixture. pytest loads this file in every run, so the work is imported only when it is used."""

from __future__ import annotations

from collections.abc import Callable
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
    if config.getoption("qsabench_out"):
        _measured(config)


@pytest.fixture
def bench(request: pytest.FixtureRequest) -> Callable[..., Trial]:
    """`qsabench.measure` under the test's name. A candidate that is wrong or raises fails the test."""
    import qsabench

    def measure(*arguments: Any, **options: Any) -> Trial:
        __tracebackhide__ = True
        trial = _measured(request.config).add(qsabench.measure(*arguments, **options), request.node, options)
        if trial.status == "skipped":
            pytest.skip(trial.error or "")
        if trial.failed:
            raise AssertionError("\n".join(filter(None, (str(trial), trial.error_detail))))
        return trial

    return measure


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """One of pytest-xdist's workers has finished."""
    if sent := getattr(node, "workeroutput", {}).get("qsabench"):
        _measured(node.config).receive(sent)


def pytest_sessionfinish(session: pytest.Session) -> None:
    if measured := session.config.stash.get(_MEASURED, None):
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
