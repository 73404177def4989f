import pytest


@pytest.fixture
def here(cli, monkeypatch):
    """`cli`, with its folder as the working folder."""
    monkeypatch.chdir(cli.folder)
    # An edit in the same second would be hidden by stale bytecode.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return cli
