import pytest
from typer.testing import CliRunner

from qsabench.cli import app


@pytest.fixture
def output():
    """A command's standard output. It runs in this process, which saves a start of Python for each."""

    def run(*arguments, code=0):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.stdout

    return run
