"""No command replaces a file that is not its own."""

import os
from pathlib import Path

import mlx.core as mx
import pytest

import qsabench
from qsabench import InputError, Result, Trial
from qsabench.base.destination import SOURCE, Destination
from qsabench.result.kinds import RESULT
from qsabench.result.write import to_bytes
from tests.commands import all_commands, call, make_project, positional

WRITERS = [
    pytest.param(words, params, flag, id=f"{' '.join(words)} {flag}")
    for words, params in all_commands()
    for each in params
    if (flag := each.opts[0]) in ("--out", "--emit", "--table")
]
NEEDED = {
    "gate": ["--base", "main"],
    "tune": ["--set", "note=tuned", "--table", "table.json"],
    "model": ["--patch", "int8", "--tolerance", "relative_rmse=0.1"],
}


def shard(number):
    trial = Trial(id=f"op/{number}", group="op", variant=str(number), status="skipped")
    return to_bytes(Result(shard=(number, 2), planned=["op/1", "op/2"], trials=[trial]))


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts
    }


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    make_project(tmp_path)
    Path("a.json").write_bytes(shard(1))
    Path("b.json").write_bytes(shard(2))
    return tmp_path


def test_no_flag_that_writes_is_missing_from_these_tests():
    helps = {each.opts[0]: each.help or "" for _, params in all_commands() for each in params}
    writing = {flag for flag, text in helps.items() if text.startswith(("Write", "Save", "Also save"))}
    assert writing - {"--weights"} <= {each.values[2] for each in WRITERS}


@pytest.mark.parametrize(("words", "params", "flag"), WRITERS)
def test_sources_models_and_inputs_are_never_replaced(project, words, params, flag):
    Path("soft.py").symlink_to("bench.py")
    os.link("net.py", "hard.py")
    given = positional(params)
    victims = ["bench.py", "soft.py", "hard.py", "missing/../net.py", project / "bench.py"]
    # Any other text after --emit names a module.
    if flag != "--emit":
        victims += ["README.md", "model/config.json", "model/model.safetensors", "/dev/null"]
        victims += [name for name in given if name.endswith(".json")]
    before = contents(project)
    for victim in victims:
        with pytest.raises(
            InputError, match=r"would be lost|not a regular file|config table|UTF-|left as it is"
        ):
            call(*words, *given, *NEEDED.get(words[0], []), flag, victim)
        assert contents(project) == before


def test_a_file_of_the_same_kind_is_spared_if_it_is_an_input(project):
    os.link("a.json", "same.json")
    with pytest.raises(InputError, match="is an input"):
        call("run", "bench.py", "--set", 'note=["a.json"]', "--out", "same.json")


def test_an_empty_file_and_one_of_the_same_kind_are_replaced(project):
    Path("all.json").touch()
    call("merge", "a.json", "--out", "all.json")
    call("merge", "all.json", "b.json", "--out", "all.json")
    assert qsabench.read_result("all.json").complete
    for _ in range(2):
        call("golden", "record", "bench.py", "--out", "golden.jsonl")
        qsabench.save_capture("capture.safetensors", {"fc1": mx.ones((2, 2))})
    Path("table.json").touch()
    qsabench.write_table("table.json", "cpu", [({"n": 1}, {"k": 2})])


def test_other_kinds_of_qsabench_files_and_other_tools_trials_are_spared(project):
    Path("study.json").write_text('{"trials": [], "best": 3}')
    for command in (
        ["gate", "bench.py", "--base", "main", "--out", "a.json"],
        ["run", "bench.py", "--out", "study.json"],
    ):
        with pytest.raises(InputError, match="would be lost"):
            call(*command)
    with pytest.raises(InputError, match="would be lost"):
        qsabench.save_capture("model/model.safetensors", {"fc1": mx.ones((2, 2))})


@pytest.mark.parametrize("kind", [RESULT, SOURCE])
def test_a_file_that_appears_during_the_work_is_spared_and_so_is_the_work(tmp_path, kind):
    path = tmp_path / "mine.txt"
    destination = Destination(path, kind)
    destination.check()
    destination.write(b"the first part")
    with pytest.raises(InputError, match=r"mine-\w+\.txt") as raised, destination.drafting() as draft:
        draft.write_text("the work")
        path.write_text("my edits")
    assert path.read_text() == "my edits" and destination.path.read_text() == "the work"
    assert destination.path.name in str(raised.value) and len(list(tmp_path.iterdir())) == 2
