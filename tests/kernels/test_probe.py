"""Comparing a kernel on a small input, and wording its failures."""

import math

import mlx.core as mx
import pytest

from qsabench.kernels import probe
from tests.metal_emulation import emulated_and_on_device, needs_apple_gpu

EXPECTED = mx.array([1.0, -2.0, 4.0])


def raising(error):
    def run():
        raise error

    return run


def build_failure(line, tile):
    return RuntimeError(
        "[metal::Device] Unable to build metal library from source\n"
        f"program_source:{line}:3: warning: unused variable 'n'\n"
        f"/System/Library/Frameworks/Impl.h:{line}:5: error: static_assert failed due to requirement "
        f"'({tile} % 48) == 0' \"M must be a multiple of 48\"\n"
        f"program_source:{line}:9: note: in instantiation of 'custom_kernel_mpp__float_{tile}'\n"
        f"program_source:{line}:1: error: no member named 'run' in 'matmul2d<{{{tile}, 128}}, scope<4>>'\n"
        f"program_source:{line + 9}:1: error: no member named 'run' in 'matmul2d<{{{tile}, -1}}, scope<4>>'\n"
    )


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ([EXPECTED], None),
        ([EXPECTED + 2e-5], None),
        ([EXPECTED + 8e-5], probe.WRONG_VALUES),
        ([mx.array([1.0, -2.0, math.inf])], probe.WRONG_VALUES),
        ([mx.array([1.0, math.nan, 4.0])], probe.UNWRITTEN),
        ([EXPECTED[None]], probe.WRONG_LAYOUT),
        ([EXPECTED.astype(mx.float16)], probe.WRONG_LAYOUT),
        ([], probe.WRONG_LAYOUT),
    ],
)
def test_compares_with_the_expected(outputs, cause):
    assert probe.check(lambda: outputs, [EXPECTED]) == cause


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
@pytest.mark.parametrize(("steps", "cause"), [(4, None), (5, probe.WRONG_VALUES)])
def test_allows_four_rounding_steps(dtype, steps, cause):
    off = EXPECTED * (1 + steps * mx.finfo(dtype).eps)
    assert probe.check(lambda: [off.astype(dtype)], [EXPECTED.astype(dtype)]) == cause


def test_compares_every_output_and_integers_exactly():
    ids = mx.array([2**30, 7])
    assert probe.check(lambda: [EXPECTED, ids], [EXPECTED, ids]) is None
    assert probe.check(lambda: [EXPECTED, ids + mx.array([1, 0])], [EXPECTED, ids]) == probe.WRONG_VALUES


def test_expected_infinities_do_not_widen_the_limit():
    masked = mx.array([-math.inf, 1.0])
    assert probe.check(lambda: [masked], [masked]) is None
    assert probe.check(lambda: [2 * masked], [masked]) == probe.WRONG_VALUES


def test_one_cause_gives_one_text():
    texts = {probe.check(raising(build_failure(*at)), [EXPECTED]) for at in [(470, 64), (512, 128)]}
    assert texts == {
        "the kernel could not be built or launched: "
        "static_assert failed \"M must be a multiple of 48\"; no member named 'run' in 'matmul2d'"
    }


@pytest.mark.parametrize(
    ("message", "summary"),
    [
        (
            "utils.h:470:10: fatal error: 'Some/Header.h' file not found\n#include",
            "'Some/Header.h' file not found",
        ),
        (
            "Unable to load kernel custom_kernel_mpp__float_64\nout of registers\n",
            "Unable to load kernel kernel out of registers",
        ),
        (
            "Thread group size (256) is greater than  the maximum (192).",
            "Thread group size is greater than the maximum.",
        ),
        ("\n".join(f"error: {letter}" for letter in "abcd"), "a; b; c"),
    ],
)
def test_summary(message, summary):
    assert probe.summarise(message) == summary


def test_a_bug_in_the_launch_is_not_blamed_on_the_device():
    with pytest.raises(TypeError):
        probe.check(raising(TypeError("a float in the grid")), [EXPECTED])


def test_noise_repeats_and_leaves_the_global_generator_alone():
    mx.random.seed(3)
    undisturbed = mx.random.normal((4,))
    mx.random.seed(3)
    assert mx.array_equal(probe.noise((5,), mx.float16, seed=1), probe.noise((5,), mx.float16, seed=1))
    assert mx.array_equal(mx.random.normal((4,)), undisturbed)


def test_prefilled_asks_for_nan():
    assert math.isnan(probe.prefilled(dict)(grid=(1, 1, 1))["init_value"])


def copy(body, count, value):
    ones = mx.ones(8, mx.int32)
    kernel = probe.prefilled(mx.fast.metal_kernel(f"copy_{len(body)}", ["x"], ["y"], body), value)
    launch = {"grid": (count, 1, 1), "threadgroup": (8, 1, 1), "output_shapes": [(8,)]}
    return probe.check(lambda: kernel(inputs=[ones], output_dtypes=[mx.int32], **launch), [ones])


@emulated_and_on_device
def test_a_skipped_element_keeps_the_fill(run):
    body = "y[thread_position_in_grid.x] = x[thread_position_in_grid.x];"
    causes = run(lambda: [copy(body, 8, value=0), copy(body, 7, value=0), copy(body, 7, value=1)])
    assert causes == [None, probe.WRONG_VALUES, None]


@needs_apple_gpu
def test_carries_the_real_compilers_message():
    assert "undeclared identifier 'nonsense'" in copy("y[0] = nonsense;", 8, value=0)
