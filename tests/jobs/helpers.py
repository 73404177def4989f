import fcntl
import time
from pathlib import Path

import pytest

from qsabench import read_result
from qsabench.jobs import run as runs
from qsabench.jobs.flags import Flags, make_job
from qsabench.jobs.journal import Journal
from qsabench.jobs.progress import Progress

QUICK = ("--blocks", 2, "--warmup", 0, "--repeats", 1)
QUICK_SETTINGS = {"blocks": 2, "warmup": 0, "repeats": 1}

# TRIALS tiny trials. Each notes that it has started, and those from STOP_AT onwards hang in a process
# that has a child. Both hold a lock on `alive` for as long as they live.
STEPS = """
    import fcntl, os, subprocess, time
    import numpy as np, qsabench

    def build(number):
        with open(os.environ.get("LOG", "started.log"), "a") as log:
            print(number, file=log)
        if number >= int(os.environ.get("STOP_AT", 1000)):
            alive = open("alive", "w")
            fcntl.flock(alive, fcntl.LOCK_SH)
            subprocess.Popen(["sleep", "600"], pass_fds=[alive.fileno()])
            open("hanging", "w").close()
            time.sleep(600)
        return np.abs

    @qsabench.benchmark()
    def steps():
        entries = [
            qsabench.Deferred(lambda x, n=n: build(n), params={"n": n})
            for n in range(int(os.environ.get("TRIALS", 4)))
        ]
        return qsabench.Case(inputs=(np.random.randn(64),), control=np.abs, candidates={"abs": entries})
"""


class Heard(Progress):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)


def journal_of(target="bench.py", out="out.json", params=None, measure=None, **options):
    job = make_job(str(target), Flags(params=params or {}, measure=QUICK_SETTINGS | (measure or {})))
    return Journal(job, out and Path(out), **options)


def run(*arguments, **options):
    """`qsabench run` without the command line, in the working folder."""
    return runs.run(journal_of(*arguments, **options))


def cut_short(progress=None, **options):
    """The saved result of a run that is interrupted after its first trial."""

    def interrupt():
        raise KeyboardInterrupt

    journal = journal_of(progress=progress or Progress(), **options)
    journal.progress.advance = interrupt
    with pytest.raises(KeyboardInterrupt):
        runs.run(journal)
    del journal.progress.advance
    return read_result(journal.path)


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.005)


def is_unlocked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def started(folder, name="started.log"):
    log = folder / name
    return [int(line) for line in log.read_text().split()] if log.exists() else []
