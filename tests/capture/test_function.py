"""`qsabench capture FILE.py:FUNCTION`, and `--block`."""

import shutil
import sys

import mlx.core as mx
import pytest

from qsabench import InputError, load_capture
from qsabench.cli.capture import capture as command
from tests.capture import blocks

SOURCE = """
from neighbour import Model

def make():
    model = Model()
    return model, model.spare.inputs()

def alone():
    return Model()

def untupled():
    return Model(), make()[1][0]

def too_few():
    return Model(), make()[1][:1]

def broken():
    return 1 / 0

if __name__ == "__main__":
    raise SystemExit("ran as a script")
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Importing a file changes the import system, as is usual in a process that then ends."""
    shutil.copy(blocks.__file__, tmp_path / "neighbour.py")
    (tmp_path / "dit.py").write_text(SOURCE)
    (tmp_path / "bad.py").write_text("import absent_package")
    monkeypatch.chdir(tmp_path)
    for name in ("path", "meta_path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    yield tmp_path
    for name in ("dit", "neighbour"):
        sys.modules.pop(name, None)


def test_a_block_inside_a_model_gets_what_the_model_gives_it(project, cli):
    cli("capture", f"{project / 'dit.py'}:make", "--block", "blocks.1", "--out", project / "c")
    capture, model = load_capture(project / "c"), blocks.Model()
    model(*model.spare.inputs())
    assert (capture.recipe.rope_pairing, capture.recipe.model) == ("interleaved", "dit.py:make, blocks.1")
    assert mx.allclose(capture["out"], model.blocks[1]._attended[0].swapaxes(0, 1).flatten(1), atol=2**-6)
    assert capture.recipe.gaps is None


def test_a_whole_model_gives_its_first_attention_and_says_so(project, capsys):
    command("dit.py:make", project / "c")
    printed = " ".join("".join(capsys.readouterr()).split())
    assert printed.count("first of 2 attentions") == 1
    assert "RMSNorm of q and k (eps 0.0001), and RoPE on 24 channels (half pairing)" in printed
    assert "--block" in load_capture(project / "c").recipe.gaps


@pytest.mark.parametrize(
    ("target", "options", "words"),
    [
        ("absent.py:make", {}, r"absent\.py"),
        ("dit.py", {}, "name a function.*It has: make, alone"),
        ("dit.py:mak", {}, "Did you mean 'make'"),
        ("bad.py:make", {}, r"could not be imported: ModuleNotFoundError.*\nbad\.py:1"),
        ("dit.py:alone", {}, "returned Model, and should return a module or a function"),
        ("dit.py:untupled", {}, r"returned \(Model, array\)"),
        ("dit.py:broken", {}, r"ZeroDivisionError.*\ndit\.py:\d+ in broken"),
        ("dit.py:too_few", {}, "failed on its inputs: TypeError"),
        ("dit.py:too_few", {"block": "blocks.1"}, "failed on its inputs: TypeError"),
        ("dit.py:make", {"block": "blocks.2"}, r"unknown module 'blocks\.2'.*blocks\.0, blocks\.1"),
        ("dit.py:make", {"block": "mix"}, r"spare\.mix, blocks\.0\.mix"),
        ("dit.py:make", {"block": "spare"}, r"^The model never called spare.*calls: blocks\.0, blocks\.1"),
        ("dit.py:make", {"tokens": 8}, "--tokens is for language models"),
        ("some/model", {"layer": 1, "block": "x"}, "not both"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(project, target, options, words):
    with pytest.raises(InputError, match=words):
        command(target, project / "c", **options)
    assert not (project / "c").exists()
