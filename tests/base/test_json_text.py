"""The limits that every kind of JSON file shares."""

import json
import tracemalloc

import pytest

from qsabench import InputError, read_result, read_table
from qsabench.base.json_text import LIMITS, parse_json
from qsabench.jobs.golden.read import read_records
from qsabench.result.read import LARGEST_FILE_MIB
from qsabench.result.schema import MOST_TRIALS
from qsabench.result.write import to_bytes
from tests.result.made import result, save, trial

MOST_LISTS = LIMITS["lists and objects"][1]


@pytest.mark.parametrize(
    ("read", "start", "lines"),
    [
        (read_result, '{"trials":[],', 1),
        (read_result, '{\n"format":"qsabench/1",\n"complete":false,\n"trials":[\n{', 1),
        (read_table, "{", 1),
        (read_records, '{"kernel":"a",', 10),
    ],
    ids=["result", "torn result", "table", "golden records"],
)
def test_millions_of_empty_lists_are_refused_before_they_are_built(tmp_path, read, start, lines):
    (path := tmp_path / "a.json").write_text(
        (start + '"x":[' + "[]," * (MOST_LISTS // lines) + "0]}\n") * lines
    )
    tracemalloc.start()
    try:
        with pytest.raises(
            InputError, match=r"a\.json has more than the limit of 5,000,000 lists and objects"
        ):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 3 * path.stat().st_size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("what", "text"), [("keys", '{"a":1,"b":2,"c":3}'), ("values", "[1,2,3,4]")])
def test_keys_and_values_are_limited_too(monkeypatch, what, text):
    marks, _ = LIMITS[what]
    monkeypatch.setitem(LIMITS, what, (marks, 3))
    assert parse_json(text, "a.json", "") == json.loads(text)
    monkeypatch.setitem(LIMITS, what, (marks, 2))
    with pytest.raises(InputError, match=f"limit of 2 {what}"):
        parse_json(text, "a.json", "")


@pytest.mark.parametrize("blocks", [2, 1000])
def test_a_real_result_reaches_its_other_limits_first(tmp_path, blocks):
    one = trial("fused[rows=1,tile=8]", blocks=blocks, params={"rows": 1, "tile": 8})
    line = to_bytes(read_result(save(tmp_path / "r.json", result(one)))).decode().splitlines()[-3]
    assert json.loads(line)["id"] == one["id"]
    trials = min(MOST_TRIALS, LARGEST_FILE_MIB * 2**20 // len(line))
    for marks, limit in LIMITS.values():
        assert trials * sum(map(line.count, marks)) < limit
