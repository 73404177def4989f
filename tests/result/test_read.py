import json
import math
import re
from pathlib import Path

import pytest

from qsabench.base.errors import InputError
from qsabench.result.comparison import ArmChange, Comparison, Figures, Row
from qsabench.result.read import LARGEST_FILE_MIB, read_result, read_saved
from qsabench.result.schema import MOST_TRIALS, Environment, Inputs, JobSelection, Result
from qsabench.result.settings import Settings
from qsabench.result.trial import Arm, Trial, Worst
from qsabench.result.write import to_bytes
from tests.conftest import ROOT
from tests.result.contains import assert_contains
from tests.result.made import result, save, trial, untimed

STORED = Path(__file__).with_name("stored")
FOREIGN = {"google-benchmark": "Google Benchmark", "hyperfine": "hyperfine", "pyperf": "pyperf"}
FOREIGN["pytest-benchmark"] = "pytest-benchmark"


def refusal(path):
    with pytest.raises(InputError) as caught:
        read_saved(path)
    assert str(path) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", ["result-1.json", "comparison-1.json"])
def test_released_formats_open_whole(name):
    """These files never change. A new format adds its own beside them."""
    stored = json.loads((STORED / name).read_bytes())
    saved = read_saved(STORED / name)
    assert_contains(json.loads(to_bytes(saved)), stored)
    assert not saved.model_extra
    assert not any(each.model_extra for each in (saved.trials if "trials" in stored else saved.rows))


def test_missing_statistics_are_derived_and_unknown_keys_kept(tmp_path):
    found = read_result(save(tmp_path / "r.json", result(trial(mine=1), ours=2)))
    (first,) = found.trials
    assert first.verdict == "faster" and first.speedup_ci[0] < first.speedup == pytest.approx(2, rel=0.01)
    assert first.reduction_pct == pytest.approx(50, abs=0.5)
    again = json.loads(to_bytes(found))
    assert (again["ours"], again["trials"][0]["mine"]) == (2, 1)


def test_a_wrong_answer_has_no_verdict_whatever_the_file_says(tmp_path):
    document = result(trial(status="mismatch", verdict="faster", speedup=2.0))
    (found,) = read_result(save(tmp_path / "r.json", document)).trials
    assert (found.verdict, found.speedup) == (None, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(("indent", "newline"), [(None, "\n"), (2, "\r\n"), ("\t", "\n")])
def test_files_as_people_have_them(tmp_path, encoding, indent, newline):
    document = result(trial("fusé"), untimed("b", error="two\nlines"))
    path = tmp_path / "mes résultats (1).json"
    text = json.dumps(document, indent=indent, ensure_ascii=False) + "\n"
    path.write_text(text, encoding=encoding, newline=newline)
    assert read_result(path) == read_result(save(tmp_path / "clean.json", document))


@pytest.mark.parametrize("time", [0, -1.5, math.nan, math.inf, None, "1.5", True])
@pytest.mark.parametrize("field", ["samples_ms[3]", "median_ms"])
def test_a_bad_time_names_its_field(tmp_path, time, field):
    bad = trial("b")
    if field == "median_ms":
        bad["control"] = {"median_ms": time}
    else:
        bad["control"]["samples_ms"][3] = time
    if time is None and field == "median_ms":
        field = "samples_ms is missing"
    assert f"trials[1].control.{field}" in refusal(save(tmp_path / "r.json", result(trial("a"), bad)))


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (result(format="qsabench/2"), "format is 'qsabench/2'.*Upgrade"),
        ({"format": "qsabench-comparison/2", "paired": True, "rows": []}, "format is.*Upgrade"),
        ({"format": "qsabench-comparison/1"}, "passed is missing"),
        (result(format=7), "format is 7.*not a qsabench result"),
        ([1], "should be a JSON object"),
        ({}, "`trials` is missing"),
        (result(complete="no"), "complete should be"),
        (result(trial(), trial()), r"trials\[1\].id repeats"),
        (result(trial(speedup_ci=[2.0, 1.0])), "speedup_ci should be"),
        (result(trial() | {"control": {"samples_ms": [1.0]}}), "differ in length"),
        (result(*[0] * (MOST_TRIALS + 1)), "limit of 100,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_document_names_its_field(tmp_path, document, message):
    assert re.search(message, refusal(save(tmp_path / "r.json", document)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b" \r\n", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (
            b'{"trials": [{"control": {"samples_ms": [1, 2,',
            "truncated: it ends at trials[0].control.samples_ms",
        ),
        (b"id,verdict\n", "not valid JSON"),
        (b"\x1f\x8b\x08\xff", "not UTF-8 text"),
        (b"[" * 100_000, "recursion limit"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_says_what_is_wrong(tmp_path, data, message):
    (tmp_path / "r.json").write_bytes(data)
    assert message in refusal(tmp_path / "r.json")


def test_a_finished_result_cut_anywhere_is_called_truncated(tmp_path):
    data = (STORED / "result-1.json").read_bytes().rstrip()
    for length in range(1, len(data), 37):
        (tmp_path / "r.json").write_bytes(data[:length])
        assert "is truncated" in refusal(tmp_path / "r.json")


def test_a_run_killed_in_a_write_keeps_its_whole_trials(tmp_path):
    path = save(tmp_path / "r.json", result(trial("a"), trial("b"), trial("c"), complete=False))
    data = to_bytes(read_result(path))
    path.write_bytes(data[: data.index(b"op/c")])
    found = read_result(path)
    assert not found.complete and [each.variant for each in found.trials] == ["a", "b"]


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "r.json").open("wb") as file:
        file.truncate(LARGEST_FILE_MIB * 2**20 + 1)
    assert "larger than the limit" in refusal(tmp_path / "r.json")


def test_the_commands_exit_2_on_a_bad_file(cli):
    save(cli.folder / "good.json", result(trial()))
    save(cli.folder / "zero.json", result(trial(control=0)))
    assert "zero.json: trials[0].control.samples_ms[0]" in cli.refusal("compare", "zero.json", "good.json")
    assert "absent.json: no such file" in cli.refusal("report", "absent.json")


@pytest.mark.parametrize("tool", FOREIGN)
def test_another_tool_s_json_is_named(reference, tool):
    files = list((reference / "foreign-results" / tool).glob("*.json"))
    assert files
    for file in files:
        assert f"is a {FOREIGN[tool]} result" in refusal(file)


def test_a_comparison_is_not_a_side_of_another():
    with pytest.raises(InputError, match="is the output of `qsabench compare` or `qsabench gate`"):
        read_result(STORED / "comparison-1.json")


def test_the_reference_result_loads_as_it_is(reference):
    file = reference / "m5pro_first_block.json"
    found, stored = read_result(str(file)), json.loads(file.read_bytes())
    assert len({each.id for each in found.trials}) == 66
    assert_contains(json.loads(to_bytes(found)), stored)


def test_the_manual_names_every_field():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/results.md").read_text(encoding="utf-8")))
    records = [Result, Environment, Inputs, JobSelection, Settings, Trial, Arm, Worst]
    records += [Comparison, Row, Figures, ArmChange]
    assert {field for record in records for field in record.model_fields} <= named
