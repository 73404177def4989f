"""Two runs on one GPU take turns. A worker that claims a GPU stands in for the card."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from qsabench.jobs import gpu_lock as turns
from tests.jobs.helpers import STEPS, Heard, is_unlocked, run, started, wait_until

ON_A_CARD = """
    from qsabench.worker import requests
    requests._gpu_id = lambda: "one"
"""


def client_on(gpu):
    return SimpleNamespace(opened=SimpleNamespace(gpu=gpu), stop=lambda: None)


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "LOCK_FOLDER", tmp_path)


def test_a_run_measures_nothing_until_the_other_has_ended(here):
    here.write("bench.py", STEPS + ON_A_CARD)
    heard = Heard()
    with ThreadPoolExecutor(1) as pool:
        with turns.gpu_lock([client_on("one")], Heard()):
            second = pool.submit(run, progress=heard)
            wait_until(lambda: heard.lines or second.done())
            assert "Waiting" in heard.lines[0]
            assert not second.done() and not started(here.folder)
        assert [trial.status for trial in second.result(120).trials] == ["ok"] * 4
    assert is_unlocked(here.folder / "qsabench-gpu-one.lock")


@pytest.mark.parametrize("gpus", [("one", "two"), (None, None)])
def test_other_cards_and_the_cpu_do_not_wait(gpus):
    heard = SimpleNamespace(say=pytest.fail)
    with turns.gpu_lock([client_on(gpus[0])], heard), turns.gpu_lock([client_on(gpus[1])], heard):
        assert len(list(turns.LOCK_FOLDER.iterdir())) == (2 if gpus[0] else 0)


def test_the_lock_is_open_to_other_users_and_released_by_an_error(tmp_path):
    lock, before = tmp_path / "qsabench-gpu-one.lock", os.umask(0o077)
    try:
        with pytest.raises(RuntimeError), turns.gpu_lock([client_on("one")], Heard()):
            assert not is_unlocked(lock)
            raise RuntimeError
    finally:
        os.umask(before)
    assert is_unlocked(lock) and lock.stat().st_mode & stat.S_IROTH
