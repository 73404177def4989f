"""The result on the disk is whole at every moment."""

import errno
import itertools
import json
import os
import resource
import stat

import pytest

from qsabench import InputError, Result, Trial, read_result
from qsabench.base.destination import Destination
from qsabench.base.files import replacing
from qsabench.result import write
from qsabench.result.kinds import RESULT
from qsabench.result.write import GrowingFile, to_bytes
from tests.jobs.helpers import QUICK, STEPS, run, started


def unfinished(count, **fields):
    trials = [
        Trial(id=f"b/{n:04}", group="b", variant=f"{n:04}", status="error", error="é") for n in range(count)
    ]
    return Result(complete=False, sources={"bench": "abc"}, trials=trials).model_copy(update=fields)


def grow(file, result):
    file.add(result, result.trials[-1])


def test_a_small_file_is_whole_after_every_trial(tmp_path):
    file = GrowingFile(Destination(tmp_path / "out.json", RESULT), now=lambda: 0.0)
    for count in range(1, 40):
        grow(file, unfinished(count))
        assert (tmp_path / "out.json").read_bytes() == to_bytes(unfinished(count))


def test_saving_takes_the_same_share_of_time_however_many_trials_came_before(tmp_path, monkeypatch):
    """A trial takes 10 ms, and writing takes 10 ms a megabyte."""
    path, now, writing, document = tmp_path / "out.json", 0.0, [], write._document

    def slowly(*arguments):
        nonlocal now
        data = document(*arguments)
        writing.append(len(data) / 1e8)
        now += writing[-1]
        return data

    monkeypatch.setattr(write, "_document", slowly)
    file, result = GrowingFile(Destination(path, RESULT), now=lambda: now), unfinished(3000)
    for trial in result.trials:
        now += 0.01
        file.add(result, trial)
    assert sum(writing) < 0.07 * now and 2900 < file.saved < 3000
    now += 1
    file.save_if_due()
    assert path.read_bytes() == to_bytes(result)


def test_trials_that_wait_to_be_saved_outlive_a_kill(here):
    here.write("bench.py", STEPS)
    path, whole = here.folder / "out.json", run()
    # A large result, whose writing takes a second.
    head, ticks = whole.model_copy(update={"complete": False, "scope": "x" * 2**18}), itertools.count()
    file = GrowingFile(Destination(path, RESULT), now=lambda: next(ticks))
    for trial in whole.trials[:3]:
        file.add(head, trial)
    (waiting,) = here.folder.glob(".qsabench*")
    waiting.write_bytes(waiting.read_bytes() + b'{"id":"ste')
    assert len(read_result(path).trials) == 1
    assert run(resume=True).trials[:3] == whole.trials[:3] and started(here.folder) == [0, 1, 2, 3, 3]
    assert not waiting.exists()


def test_a_file_that_an_earlier_release_tore_at_any_byte_loses_no_earlier_trial(tmp_path):
    """That release appended each trial in place, as ASCII, over a space after the last one."""
    before, after = (
        to_bytes(unfinished(count)).replace("é".encode(), b"\\u00e9").removesuffix(b"\n]\n}\n") + b" \n]\n}\n"
        for count in (2, 3)
    )
    path = tmp_path / "out.json"
    for end in range(before.rindex(b" \n]"), len(after)):
        path.write_bytes(after[:end] + before[end:])
        result = read_result(path)
        assert result.trials in (unfinished(2).trials, unfinished(3).trials)
        assert (result.complete, result.sources) == (False, {"bench": "abc"})


def test_what_is_learned_later_is_saved(tmp_path):
    file = GrowingFile(Destination(tmp_path / "out.json", RESULT))
    grow(file, unfinished(1))
    grow(file, unfinished(2, sources={"late": "def"}))
    assert (tmp_path / "out.json").read_bytes() == to_bytes(unfinished(2, sources={"late": "def"}))


@pytest.mark.parametrize(
    "meddle", [lambda path: path.unlink(), lambda path: path.write_bytes(to_bytes(Result()))]
)
def test_a_file_that_is_removed_or_replaced_is_written_again(tmp_path, meddle):
    file = GrowingFile(Destination(tmp_path / "out.json", RESULT))
    grow(file, unfinished(1))
    meddle(tmp_path / "out.json")
    grow(file, unfinished(2))
    assert (tmp_path / "out.json").read_bytes() == to_bytes(unfinished(2))


def limited_to(size):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}


def test_a_full_disk_is_a_clear_error_and_the_run_resumes(here):
    here.write("bench.py", STEPS)
    older = to_bytes(Result()).decode()
    out, command = here.write("out.json", older), ("run", "bench.py", *QUICK, "--out", "out.json")
    env = {"TRIALS": "12"}
    assert "the disk is full" in here.refusal(*command, env=env, **limited_to(500))
    assert out.read_text() == older
    message = here.refusal(*command, env=env, **limited_to(8000))
    assert "out.json: cannot be written: the disk is full" in message and "--resume" in message
    partial = json.loads(out.read_text())["trials"]
    resumed = here.json(*command, "--resume", env=env)["trials"]
    assert partial and resumed[: len(partial)] == partial and len(resumed) == 12
    assert not list(here.folder.glob(".qsabench*"))


@pytest.mark.parametrize(
    ("out", "reason"),
    [
        ("bench.py/out.json", "Not a directory"),
        (".", "is a folder"),
        ("/dev/null", "not a regular file"),
        ("x" * 300, "too long"),
        ("bench.py", "is an input of this command"),
    ],
)
def test_an_unusable_out_is_found_before_measuring(here, out, reason):
    text = here.write("bench.py", STEPS).read_text()
    with pytest.raises(InputError, match=reason):
        run(out=out)
    assert not started(here.folder) and (here.folder / "bench.py").read_text() == text


def test_an_unusable_default_folder_is_found_before_measuring(here):
    here.write("bench.py", STEPS)
    here.write("results", "a file")
    with pytest.raises(InputError, match=r"results.*--out"):
        run(out=None)
    assert not started(here.folder)


def test_a_read_only_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "out.json").touch(0o444)
    # Nothing is read-only to root.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="read-only"):
        Destination(tmp_path / "out.json", RESULT).check()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_a_failed_replacement_leaves_the_old_file(tmp_path, error):
    path = tmp_path / "out.json"
    path.write_text("old")
    with pytest.raises((KeyboardInterrupt, InputError)), replacing(path) as scratch:
        scratch.write_text("half of the n")
        raise error
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_replacement_keeps_the_link_and_the_mode(tmp_path):
    path, link = tmp_path / "out.json", tmp_path / "latest.json"
    path.touch(0o600)
    link.symlink_to(path)
    with replacing(link) as scratch:
        scratch.write_text("new")
    assert link.is_symlink() and path.read_text() == "new" and stat.S_IMODE(path.stat().st_mode) == 0o600
