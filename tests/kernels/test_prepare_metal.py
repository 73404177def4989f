"""The Metal preparation kernel against the plain version."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.capture import preparation as plain
from qsabench.kernels import probe
from qsabench.kernels.prepare import metal
from tests.metal_emulation import emulate, emulated_and_on_device, precompile
from tests.metal_emulation.cases import Prepared, floats

CASES = {
    **{variant: Prepared(variant) for variant in ("q", "k", "v", "kv", "qk", "qkv")},
    "float16": Prepared(dtype=mx.float16),
    "float32": Prepared(dtype=mx.float32),
    "whole rope": Prepared(width=64, rotated=64, heads=(4, 4)),
    "interleaved": Prepared(width=64, rotated=64, interleaved=True),
    "interleaved in part": Prepared(width=80, rotated=20, interleaved=True, dtype=mx.float32),
    "no rope": Prepared(rotated=0),
    "no norms": Prepared(norms=""),
    "one norm": Prepared(norms="k", heads=(8, 1)),
    "layout alone": Prepared(rotated=0, norms=""),
    "one token": Prepared(tokens=1),
    "odd half width": Prepared(width=70, rotated=70, dtype=mx.float16),
    "wider than a simdgroup": Prepared(tokens=5, width=576, rotated=64),
    "constant norms": Prepared(width=6, rotated=4, interleaved=True),
    "constant tables": Prepared(tokens=1, width=16, rotated=8),
    "constant operands": Prepared(tokens=1, heads=(4, 1), width=2, rotated=2),
}


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    precompile(CASES.values())


@emulated_and_on_device
@pytest.mark.parametrize("name", CASES)
def test_matches_the_control(run, name):
    CASES[name].verify(run(CASES[name]))


def test_rounds_where_the_control_does():
    case = CASES["qkv"]
    expected = plain.prepare("q", case.operands()["q"], case.preparation())
    # Only the order of the norm's sum differs, which seldom moves a 16-bit result.
    assert np.mean(floats(emulate(case)["q"]) == floats(expected)) > 0.999


@emulated_and_on_device
def test_reads_the_operands_it_is_given(run):
    case = CASES["qkv"]
    others = {name: x + 1 for name, x in case.operands().items()}
    case.verify(run(lambda: metal.fuse(others, case.preparation())(case.operands())))


@emulated_and_on_device
@pytest.mark.parametrize("name", ["qkv", "kv", "float32", "no rope", "constant operands"])
def test_probe_passes(run, name):
    case = CASES[name]
    assert run(lambda: metal.probe(case.operands(), case.preparation())) is None


@emulated_and_on_device
def test_probe_takes_a_few_tokens_of_a_long_sequence(run):
    case = replace(CASES["qkv"], tokens=300)
    rope = plain.Rope.from_angles(plain.Angles(10000.0, offset=7), case.tokens, case.rotated)
    assert run(lambda: metal.probe(case.operands(), replace(case.preparation(), rope=rope))) is None


def test_probe_notices_unwritten_output():
    case = CASES["qkv"]
    fault = ("token >= tokens ||", "token >= tokens - 1 ||")
    assert emulate(lambda: metal.probe(case.operands(), case.preparation()), fault) == probe.UNWRITTEN


def test_probe_says_what_the_kernel_does_not_take():
    assert metal.probe({"v": mx.zeros((4, 2, 7))}, plain.Preparation()) == "the head width is odd"
