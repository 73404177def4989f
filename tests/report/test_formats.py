"""Markdown, CSV, JUnit and the action list, each read back by a parser."""

import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from qsabench.cli.options import Format
from qsabench.cli.output import show
from qsabench.report import exports, markdown
from qsabench.result.read import read_result
from tests.report.awkward import NAMES
from tests.result.made import result, save, trial, untimed

OWN_TAGS = {"p", "strong", "code", "sub", "details", "summary", "pre", "ul", "li"}
OWN_TAGS |= {"table", "thead", "tbody", "tr", "th", "td"}
MIXED = result(trial(), untimed("raises"), untimed("wrong", "mismatch"), untimed("later", "skipped"))


def rendered(text):
    return ElementTree.fromstring(
        f"<div>{MarkdownIt().enable(['table', 'strikethrough']).render(text)}</div>"
    )


def test_markdown_has_the_hardware_the_table_and_folded_details(report_of):
    page = rendered(markdown.render(report_of(MIXED)))
    assert page[1].text == "Card A (CUDA) · MLX 0.32.4 · wall clock"
    cells = ["".join(cell.itertext()) for cell in page.find("table/tbody/tr")]
    assert (cells[0], cells[1], cells[-2:]) == ("op/fused", "2.00 ms", ["faster", "equal"])
    assert page.find("details/pre").text == "TypeError: no"
    assert "versions.mlx: 0.32.4" in [item.text for item in page.findall("details/ul/li")]


def test_markdown_keeps_users_text_as_text(awkward):
    text = markdown.render(awkward)
    page = rendered(text)
    assert {element.tag for element in page.iter()} - {"div"} <= OWN_TAGS
    assert page[1].tag == "p" and page[1].text.startswith("- <u>card</u>")
    names = ["".join(row[0].itertext()) for row in page.findall("table/tbody/tr")]
    assert names[:-1] == [f"=op/{name}" for name in NAMES] and len(names) == len(NAMES) + 1
    assert "</pre></details><script>x</script>" in page.find("details/pre").text
    assert "@someone" not in re.sub(r"<pre>.*?</pre>", "", text, flags=re.DOTALL)


def test_a_summary_that_is_too_long_keeps_the_failures(report_of):
    trials = [trial(f"v{n}", blocks=1, group=f"g{n // 20}") for n in range(400)]
    text = markdown.render_within(report_of(result(*trials, untimed("broken"))), 20_000)
    assert len(text.encode()) <= 20_000 and "left out" in text
    assert "op/broken" in "".join(rendered(text).find("table").itertext())


def test_the_step_summary_is_appended_to_whatever_the_format(tmp_path, monkeypatch, capfd):
    saved, summary = read_result(save(tmp_path / "r.json", result(trial()))), tmp_path / "summary.md"
    summary.write_text("earlier\n\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    for output in Format:
        show(saved, output)
    text = summary.read_text(encoding="utf-8")
    assert text.startswith("earlier") and len(rendered(text).findall("table")) == len(Format)

    capfd.readouterr()
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "absent/summary.md"))
    show(saved, Format.JSON)
    out, err = capfd.readouterr()
    assert json.loads(out)["trials"] and "GITHUB_STEP_SUMMARY" in err


def test_csv_has_every_trial_with_exact_numbers(report_of):
    rows = list(
        csv.DictReader(
            io.StringIO(exports.to_csv(report_of(result(trial("a", 1, 2, noise=0), untimed("b")))))
        )
    )
    assert [row["status"] for row in rows] == ["ok", "error"]
    assert (float(rows[0]["speedup"]), float(rows[0]["reduction_pct"])) == (pytest.approx(0.5), -100)


def test_csv_has_no_formula(awkward):
    header, *rows = csv.reader(io.StringIO(exports.to_csv(awkward)))
    assert [len(row) for row in rows] == [len(header)] * (len(NAMES) + 1)
    assert rows[0][0] == f"'=op/{NAMES[0]}"
    assert not any(cell.startswith(("=", "@", "+")) for row in rows for cell in row)


def test_junit_counts_each_outcome_and_an_incomplete_run(report_of):
    suite = ElementTree.fromstring(exports.to_junit(report_of(MIXED | {"complete": False})))[0]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "2", "1", "1"]
    assert [case[0].tag for case in suite] == ["system-out", "error", "failure", "skipped", "failure"]


def test_junit_keeps_users_text_as_text(awkward):
    *cases, broken = ElementTree.fromstring(exports.to_junit(awkward)).iter("testcase")
    assert [case.get("name") for case in cases] == [f"=op/{name}" for name in NAMES]
    assert "<script>x</script> ]]>" in broken[0].text


def test_the_action_list_has_each_timed_trial(awkward):
    entries = json.loads(exports.to_action(awkward))
    assert [(each["name"], each["unit"]) for each in entries] == [(f"=op/{name}", "ms") for name in NAMES]
    assert [each["value"] for each in entries] == pytest.approx([1] * len(NAMES), abs=0.01)
