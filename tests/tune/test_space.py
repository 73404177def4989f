import json

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.case.case import resolve


def test_configs_are_combined_and_given_as_a_table_holds_them():
    space = qsabench.Space(print, configs=[{"tile": (1, 2)}, {"tile": [1, 2]}, {"tile": (3, 4)}], walk=[0, 8])
    assert space.configs == [{"tile": tile, "walk": walk} for tile in ([1, 2], [3, 4]) for walk in (0, 8)]


def test_a_config_is_built_once_for_all_cases_even_if_that_fails():
    built = []

    def build(config):
        built.append(config["n"])
        if config["n"] == 2:
            raise qsabench.Skip("too large")
        return qsabench.Deferred(lambda x: mx.abs)

    for _ in range(3):
        good, bad = (
            entry for _, entry in qsabench.Case(control=abs, space=qsabench.Space(build, n=[1, 2])).entries()
        )
        assert resolve(good, [0]).fn is mx.abs
        with pytest.raises(qsabench.Skip, match="too large"):
            resolve(bad, [0])
    assert built == [1, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs configs"),
        ({"n": []}, "needs configs"),
        ({"n": 4}, r"such as \[4\]"),
        ({"n": [mx.float16]}, "only numbers"),
    ],
)
def test_a_bad_space_is_explained(arguments, message):
    with pytest.raises(TypeError, match=message):
        qsabench.Space(print, **arguments)


def test_a_huge_space_is_refused_before_it_is_made():
    with pytest.raises(qsabench.InputError, match="limit of 10,000"):
        qsabench.Space(print, a=range(10**12), b=range(10**6))


def test_numpy_numbers_become_plain_ones():
    assert json.dumps(qsabench.Space(print, n=np.arange(2)).configs) == '[{"n": 0}, {"n": 1}]'
