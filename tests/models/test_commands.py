"""`qsabench model` and `qsabench profile`, as a user types them."""

import json
import subprocess

import pytest

from qsabench import InputError
from qsabench.models import variant
from qsabench.models.phases import Decode, Prefill
from qsabench.models.request import ModelRequest
from tests.models.conftest import OWN_MODEL
from tests.models.tiny import quantised, tiny_model

QUICK = ["--blocks", 1, "--budget", 0.1]


def test_every_patch_runs_whatever_the_others_do(cli):
    cli.write("net.py", OWN_MODEL.replace('SETTINGS["scale"]', "FACTORS[0]") + "\nFACTORS = [1]")
    cli.write("spoils.py", "import net\ndef patch(model):\n    net.FACTORS[0] = 2")
    cli.write("empty.py", "")
    cli.write("restores.py", "import net\ndef patch(model):\n    assert net.FACTORS == [1]")
    patches = [word for name in ("spoils", "empty", "restores") for word in ("--patch", f"{name}.py")]
    result = cli.json("model", "net.py:build", *patches, *QUICK, code=1)
    assert {trial["id"]: trial["status"] for trial in result["trials"]} == {
        "forward/spoils": "invalid", "forward/empty": "error", "forward/restores": "ok",
    }  # fmt: skip
    cli("model", "net.py:build", "--patch", "restores.py", *QUICK, "--out", "first.json")
    cli.write("restores.py", "def patch(model):\n    model.head.weight *= 2")
    again = ["model", "net.py:build", "--patch", "restores.py", *QUICK, "--out", "first.json", "--resume"]
    assert "restores.py" in cli.refusal(*again)


def test_the_table_and_the_result(cli, llama):
    sizes = ["--prefill", "4,6", "--decode", 2]
    shown = cli("model", llama, *sizes, *QUICK, "--out", "result.json").stdout
    assert all(word in shown for word in ("tok/s", "kB", "llama (bfloat16)"))
    assert max(map(len, shown.splitlines())) <= 80
    text = (cli.folder / "result.json").read_text()
    trials = json.loads(text)["trials"]
    assert [(trial["id"], trial["items"], trial["steps"]) for trial in trials] == [
        ("prefill/self[prefill=4]", 4, 1),
        ("prefill/self[prefill=6]", 6, 1),
        ("decode/self[prefill=4,decode=2]", 1, 2),
        ("decode/self[prefill=6,decode=2]", 1, 2),
    ]
    assert all(trial[side]["items_per_s"] > 0 for trial in trials for side in ("control", "candidate"))
    assert llama not in text


def test_a_tolerance_makes_another_checkpoint_fail(cli, llama):
    model = tiny_model(cli.folder, "llama")
    flags = ["--against", quantised(model, 4), "--prefill", 4, "--decode", 0, "--tolerance", "kl=1e-6"]
    (trial,) = cli.json("model", model, *flags, *QUICK, "--out", "r.json", code=1)["trials"]
    assert trial["status"] == "mismatch" and "over the limit of 1e-06" in trial["error"]
    assert all(title in cli("report", "r.json", code=1).stdout for title in ("KL", "top-1"))


def test_a_gate_compares_two_revisions_of_a_model(cli, monkeypatch):
    # The last change is smaller than TF32's rounding.
    monkeypatch.setenv("MLX_ENABLE_TF32", "0")
    cli.write("net.py", OWN_MODEL)
    for words in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm."],
    ):
        subprocess.run(["git", *words], cwd=cli.folder, check=True)
    gate = ["gate", "model", "--set", "model=net.py:build", "--base", "HEAD", "--threshold", 900]
    cli.write("net.py", OWN_MODEL.replace("nn.silu(x)", "x / (1 + mx.exp(-x))"))
    assert cli.json(*gate)["passed"]
    cli.write("net.py", OWN_MODEL.replace("nn.silu(x)", "nn.relu(x)"))
    assert "relative_rmse" in cli(*gate, code=1).stdout
    cli.write("net.py", OWN_MODEL.replace("self.norm(x) + shift", "self.norm(x) + shift * (1 + 1e-4)"))
    (row,) = cli.json(*gate, code=1)["rows"]
    assert "On the control's own inputs, blocks.0 (Block) is off by" in row["reason"]


def test_from_a_profile_to_a_benchmark(cli):
    cli.write("net.py", OWN_MODEL)
    quick = ["profile", "net.py:build", "--budget", 0.01]
    found = cli.json(*quick, "--emit", "blocks.*.mlp", "--out", "profile.json")
    (phase,) = found["phases"]
    assert {"path", "class", "calls", "shapes", "ms", "share"} <= phase["modules"][0].keys()
    assert sum(each["share"] for each in phase["modules"]) == pytest.approx(1)
    assert cli.json("report", "profile.json") == found
    shown = cli("report", "profile.json").stdout
    assert "blocks.*.mlp.up" in shown and "█" * 8 in shown and "the plain model takes" in shown
    assert "<meter value=" in cli("report", "profile.json", "--format", "html").stdout
    assert "| `blocks.*.mlp` | Mlp | 3 |" in cli("report", "profile.json", "--format", "markdown").stdout
    assert [trial["status"] for trial in cli.json("run", "bench_mlp.py", *QUICK)["trials"]] == ["ok"]
    assert "exists and is not empty" in cli.refusal(*quick, "--emit", "mlp")
    assert "Did you mean" in cli.refusal(*quick, "--emit", "b.py", "--module", "blocks.*.mpl")


def test_an_emitted_file_finds_its_model_from_any_folder(cli):
    cli.write("net.py", OWN_MODEL)
    (cli.folder / "sub").mkdir()
    cli("profile", "net.py:build", "--budget", 0.01, "--emit", "sub/b.py")
    moved = cli.folder / "moved"
    moved.mkdir()
    for name in ("net.py", "sub"):
        (cli.folder / name).rename(moved / name)
    assert [trial["status"] for trial in cli.json("run", "moved/sub/b.py", *QUICK)["trials"]] == ["ok"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": None}, "Name one model"),
        ({"model": "./missing"}, "no such folder"),
        ({"model": "."}, "cannot load the model"),
        ({"patch": "missing.py"}, "missing.py"),
        ({"patch": 3}, "patch should be a name or a list"),
        ({"patch": ["net.py", "./net.py"]}, "Two candidates would be called net"),
        ({"model": "net.py:build", "prefill": 8}, "are for language models"),
        ({"against": "net.py:build"}, "differ in vocabulary"),
    ],
)
def test_bad_settings_are_refused(llama, write, settings, message):
    with pytest.raises(InputError, match=message):
        ModelRequest.of({"model": llama} | settings)


def test_a_model_that_is_too_large_is_refused(llama, monkeypatch):
    monkeypatch.setattr(variant, "total_memory", lambda: 1000)
    with pytest.raises(InputError, match=r"The weights of llama take .* Use a smaller"):
        ModelRequest.of({"model": llama})


def test_bad_lengths_are_refused(llama, tmp_path):
    loaded = ModelRequest.of({"model": tiny_model(tmp_path, "gpt2")}).loaded
    for length in (0, -1, 2.5, True, 2**40):
        with pytest.raises(InputError, match="prefill should be a whole number"):
            Prefill(loaded, length)
    with pytest.raises(InputError, match="takes at most 32 tokens"):
        Decode(loaded, 30, 3)
