"""The Metal `silu_mul_fp8`, and faults planted in it that the checks must catch."""

from functools import partial

import mlx.core as mx
import pytest

from qsabench.kernels import probe
from qsabench.kernels.silu_mul_fp8 import metal, tiling
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, space
from tests.kernels.silu_cases import CONFIGS, DTYPES, SCALE, SHAPES, assert_close, every_value, operands
from tests.metal_emulation import EmulationError, emulate, emulated_and_on_device, exported, precompile

BANDS = CONFIGS["bands of tokens"]
RAGGED = operands((19, 200), mx.bfloat16)

WRONG_ANSWERS = {
    "no middle rounding": ("const T product = static_cast<T>", "const float product = static_cast<float>"),
    "ties away from zero": ("0x7ffffu + (rebased >> 20 & 1u)", "0x80000u"),
    "short last band": ("metal::min(firsts - start, band)", "band"),
    "halves swapped": ("(gates[i], ups[i], factor)", "(ups[i], gates[i], factor)"),
}


def launch(x, config, scale=SCALE):
    return metal.bind(x, config)(x, scale)


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    configs = [*CONFIGS.values(), *space("metal")]
    calls = [partial(launch, RAGGED, config) for config in configs]
    calls += [partial(launch, operands((1,), mx.bfloat16), config) for config in CONFIGS.values()]
    precompile([*calls, partial(launch, RAGGED.astype(mx.float16), DEFAULT)])


@emulated_and_on_device
@pytest.mark.parametrize("name", CONFIGS)
def test_matches_the_reference(run, name):
    for shape in SHAPES:
        x = operands(shape, mx.bfloat16, name)
        assert_close(run(partial(launch, x, CONFIGS[name])), x)


@emulated_and_on_device
def test_the_whole_space_passes_the_probe(run):
    assert run(lambda: {metal.probe(config, mx.bfloat16) for config in space("metal")}) == {None}


@emulated_and_on_device
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("partner", "as_gate"), [(1.3, True), (1.3, False), (0.0, False)])
def test_every_value(run, dtype, partner, as_gate):
    x = every_value(dtype, partner, as_gate)
    assert_close(run(partial(launch, x, DEFAULT, mx.array([0.5]))), x, 0.5)


@emulated_and_on_device
def test_a_large_input_takes_several_launches(run, monkeypatch):
    monkeypatch.setattr(tiling, "MOST_ELEMENTS", 1000)
    assert_close(run(partial(launch, RAGGED, DEFAULT)), RAGGED)


def test_one_source_serves_every_shape():
    assert (
        len(set(exported(lambda: [launch(operands(shape, mx.float16), BANDS) for shape in SHAPES[:3]]))) == 1
    )


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_fault_changes_the_answer(name):
    # A power of two leaves ties as ties.
    codes = emulate(partial(launch, RAGGED, BANDS, 0.5), WRONG_ANSWERS[name])
    with pytest.raises(AssertionError):
        assert_close(codes, RAGGED, 0.5)


def test_a_missing_edge_test_is_an_error():
    with pytest.raises(EmulationError, match="heap-buffer-overflow"):
        emulate(partial(launch, RAGGED, BANDS), ("token >= tokens || ", ""))


def test_probe_notices_unwritten_output():
    fault = ("column >= width", "column >= width - 1")
    assert emulate(partial(metal.probe, DEFAULT, mx.bfloat16), fault) == probe.WRONG_VALUES
