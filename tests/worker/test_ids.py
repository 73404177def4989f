"""Ids are short, distinct and the same in every process."""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.result.ids import shortened
from qsabench.worker.grid import points_of
from qsabench.worker.tree import Tree

Flag = Enum("Flag", "Z A M")


class Layout:
    pass


@dataclass
class Config:
    activation: object


def points(settings=None, **axes):
    return points_of(qsabench.benchmark("b", **axes)(lambda **_: None), "cpu", settings or {})[0]


def ids(settings=None, **axes):
    return [point.blank_trial("v", {}).id.removeprefix("b/v") for point in points(settings, **axes)]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (mx.float16, "float16"),
        (np.tanh, "tanh"),
        (lambda x: x, "<lambda>"),
        ((64, 128), "64x128"),
        ("kernel at 0x10", "kernel at 0x10"),
        ({8, 16}, "{8, 16}"),
        (Config(4), "Config(activation=4)"),
        ("x" * 150, "x" * 150),
        (Layout(), "Layout"),
        (partial(np.round, 2, decimals=1), "round(2,decimals=1)"),
        (Config(points), "Config(activation=<function points>)"),
        (set("dbca"), "{a, b, c, d}"),
        (Config(set("dbca")), "Config(activation={'a', 'b', 'c', 'd'})"),
        (
            Config({(each, 1) for each in "dbca"}),
            "Config(activation={('a', 1), ('b', 1), ('c', 1), ('d', 1)})",
        ),
        (Config({Flag.Z, Flag.A, Flag.M}), "Config(activation={<Flag.A: 2>, <Flag.M: 3>, <Flag.Z: 1>})"),
        (np.random.default_rng(0), "Generator(PCG64)"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_value_s_text(value, text):
    assert ids(p=[value]) == [f"[p={text}]"]


def test_only_values_that_would_share_an_id_are_numbered():
    first, second = Layout(), Layout()
    assert ids(p=[first, second], n=[1]) == ["[p=Layout#1,n=1]", "[p=Layout#2,n=1]"]
    assert points({"p": "Layout#2"}, p=[first, second])[0].params == {"p": second}
    assert ids(cases=[{"p": first, "n": 1}, {"p": second, "n": 2}]) == ["[p=Layout,n=1]", "[p=Layout,n=2]"]
    assert ids(p=[1000, int("1000")]) == ["[p=1000]"] * 2


def test_candidates_are_told_apart_too():
    entries = [qsabench.Candidate(int, params={"f": lambda: 1}) for _ in range(2)]
    trials = points()[0].blank_trials(qsabench.Case(control=int, candidates={"v": entries}))
    assert [trial.id for trial, _ in trials] == ["b/v[f=<lambda>#1]", "b/v[f=<lambda>#2]"]


def test_a_set_of_names_has_one_order():
    assert ids(p=set("dbca")) == [f"[p={name}]" for name in "abcd"]


def test_long_ids_become_short_and_stay_distinct():
    found = ids(p=[list(range(9000)), list(range(9001))], n=[4])
    assert len(set(found)) == 2 and all(len(each) < 30 and each.endswith(",n=4]") for each in found)
    many = ids(**{f"axis_{number}": [1] for number in range(30)}, last=[1, 2])
    assert len(set(many)) == 2 and all(shortened(f"b/v{each}") == f"b/v{each}" for each in many)


def test_paths_with_one_last_name_stay_distinct():
    assert ids({"p": ["/a/b/x.npy", "/a/c/x.npy"]}, p=["x"]) == ["[p=.../x.npy#1]", "[p=.../x.npy#2]"]


def test_a_path_in_the_export_has_the_checkout_s_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (point,) = points(p=[Path("/scratch/base/project/a.npy")])
    moved = point.as_in(Tree("/scratch/base/project", str(tmp_path / "project"), str(tmp_path / "project")))
    assert moved.shown == {"p": "./project/a.npy"} and moved.params == point.params
