"""Files that version 0.1.0 (commit f5b8ea0) wrote. They stand for users' files, so never write them again.

torn.json is what that version leaves when it is stopped 500 bytes into appending its second trial.
"""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import qsabench
from qsabench.result.calibration import Calibration
from tests.conftest import ROOT
from tests.result.contains import assert_contains

FILES = Path(__file__).with_name("files")


def stored(name):
    return json.loads((FILES / name).read_bytes())


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("result.json", 0, "3 trials"),
        ("unfinished.json", 0, "This run is incomplete"),
        ("mpp.json", 0, "tiled 16x32x256 1 0"),
        ("tuning.json", 0, "#2 (2 shapes): step=128"),
        ("compare.json", 1, "The gate FAILED. 3 trials: 2 inconclusive, 1 missing."),
        ("gate.json", 1, "failed: double/sum"),
    ],
)
def test_it_is_shown_and_nothing_is_lost_on_saving_it_again(output, name, code, words):
    assert words in output("report", FILES / name, code=code)
    assert_contains(json.loads(output("report", FILES / name, "--format", "json", code=code)), stored(name))


@pytest.mark.parametrize(("name", "count"), [("result.json", 3), ("unfinished.json", 2), ("torn.json", 1)])
def test_a_result_has_its_whole_trials(name, count):
    result = qsabench.read_result(FILES / name)
    assert result.planned == ["double/sum", "double/fusé", "double/last"]
    assert [trial.id for trial in result.trials] == result.planned[:count]
    assert (result.complete, result.settings.blocks, result.environment.backend) == (count == 3, 4, "cpu")
    for trial in result.trials:
        assert (trial.status, trial.equal_fraction, len(trial.candidate.samples_ms)) == ("ok", 1, 8)


def test_a_torn_result_loses_only_the_trial_that_was_being_written(output):
    whole = stored("unfinished.json")
    found = json.loads(output("report", FILES / "torn.json", "--format", "json"))
    assert_contains(found, whole | {"trials": whole["trials"][:1]})


def test_an_mpp_trial_has_its_parameters():
    (trial,) = qsabench.read_result(FILES / "mpp.json").trials
    assert trial.params == {"operator": "fc1", "tile": [16, 32, 256], "simdgroups": 1, "walk": 0}


def test_a_calibration_opens_whole():
    """No command reads one, so this checks the record that `calibrate` saves."""
    found = Calibration.model_validate(stored("calibration.json"))
    assert (found.suggested_threshold_pct, found.model_extra) == (13, {})
    assert_contains(found.model_dump(mode="json"), stored("calibration.json"))


def test_a_capture_opens_whole_and_can_be_saved_again(tmp_path):
    first = qsabench.load_capture(FILES / "capture.safetensors")
    qsabench.save_capture(tmp_path / "again", first)
    k = np.arange(12).reshape(3, 1, 4) / 8
    values = {"q": np.arange(24).reshape(3, 2, 4) / 8, "k": k, "v": -k, "q_norm": [0.5] * 4, "ids": [7, 8, 9]}
    for capture in (first, qsabench.load_capture(tmp_path / "again")):
        assert {name: capture[name].tolist() for name in capture} == {
            name: np.array(value).tolist() for name, value in values.items()
        }
        assert [capture.dtype(name) for name in ("q", "q_norm", "ids")] == ["bfloat16", "float32", "int32"]
        recipe = capture.recipe
        assert (recipe.causal, recipe.rope_base, recipe.scale) == (True, 10000, 0.25)
        assert (recipe.origin, recipe.model, recipe.layer) == ("real", "tiny", 2)


def test_a_table_is_looked_up_and_keeps_its_entries_when_it_grows(tmp_path):
    path = shutil.copy(FILES / "table.json", tmp_path)
    pick = qsabench.lookup(path, "AMD EPYC", {"rows": 128})
    assert (pick.platform, pick.key, pick.config) == ("amd_epyc", "rows_128", {"step": 128})
    qsabench.write_table(path, "amd_epyc", [({"rows": 256}, {"step": 2})])
    assert_contains(json.loads(Path(path).read_bytes()), stored("table.json"))


def test_golden_records_pass(output):
    checked = json.loads(
        output("golden", "check", ROOT / "tests/golden/stored/format-1.jsonl", "--format", "json")
    )
    assert checked["passed"]
    assert [each["hashes_match"] for each in checked["records"]] == [[True, True]] * 2


def test_every_key_of_a_scenario_takes_effect(cli):
    scenario = tomllib.loads((FILES / "scenario.toml").read_text(encoding="utf-8"))
    result = cli.json("run", FILES / "scenario.toml")
    assert [(each["id"], each["status"]) for each in result["trials"]] == [("attention-layout/qkv", "ok")]
    assert result["inputs"]["model"] == "tiny"
    assert_contains(result["settings"], scenario["measure"])
    wanted = {
        "params": scenario["params"],
        "tensor_names": scenario["map"],
        "tolerance": scenario["tolerance"],
    }
    assert_contains(result["selection"], wanted)
