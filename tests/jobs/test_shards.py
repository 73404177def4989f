"""Splitting a run and joining it again."""

from pathlib import Path

import pytest

from qsabench import InputError, read_result
from qsabench.cli.options import parse_shard
from qsabench.jobs.select import in_shard
from qsabench.result.merge import merge
from tests.conftest import Cli
from tests.jobs.helpers import QUICK, STEPS, started

IDS = [f"steps/abs[n={n}]" for n in range(4)]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("shards"))
    cli.write("bench.py", STEPS)
    for index in (1, 2, 3):
        cli("run", "bench.py", *QUICK, "--shard", f"{index}/3", "--out", f"{index}.json")
    return cli


@pytest.fixture
def parts(sharded):
    return {Path(f"{index}.json"): read_result(sharded.folder / f"{index}.json") for index in (1, 2, 3)}


def test_shards_join_in_the_order_of_the_plan(sharded):
    assert sorted(started(sharded.folder)) == [0, 1, 2, 3]
    merged = sharded.json("merge", "3.json", "1.json", "2.json", "--out", "all.json")
    assert [trial["id"] for trial in merged["trials"]] == IDS
    assert merged["complete"] and merged["shard"] is None and "--shard" not in merged["command"]


def test_list_shows_a_shard(sharded):
    assert sharded("list", "bench.py", "--shard", "1/3").stdout.split() == [IDS[0], IDS[3]]


def test_a_gap_is_named_and_can_be_filled_later(sharded):
    stderr = sharded("merge", "1.json", "3.json", "--out", "gap.json", code=1).stderr
    assert "Missing: shard 2/3" in stderr and f"Missing: {IDS[1]}" in stderr
    assert not read_result(sharded.folder / "gap.json").complete
    assert sharded.json("merge", "gap.json", "2.json", "--out", "gap.json")["complete"]


def test_an_interrupted_shard_is_a_gap(parts):
    first = parts[Path("1.json")]
    parts[Path("1.json")] = first.model_copy(update={"trials": first.trials[:1], "complete": False})
    merged, missing = merge(parts)
    assert (merged.complete, missing) == (False, [IDS[3]])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda part: {"sources": part.sources | {"bench": "other"}}, "the code of bench"),
        (lambda part: {"settings": part.settings.model_copy(update={"cache": "cold"})}, "settings.cache"),
        (lambda part: {"inputs": part.inputs.model_copy(update={"sha256": "other"})}, "inputs.sha256"),
        (lambda part: {"planned": IDS[:3]}, "trials"),
        (lambda part: {"planned": []}, "does not list the trials"),
    ],
)
def test_parts_of_another_run_are_refused(parts, change, named):
    part = parts[Path("2.json")]
    with pytest.raises(InputError, match=f"2.json.*{named}"):
        merge(parts | {Path("2.json"): part.model_copy(update=change(part))})


def test_a_shard_given_twice_is_refused(parts):
    with pytest.raises(InputError, match=r"2\.json and copy\.json both have"):
        merge(parts | {Path("copy.json"): parts[Path("2.json")]})


@pytest.mark.parametrize("count", [1, 3, 7, 20])
def test_every_trial_is_in_one_shard(count):
    shards = [in_shard(list(range(7)), (index + 1, count)) for index in range(count)]
    assert sorted(trial for shard in shards for trial in shard) == list(range(7))


@pytest.mark.parametrize("text", ["0/3", "4/3", "1", "1/0", "-1/2", "a/b"])
def test_a_bad_shard_is_refused(text):
    with pytest.raises(InputError, match="I/N"):
        parse_shard(text)
