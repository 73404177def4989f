"""The records from an Apple GPU."""

import json

import mlx.core as mx
import pytest

from qsabench.jobs.golden.check import check
from qsabench.jobs.progress import Progress
from tests.golden.samples import load, save

FILES = {"qsa_indexer_commit": (26, 132), "qsa_eager_graph": (96, 134), "qsa_indexer_prefix": (252, 543)}


@pytest.fixture
def commit(reference):
    return load(reference / "qsa_indexer_commit.jsonl")[:4]


@pytest.mark.parametrize("name", FILES)
def test_every_field_and_every_portable_hash_matches(reference, name):
    portable = json.loads((reference / "qsa_portable_hashes.json").read_text())
    # The portable hashes are those that a CPU reproduces. Another GPU has its own TF32, sine and cosine.
    with mx.stream(mx.cpu):
        verdicts = check(reference / f"{name}.jsonl", Progress()).verdicts
    assert [(each.kernel, each.differences) for each in verdicts if not each.fields_match] == []
    wanted = [
        (each.kernel, array, same)
        for each in verdicts
        for array, same, known in zip(each.names, each.hashes_match, portable[each.kernel], strict=True)
        if known
    ]
    assert (len(verdicts), len(wanted)) == FILES[name]
    assert [entry for entry in wanted if not entry[2]] == []


def test_a_page_saved_from_the_web_passes_with_no_compiler(cli, commit):
    lines = ["<html>", "", *(json.dumps(record) for record in reversed(commit)), "</html>"]
    (cli.folder / "page.jsonl").write_text("\r\n".join(lines), encoding="utf-16")
    shown = cli("golden", "check", "page.jsonl", env={"PATH": "/none"}).stdout
    assert "2 stray lines" in shown and "another device" in shown and "Passed: 4 of 4" in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_changed_hash_shape_or_counter_is_a_finding_that_names_its_record(cli, commit):
    commit[1]["sha256"][1] = "0" * 64
    commit[2]["shapes"][0][1] += 1
    commit[3]["report"]["modes"]["blocks"] = True
    path = save(cli.folder / "changed.jsonl", commit)
    records = cli.json("golden", "check", path, code=1)["records"]
    assert [each["kernel"] for each in records] == [each["kernel"] for each in commit]
    assert [each["fields_match"] for each in records] == [True, True, False, False]
    assert [all(each["hashes_match"]) for each in records] == [True, False, True, True]
    assert records[1]["hashes_match"] == [True, False, True, True]
    shown = " ".join(cli("golden", "check", path, code=1).stdout.split())
    assert "qsa_indexer_commit_q0_s1 ok 3/4 mismatch" in shown and "q0_s1 Other bits in pooled." in shown
    assert "qsa_indexer_commit_q0_s2 DIFFER 6/6" in shown and "shapes[0][1]: recorded 9, found 8" in shown
    assert "report.modes.blocks: recorded true, found 1" in shown


@pytest.mark.parametrize("change", [list.pop, lambda hashes: hashes.append("0" * 64)])
def test_a_hash_too_few_or_too_many_fails(tmp_path, commit, change):
    change(commit[3]["sha256"])
    verdicts = check(save(tmp_path / "r.jsonl", commit), Progress()).verdicts
    assert [each.passed for each in verdicts] == [True, True, True, False]


def test_expected_values_have_no_say_in_the_outputs(tmp_path, reference):
    records = load(reference / "qsa_indexer_prefix.jsonl")[:3]
    wrong = {"pos": 77, "offset": 77, "pooled_len": 77, "lane": "dense", "names": [], "shapes": []}
    verdicts = check(save(tmp_path / "r.jsonl", [each | wrong for each in records]), Progress()).verdicts
    for verdict in verdicts:
        assert all(verdict.hashes_match)
        assert {each.field for each in verdict.differences} == wrong.keys()


def test_files_can_be_joined(tmp_path, reference, commit):
    eager = load(reference / "qsa_eager_graph.jsonl")[:2]
    assert check(save(tmp_path / "r.jsonl", commit + eager + commit), Progress()).passed
