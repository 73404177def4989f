import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qsabench.base.errors import InputError
from qsabench.jobs.golden.check import check
from qsabench.jobs.golden.read import read_records
from qsabench.jobs.progress import Progress
from qsabench.report import terminal
from qsabench.report.formats import ReportFormat
from qsabench.report.of_golden import report_of_check
from tests.golden.samples import COMMIT, EAGER, PREFIX, TRIAL, save

JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.integers(2**17) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=6), inner, max_size=3),
    max_leaves=4,
)
DTYPES = st.sampled_from(["bfloat16", "float16", "float32"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "r.jsonl"


def shown_or_refused(path):
    try:
        checked = check(path, Progress())
    except InputError as error:
        assert str(path) in str(error)
        return
    report = report_of_check(checked, path)
    lines = terminal.render(report).split()
    assert all(line.cell_len <= 80 and "\x1b" not in line.plain for line in lines)
    assert json.loads(report.saved)["records"]
    assert all(ReportFormat(name).renderer()(report) for name in ("markdown", "csv", "junit"))


@given(st.binary(max_size=60) | st.text(max_size=60).map(lambda text: ("{" + text).encode()))
def test_any_bytes_give_verdicts_or_a_clear_error(path, data):
    path.write_bytes(data)
    shown_or_refused(path)


@settings(max_examples=400)
@given(st.sampled_from([EAGER, PREFIX, COMMIT, TRIAL]), st.data())
def test_any_value_in_any_field_gives_verdicts_or_a_clear_error(path, record, data):
    record, field = dict(record), data.draw(st.sampled_from(sorted(record)))
    del record[field]
    shown_or_refused(save(path, [record | data.draw(st.dictionaries(st.just(field), JSON))]))


@given(
    st.fixed_dictionaries(
        {"dtype": DTYPES, "rows": st.integers(1, 5), "pos": st.integers(0, 9), "ratio": st.integers(1, 9)}
        | {"topk": st.integers(1, 4), "tile": st.integers(0, 3)}
        | {name: st.booleans() for name in ("tf32", "large", "flash", "decode", "gather")}
    )
)
def test_any_small_selection_is_replayed(path, inputs):
    assert check(save(path, [EAGER | inputs]), Progress()).verdicts[0].error is None


@pytest.mark.parametrize("kind", ["dense", "supplied", "promoted", "q4", "q8"])
@pytest.mark.parametrize(("dtype", "dim", "rot"), [("float16", 96, 48), ("float32", 7, 0)])
def test_other_profiles_are_replayed(path, kind, dtype, dim, rot):
    first = PREFIX | {"kind": kind, "dtype": dtype, "dim": dim, "rot": rot, "rows": 2050}
    shapes = [[1, 2304, dim], [1, 1024, dim], [1, 1, dim, 1024], [3, 2052], [3, 2052]]
    second = first | {"step": 1, "rows": 3, "pos": 2050, "offset": 2050, "pooled_len": 513}
    second |= {"lane": "gather_rows", "shapes": shapes, "sha256": ["0" * 64] * 5}
    second |= {"names": ["raw", "pooled", "mirror", "indices", "valid"]}
    assert check(save(path, [first, second]), Progress()).verdicts[1].differences == []


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (EAGER | {"rows": 10**9}, "rows should be less than or equal to 4096"),
        (EAGER | {"rows": 4096, "pos": 100_000}, "rows is 4,096 .* limits"),
        (EAGER | {"ratio": 0}, "ratio should be"),
        (EAGER | {"dtype": "int8"}, "dtype should be 'bfloat16'"),
        (EAGER | {"sha256": ["abc"]}, r"sha256\[0\]: should be a SHA-256"),
        ({key: value for key, value in EAGER.items() if key != "topk"}, "topk is missing"),
        (PREFIX | {"step": 2}, "step 1 of the run of prefix is missing"),
        (PREFIX | {"step": 1, "dim": 64}, "dim differs from that of step 0, on line 1"),
        (PREFIX | {"rot": 98}, "rot should be at most dim"),
        (COMMIT | {"rows": 2}, "rows should be 1"),
        (TRIAL | {"format": "qsabench-golden/2"}, "format is 'qsabench-golden/2'"),
        (TRIAL, "source.target is ./gone.py.* --target"),
        ({"kernel": "x"}, "format is missing"),
    ],
)
def test_a_bad_record_is_named_by_file_line_and_field(path, record, message):
    with pytest.raises(InputError, match=f"r.jsonl, line 2: {message}"):
        check(save(path, [PREFIX, record]), Progress())


def test_a_run_cannot_grow_past_the_limit(path):
    records = [PREFIX | {"step": step, "rows": 4096} for step in range(2)]
    with pytest.raises(InputError, match=r"line 2: rows .* limits"):
        check(save(path, records), Progress())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("<html>\n", "has no records"),
        (json.dumps(EAGER)[:-9], "line 1 is not valid JSON"),
        ('{"a":' * 100_000, "line 1 is not valid JSON .recursion limit"),
        ('{"a":' + "9" * 5000 + "}", "line 1 is not valid JSON .number out of range"),
    ],
    ids=["empty", "page", "cut", "deep", "long"],
)
def test_a_bad_file_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        read_records(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_stray_lines_are_counted_in_any_encoding(path, encoding):
    record = json.dumps(EAGER | {"kernel": "a\u2028b"}, ensure_ascii=False)
    path.write_bytes(f"Raw file\r\n\r\n  {record}\r\n[1]\r\n".encode(encoding))
    file = read_records(path)
    assert ([(each.line, each.kernel) for each in file.records], file.stray_lines) == ([(3, "a\u2028b")], 2)


def test_no_part_of_a_record_is_a_stray_line(path):
    record = json.dumps(EAGER)
    for damaged in (*(record[start:] for start in range(1, len(record), 7)), f"x{record}", "}", "\0" * 90):
        path.write_text(f"{record}\n{damaged}\n")
        with pytest.raises(InputError, match="line 2"):
            read_records(path)


def test_a_missing_file_is_exit_2(cli):
    assert "none.jsonl: no such file" in cli.refusal("golden", "check", "none.jsonl")
