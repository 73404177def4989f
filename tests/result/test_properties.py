"""Whatever a file holds, reading gives a value or a clear error, and a value renders and compares."""

import csv
import io
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from qsabench.base.errors import InputError
from qsabench.report import exports, markdown, page, terminal
from qsabench.report.of_comparison import report_of_comparison
from qsabench.report.of_result import report_of_result
from qsabench.result.compare import Rules, compare
from qsabench.result.read import read_saved
from qsabench.result.runs import read_runs
from qsabench.result.schema import Result
from qsabench.result.write import to_bytes
from tests.result.made import result, trial

STORED = Path(__file__).with_name("stored")
UNDERIVED = result(
    trial("a", blocks=1, tick_ms=1e-6, flops=1e6, params={"tile": [8, 8]}, candidate_params=["tile"]),
    trial("b", blocks=8, tick_ms=1e-6, sampling_seconds=1.0, noise=0.2),
    settings={"threshold": 1.0},
)
DOCUMENTS = [UNDERIVED, *(json.loads(path.read_bytes()) for path in sorted(STORED.glob("*.json")))]
EXAMPLES = 250

EXTREMES = st.sampled_from([0, -100.0, 5e-324, 1e-100, 1e-12, 1e12, 1e100, 1e250, 1.7e308, 10**400])
NUMBERS = EXTREMES | st.floats() | st.integers()
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text(max_size=100),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def places(value):
    """Each (container, key) of a document. Two items stand for a list of plain values."""
    if isinstance(value, dict | list):
        is_plain = isinstance(value, list) and not any(isinstance(each, dict) for each in value)
        for key in value if isinstance(value, dict) else range(len(value))[: 2 if is_plain else None]:
            yield value, key
            yield from places(value[key])


@st.composite
def edited(draw):
    """A real document with a few values removed or replaced, mostly by others of their kind."""
    document = json.loads(json.dumps(draw(st.sampled_from(DOCUMENTS))))
    for _ in range(draw(st.integers(1, 3))):
        found = list(places(document))
        container, key = found[draw(st.integers(0, 2**32)) % len(found)]
        alike = {float: EXTREMES, int: NUMBERS, str: st.text(max_size=100)}.get(type(container[key]), VALUES)
        if (edit := draw(st.sampled_from([alike, alike, alike, VALUES, None]))) is None:
            del container[key]
        else:
            container[key] = draw(edit)
    return json.dumps(document).encode()


@st.composite
def damaged(draw):
    data = json.dumps(draw(st.sampled_from(DOCUMENTS))).encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.sampled_from([1, 10**6])) :]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "file.json"


def reports_of(path, data):
    path.write_bytes(data)
    try:
        saved = read_saved(path)
    except InputError as error:
        assert str(path) in str(error)
        return []
    json.loads(to_bytes(saved), parse_constant=pytest.fail)
    if not isinstance(saved, Result):
        return [report_of_comparison(saved)]
    runs, stored = read_runs(path), read_runs(STORED / "result-1.json")
    pairs = [(runs, runs), (runs, stored), (stored, runs)]
    comparisons = [compare(base, head, Rules(gate=True, absolute=5)) for base, head in pairs]
    for comparison in comparisons:
        json.loads(to_bytes(comparison), parse_constant=pytest.fail)
    return [report_of_result(saved), *map(report_of_comparison, comparisons)]


@settings(max_examples=EXAMPLES)
@given(
    st.one_of(edited(), edited(), edited(), damaged(), VALUES.map(lambda value: json.dumps(value).encode()))
)
def test_any_file_is_refused_or_renders(path, data):
    for report in reports_of(path, data):
        count = len(list(report.rows()))
        assert max(map(cell_len, terminal.render(report).plain.split("\n"))) <= terminal.WIDTH
        assert markdown.render(report).encode()
        assert len(list(csv.DictReader(io.StringIO(exports.to_csv(report))))) == count
        assert len(ElementTree.fromstring(exports.to_junit(report)).findall(".//testcase")) >= count
        assert all(entry["value"] > 0 for entry in json.loads(exports.to_action(report)))


@settings(max_examples=EXAMPLES // 20)
@given(edited())
def test_any_result_makes_a_page(path, data):
    for report in reports_of(path, data)[:1]:
        assert page.render(report).rstrip().endswith("</html>")
