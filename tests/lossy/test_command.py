"""`qsabench model --lossy`, as a user types it."""

import json
import signal
import time

import pytest

from qsabench import InputError
from tests.commands import call
from tests.lossy.toy import QUANTISE, TOY

LOOP = ["model", "toy.py:build", "--loop", "toy.py:sample", "--patch", "quantise.py"]
# A budget that no block fits in, as when a loop is long.
LONG = ["--budget", 0.001]


@pytest.fixture
def project(cli):
    cli.write("toy.py", TOY)
    cli.write("quantise.py", QUANTISE)
    return cli


def loops(cli):
    return len(file.read_text()) if (file := cli.folder / "loops").exists() else 0


def test_two_settings_take_19_loops_and_give_a_table_and_a_page(project):
    shown = project(*LOOP, *LONG, "--sweep", "bits=4,8", "--lossy", "--out", "r.json").stdout
    assert loops(project) == 19
    assert all(word in shown for word in ("PSNR", "memory", "best", "quantise[bits=4] is", "times the floor"))
    assert max(map(len, shown.splitlines())) <= 80
    result = json.loads((project.folder / "r.json").read_text())
    assert "bits=4,8" in result["command"]
    four, eight = result["trials"]
    assert (four["id"], four["group"], four["params"]) == ("loop/quantise[bits=4]", "loop", {"bits": 4})
    assert four["status"] == "ok" and four["speedup"] and len(four["control"]["samples_ms"]) == 4
    assert four["quality"]["seeds"] == 3 and four["quality"]["psnr_db"] < eight["quality"]["psnr_db"] - 15
    assert four["quality"]["floor_by_step"] == eight["quality"]["floor_by_step"]
    page = project("report", "r.json", "--format", "html").stdout
    assert page.count('<img src="data:image/png') == 6 and "Error by step" in page


def test_the_emitted_patch_meets_the_tolerance_on_other_seeds(project):
    limit = [*LONG, "--tolerance", "relative_rmse=0.03"]
    (project.folder / "out").mkdir()
    emit = ["--sweep", "bits=4", "--emit", "out/mixed.py", "--out", "r.json"]
    (trial,) = project.json(*LOOP, *limit, *emit)["trials"]
    assert not call("report", project.folder / "r.json")
    assert trial["status"] == "mismatch" and trial["speedup"] is None
    assert 0 < len(trial["quality"]["spared"]) < len(trial["quality"]["by_module"]) == 6
    (trial,) = project.json(*LOOP[:-1], "out/mixed.py", *limit, "--seed", 100)["trials"]
    assert trial["status"] == "ok" and 0 < trial["relative_rmse"] < 0.03


def test_a_patch_that_spares_every_module_is_still_a_finding(project):
    done = project(*LOOP, *LONG, "--tolerance", "relative_rmse=1e-9", "--emit", "mixed.py", code=1)
    assert "with 6 of its 6 modules left stock" in done.stderr and "Nothing lossy is left" in done.stderr
    assert "To time it" not in done.stderr


def test_a_mistyped_built_in_patch_is_named(project):
    assert "Did you mean 'int8'?" in project(*LOOP[:-1], "in8", "--lossy", code=2).stderr


def test_an_interrupted_trial_goes_on_from_its_finished_runs(project):
    waits = "__import__('time').sleep(60 if len(Path('loops').read_text()) == 7 else 0.1)"
    project.write("toy.py", TOY.replace("    for _ in range(4):", f"    {waits}\n    for _ in range(4):", 1))
    command = [*LOOP, *LONG, "--lossy", "--out", "r.json"]
    process = project.start(*command)
    while loops(project) < 7 and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "--resume" in process.communicate()[1]
    (trial,) = project.json(*command, "--resume")["trials"]
    assert loops(project) == 11 + 1 and len(trial["quality"]["by_seed"]) == 3


def test_a_language_model_gets_kl_and_top1_by_module(cli, llama):
    cli.write("quantise.py", QUANTISE.replace("64", "32"))
    cli.write("mine.txt", "the ferry left late and the café tide")
    flags = ["--prefill", 4, "--decode", 0, "--blocks", 1, "--text", "mine.txt", "--by-module"]
    (trial,) = cli.json("model", llama, "--patch", "quantise.py", "--lossy", *flags)["trials"]
    quality = trial["quality"]
    assert (trial["group"], trial["status"]) == ("prefill", "ok") and trial["speedup"]
    assert trial["kl"] == quality["kl"] > quality["floor"]["kl"] and 0 <= quality["top1"] <= 1
    assert len(quality["by_module"]) == 15 and len({each["kl"] for each in quality["by_seed"]}) == 3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--seeds", 0, "--lossy"], "--seeds should be from 1"),
        (["--by-module"], "needs --lossy or --loop"),
        (["--lossy", "--emit", "new.py"], "--emit needs a limit"),
        (["--lossy", "--by-module"], "add --patch"),
        (["--lossy", "--against", "toy.py:build"], "--against"),
        (["--loop", "toy.py:sample", "--repeats", 3], "leave out --repeats"),
    ],
)
def test_flags_that_do_not_fit_are_refused_at_once(toy, flags, words):
    with pytest.raises(InputError, match=words):
        call("model", "toy.py:build", *flags)
