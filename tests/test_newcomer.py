"""The first commands that someone types, the first mistakes, and the examples that they copy."""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import qsabench
from tests.conftest import ROOT

DOCS = ROOT / "docs"


def test_help_imports_nothing_heavy(cli):
    done = cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"mlx", "scipy", "numpy", "pydantic"}
    assert "qsabench run attention" in " ".join(done.stdout.split())


def test_run_attention_prints_its_trials_and_saves_them(cli, attention_variants):
    table = cli("run", "attention", "--blocks", 2).stdout
    timed = [line.split()[0] for line in table.splitlines() if re.search(r"\dx [±(]", line)]
    assert timed == attention_variants
    assert max(map(len, table.splitlines())) <= 80
    assert "\x1b" not in table
    assert "SmolLM2" in table

    (saved,) = (cli.folder / "results").iterdir()
    result = json.loads(text := saved.read_text())
    assert (result["format"], result["complete"], result["inputs"]["origin"]) == ("qsabench/1", True, "real")
    assert [(trial["variant"], trial["status"]) for trial in result["trials"]] == [
        (v, "ok") for v in attention_variants
    ]
    assert all(trial["implementation"] for trial in result["trials"])
    assert str(cli.folder) not in text
    assert f"{Path.home()}/" not in text


def test_the_reference_file_is_reported(cli, reference):
    table = cli("report", reference / "m5pro_first_block.json", code=1).stdout
    verdicts = {
        line.split()[0]: line.split()[-2] for line in table.splitlines() if re.search(r"\dx [±(]", line)
    }
    assert verdicts == dict.fromkeys(["q", "k", "v", "qk"], "inconclusive") | {
        "kv": "slower",
        "qkv": "slower",
    }
    assert table.count("TypeError") == 1
    assert "60 trials" in table


def test_list_shows_scenarios_and_then_their_trials(cli, attention_variants):
    names = [line.split()[0] for line in cli("list").stdout.splitlines()]
    assert {"attention", "attention-prepare", "attention-layout", "projection", "mpp"} <= set(names)
    assert cli("list", "attention").stdout.split() == [f"attention/{each}" for each in attention_variants]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("atention", "unknown scenario 'atention'. Did you mean 'attention'?"),
        ("attention --variant qq", "unknown variant 'qq'"),
        ("attention --set token=5", "unknown key 'token'. Did you mean 'tokens'?"),
        ("attention --set causal=yes", "causal should be a valid boolean"),
        ("absent.py", "absent.py: no such file"),
        ("attention --capture absent.safetensors", "absent.safetensors: no such capture"),
        ("attention --capture q.npz", "q.npz lacks the tensors 'k', 'v'. It has: q."),
        ("attention --capture pointer.safetensors", "pointer.safetensors is a Git LFS pointer"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_result(cli, arguments, words):
    np.savez(cli.folder / "q.npz", q=np.ones((5, 2, 4)))
    cli.write("pointer.safetensors", "version https://git-lfs.github.com/spec/v1\n")
    done = cli("run", *arguments.split(), code=2)
    assert words in done.stderr
    assert (len(done.stderr.splitlines()), done.stdout) == (1, "")
    assert not list(cli.folder.glob("results/*"))


@pytest.mark.parametrize("page", ["benchmarks.md", "captures.md", "state.md"])
def test_the_examples_in_the_docs_work(cli, monkeypatch, page):
    """A block that starts with a file's name is that file. Other Python runs, and so do the commands."""
    monkeypatch.chdir(cli.folder)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.M | re.S)
    unused, scope, ran = set(), {}, False
    for language, code in blocks:
        if "import torch" in code:
            pytest.importorskip("torch")
        if named := re.match(r"# (\w+\.(py|toml))\n", code):
            unused.add(cli.write(named[1], code).name)
        elif language == "python":
            scope = runpy.run_path(str(cli.write("example.py", code)), scope)
        elif language == "sh":
            for words in (shlex.split(line, comments=True) for line in code.splitlines()):
                unused -= {word.partition(":")[0] for word in words}
                if words[:2] in (["qsabench", "list"], ["qsabench", "capture"]):
                    assert cli(*words[1:]).stdout
                elif words[:2] == ["qsabench", "run"]:
                    trials = cli.json(*words[1:], "--blocks", 1, "--warmup", 0)["trials"]
                    assert "ok" in {trial["status"] for trial in trials}
                    ran = True
    assert ran and not unused
    assert bool(scope) == (page != "state.md")


def test_every_public_name_can_be_imported():
    assert all(getattr(qsabench, name) for name in qsabench.__all__)
    with pytest.raises(AttributeError, match="benchmrk"):
        qsabench.benchmrk  # noqa: B018
