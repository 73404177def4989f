import hashlib
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from qsabench.jobs.flags import Flags
from qsabench.jobs.golden.hashing import exact_digest
from qsabench.jobs.golden.source import describe_source, public_settings
from qsabench.worker.job import Job
from tests.conftest import PATIENCE
from tests.golden.samples import load, save

BENCHMARK = """
    import mlx.core as mx
    import qsabench

    @qsabench.benchmark(rows=[1, 4])
    def double(rows):
        return qsabench.Case(
            inputs=lambda: (mx.random.normal((rows, 8)),),
            control=lambda x: x * 2,
            candidates={
                "sum": lambda x: {"y": x + x, "tag": "a"},
                "[noisy]\\x1b[2J": lambda x: x + mx.random.normal(x.shape),
            },
        )
"""
FAULTY = """
    import itertools, os, time
    import mlx.core as mx
    import qsabench

    def skip(x):
        raise qsabench.Skip("needs a GPU")

    @qsabench.benchmark()
    def faulty():
        calls = itertools.count()
        return qsabench.Case(
            inputs=(mx.ones(4),),
            control=lambda x: x + next(calls),
            candidates={
                "crash": lambda x: os.abort(),
                "hang": lambda x: time.sleep(60),
                "varies": lambda x: x + next(calls),
                "skip": skip,
                "fine": lambda x: x * int(os.environ["QSABENCH_GOLDEN"]),
            },
        )
"""


def test_records_survive_a_move_and_catch_each_kind_of_change(cli):
    cli.write("project/bench.py", BENCHMARK)
    arguments = ["--out", "project/golden/r.jsonl", "--seed", 5, "--set", "rows=[2, 3]"]
    cli("golden", "record", cli.folder / "project/bench.py", *arguments)
    project = (cli.folder / "project").rename(cli.folder / "moved")
    path, records = project / "golden/r.jsonl", load(project / "golden/r.jsonl")
    assert str(cli.folder) not in path.read_text()
    assert [records[0][key] for key in ("format", "kernel", "shapes", "dtypes")] == [
        "qsabench-golden/1",
        "double/sum[rows=2]",
        [[2, 8]],
        ["float32"],
    ]
    # A trial's bits do not depend on which others are checked, or in what order.
    shown = cli("golden", "check", save(path, records[:0:-1]), cwd="/").stdout
    assert "Passed: 3 of 3" in shown and "[noisy]\\x1b[2J" in shown and "another device" not in shown
    assert "Not checked, for want of a record: double/sum[rows=2]." in shown

    edited = BENCHMARK.replace("x + x", "x + x * 1.0000002").replace('"a"', '"b"').replace("x * 2", "x * 3")
    cli.write("moved/bench.py", edited.replace("[noisy]", "renamed"))
    checked = cli.json("golden", "check", save(path, records[:2]), code=1)
    changed, gone = checked["records"]
    assert changed["hashes_match"] == [False]
    assert [each["field"] for each in changed["differences"]] == ["constants", "control"]
    assert len(checked["unrecorded"]) == 3 and "double/sum[rows=2]" not in checked["unrecorded"]
    assert not gone["fields_match"] and gone["error"].startswith("missing")


def test_a_stored_file_of_format_1_still_passes(cli, pytestconfig):
    """It was written by `golden record`, and stands for users' files: never record it again."""
    checked = cli.json("golden", "check", pytestconfig.rootpath / "tests/golden/stored/format-1.jsonl")
    assert [(each["kernel"], each["fields_match"], each["hashes_match"]) for each in checked["records"]] == [
        (f"double/sum[rows={rows}]", True, [True, True]) for rows in (1, 3)
    ]
    assert checked["unrecorded"] == []


def test_a_stored_record_of_mixed_numbers_still_passes(cli, pytestconfig):
    (checked,) = cli.json("golden", "check", pytestconfig.rootpath / "tests/golden/stored/scalars.jsonl")[
        "records"
    ]
    assert (checked["fields_match"], checked["hashes_match"]) == (True, [True])


def test_a_fault_costs_one_record(cli):
    cli.write("bench.py", FAULTY)
    shown = cli("golden", "record", "bench.py", "--out", "r.jsonl", "--timeout", 5 * PATIENCE, code=1).stdout
    for word in ("SIGABRT", "timed out", "other bits", "needs a GPU", "Saved 1 record "):
        assert word in shown
    (record,) = load(cli.folder / "r.jsonl")
    assert record["sha256"] == [hashlib.sha256(np.ones(4, "<f4")).hexdigest()]
    assert record["control"] is None

    # A copy elsewhere finds the benchmark in the working folder.
    others = [record | {"kernel": f"faulty/{name}"} for name in ("crash", "skip")]
    (cli.folder / "copy").mkdir()
    path = save(cli.folder / "copy/r.jsonl", [*others, record | {"device": "Apple M5 (metal)"}])
    checked = cli.json("golden", "check", path, code=1)
    assert [each["fields_match"] for each in checked["records"]] == [False, False, True]
    assert checked["other_devices"] == ["Apple M5 (metal)"] and "another device" in checked["notes"][0]


def test_nothing_is_replaced_when_there_is_nothing_to_write(cli):
    cli.write("bench.py", FAULTY)
    records = (Path(__file__).with_name("stored") / "format-1.jsonl").read_text()
    earlier = cli.write("r.jsonl", records)
    assert "skipped" in cli.refusal("golden", "record", "bench.py", "--out", earlier, "--variant", "skip")
    assert "is an input" in cli.refusal("golden", "record", "bench.py", "--out", "bench.py")
    assert "is a folder" in cli.refusal("golden", "record", "bench.py", "--out", ".")
    assert earlier.read_text() == records


def test_a_built_in_scenario_with_a_capture_file(cli, pytestconfig):
    (cli.folder / "a").mkdir()
    (cli.folder / "a/c.safetensors").symlink_to(pytestconfig.rootpath / "qsabench/capture/sample.safetensors")
    flags = ["--capture", "a/c.safetensors", "--filter", "*/q", "--out", "a/r"]
    # Fusing the control would take the C++ compiler longer than all the rest.
    env = {"MLX_DISABLE_COMPILE": "1"}
    cli("golden", "record", "attention", *flags, env=env)
    (cli.folder / "a").rename(cli.folder / "b")
    assert load(cli.folder / "b/r")[0]["source"]["capture"] == "./c.safetensors"
    assert cli.json("golden", "check", "b/r", env=env)["passed"]


def test_the_home_folder_is_not_named(tmp_path, monkeypatch):
    home = tmp_path / "home"
    monkeypatch.setenv("HOME", str(home))
    job = Job(target=str(home / "project/bench.py"), suite="bench.py")
    flags = Flags(capture="/home/other/c.npz")
    job = job.model_copy(update={"params": {"weights": f"{home}/w.bin", "rows": 4}})
    sets = public_settings([f"weights={home}/w.bin", "rows=4"], job, [])
    source = describe_source(job, flags, sets, tmp_path / "out/r.jsonl")
    assert (source.target, source.capture) == ("./bench.py", "./c.npz")
    assert source.set == ["weights=<not recorded>", "rows=4"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (mx.array([2**30]), mx.array([2**30 + 1])),
        (np.array([1.0]), np.array([1.0 + 2**-40])),
        (mx.array([0.0], mx.bfloat16), mx.array([-0.0], mx.bfloat16)),
        (np.array([1 + 1j]), np.array([1 + 2j])),
    ],
)
def test_a_digest_loses_no_bit(a, b):
    assert exact_digest(a) != exact_digest(b)


def test_a_digest_does_not_depend_on_the_layout():
    x = np.arange(600_000, dtype=np.int32).reshape(600, 1000)
    assert exact_digest(mx.array(x).T) == exact_digest(x.T.astype(">i4")) == exact_digest(x.T.copy())
