"""Opening a model: its own Python, its revision, and its size."""

import json
import runpy
import shutil
from pathlib import Path

import mlx.core as mx
import pytest

from qsabench import InputError
from qsabench.clocks.wall import WallClock
from qsabench.models.capture import capture_model
from qsabench.models.checkpoint import Access
from qsabench.models.graph import never_computed
from qsabench.models.load import load
from qsabench.models.one_module import benchmark_source
from qsabench.models.phases import Forward
from qsabench.models.profile import profile_phase
from qsabench.models.request import ModelRequest
from qsabench.models.variant import stock
from tests.models.tiny import tiny_model
from tests.models.trials import trials

OWN_TOKENIZER = "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"


def changed(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(params=["model", "tokenizer"])
def with_own_code(request, llama, write, tmp_path, monkeypatch):
    """A model's folder whose Python leaves the file `ran` in the working folder."""
    folder = Path(shutil.copytree(llama, tmp_path / "own"))
    if request.param == "model":
        changed(folder / "config.json", model_file="own.py")
        source = "from mlx_lm.models.llama import Model, ModelArgs\n"
    else:
        monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
        names = {"AutoTokenizer": [None, "own.Own"]}
        changed(folder / "tokenizer_config.json", tokenizer_class="Own", auto_map=names)
        source = OWN_TOKENIZER
    (folder / "own.py").write_text(source + "open('ran', 'w').close()\n")
    return str(folder)


def test_a_folders_own_python_runs_only_with_consent(with_own_code, llama):
    text = benchmark_source(with_own_code, load(llama).model, "mlp", [4], decodes=False)[1]
    Path("emitted.py").write_text(text)
    emitted = runpy.run_path("emitted.py")["mlp_alone"]
    for attempt in (
        lambda: ModelRequest.of({"model": with_own_code}).loaded.tokens(1),
        lambda: ModelRequest.of({"model": llama, "against": with_own_code}).others["own"].tokens(1),
        lambda: capture_model(with_own_code, "the ferry"),
        lambda: emitted("prefill", 4),
    ):
        with pytest.raises(InputError, match="--trust-remote-code, or --set trust_remote_code=true"):
            attempt()
    assert not Path("ran").exists()
    assert trials(with_own_code, decode=0, trust_remote_code=True)["prefill"].status == "ok"
    assert Path("ran").exists() and emitted("prefill", 4, trust_remote_code=True).inputs


def test_the_refusal_is_not_left_to_mlx_lm(llama, tmp_path, monkeypatch):
    """Its version 0.31 runs the file unasked, and takes no `trust_remote_code`."""
    folder, opened = Path(shutil.copytree(llama, tmp_path / "own")), []
    changed(folder / "config.json", model_file="own.py")
    monkeypatch.setattr("mlx_lm.utils.load_model", lambda path, lazy: (opened.append(path), {}))
    with pytest.raises(InputError, match=r"own Python file 'own\.py'"):
        load(str(folder))
    assert not opened
    load(str(folder), Access(trust_remote_code=True))
    assert opened == [folder]


@pytest.mark.parametrize("trusted", [False, True])
def test_a_download_takes_the_revision_and_python_only_with_consent(llama, monkeypatch, trusted):
    asked = {}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, **more: asked.update(more) or llama)
    ModelRequest.of({"model": "some/name", "revision": 1234567, "trust_remote_code": trusted})
    assert (asked["revision"], "*.py" in asked["allow_patterns"]) == ("1234567", trusted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trust_remote_code": "False"}, "should be true or false"),
        ({"revision": 1.1}, "in quotes"),
        ({"revision": "main"}, "is on this machine"),
        ({"model": "net.py:build", "revision": "main"}, "is on this machine"),
    ],
)
def test_bad_access_is_refused(llama, write, settings, message):
    with pytest.raises(InputError, match=message):
        ModelRequest.of({"model": llama} | settings)


def test_a_vocabulary_may_be_left_to_the_architecture(tmp_path, llama):
    config = Path(tiny_model(tmp_path, "starcoder2", vocab_size=49152, hidden_size=16), "config.json")
    config.write_text(config.read_text().replace("vocab_size", "unread"))
    assert load(str(config.parent)).vocabulary == 49152


def test_a_model_may_have_any_number_of_arrays(write):
    source = """
    import mlx.core as mx, mlx.nn as nn
    def build(): return nn.Sequential(*(nn.Linear(2, 2) for _ in range(520))), (mx.ones((1, 2)),)
    """
    model = write("deep.py", source) + ":build"
    assert trials(model)["forward"].status == "ok"
    many = [mx.ones(1) + at for at in range(1100)]
    assert never_computed([*many, many[0]], [many[0] * 2]) == [False, *[True] * 1099, False]
    found = profile_phase(Forward(loaded := load(model)), stock(loaded), 0, WallClock())
    assert {each.path: each.calls for each in found.modules}["layers.*"] == 520


@pytest.mark.parametrize("with_own_code", ["model"], indirect=True)
@pytest.mark.parametrize("command", [["model", "--blocks", 1], ["profile", "--budget", 0.01], ["capture"]])
def test_each_command_takes_the_flag(cli, with_own_code, command):
    sizes = ["--tokens", 2] if command == ["capture"] else ["--prefill", 2, "--decode", 0]
    cli(*command, with_own_code, *sizes, "--out", "saved", "--trust-remote-code")
    assert (cli.folder / "ran").exists()
    assert command == ["capture"] or "mlx_lm" in (cli.folder / "saved").read_text()
