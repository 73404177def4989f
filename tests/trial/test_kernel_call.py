"""MLX converts a custom kernel's arguments before it looks for a GPU, so these run anywhere."""

import sys
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import qsabench

KERNEL = mx.fast.metal_kernel(name="k", input_names=["x"], output_names=["y"], source="y[0] = x[0];")
X = mx.ones(8)
GOOD = {
    "inputs": [X],
    "grid": (8, 1, 1),
    "threadgroup": (8, 1, 1),
    "output_shapes": [(8,)],
    "output_dtypes": [mx.float32],
}


def error_of(candidate):
    trial = qsabench.measure(mx.abs, candidate, X, blocks=1)
    assert trial.status == "error"
    return trial.error


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"inputs": [None]}, "inputs[0] is None"),
        ({"inputs": [[1, 2]]}, "inputs[0] is [1, 2]"),
        ({"inputs": ["x"]}, "inputs[0] is 'x'"),
        ({"grid": (np.int64(2**31), 1, 1)}, "grid[0] is np.int64(2147483648), and should be an int under"),
        ({"grid": (8, 1.0, 1)}, "grid[1] is 1.0"),
        ({"grid": (np.ceil(7.5), 1, 1)}, "grid[0] is np.float64(8.0)"),
        ({"grid": (2**31, 1, 1)}, "grid[0] is 2147483648, and should be an int under 2**31"),
        ({"threadgroup": (8, 1)}, "threadgroup is (8, 1), and should be three ints"),
        ({"threadgroup": 8}, "threadgroup is 8"),
        ({"output_shapes": [8]}, "output_shapes[0] is 8, and should be a whole shape"),
        ({"output_shapes": [[(8,)]]}, "output_shapes[0][0] is (8,)"),
        ({"output_shapes": [(2, 4.0)]}, "output_shapes[0][1] is 4.0"),
        ({"output_shapes": [(None, 4)]}, "output_shapes[0][0] is None"),
        *(
            ({"output_dtypes": [each]}, "output_dtypes[0] is")
            for each in ("float32", np.float32, float, None)
        ),
        ({"output_dtypes": mx.float32}, "output_dtypes is mlx.core.float32, and should be a list"),
        ({"template": ("T", 1)}, "template[0] is 'T'"),
        ({"template": {"T": 1}}, "template is {'T': 1}"),
        ({"template": [("T", 1), ("EPS", 0.5)]}, "template[1][1] is 0.5"),
        ({"template": [("N", np.int64(4))]}, "template[0][1] is np.int64(4)"),
        ({"thread_group": (8, 1, 1)}, "it has no argument thread_group"),
    ],
)
def test_the_wrong_element_is_named(wrong, named):
    assert f"arguments: {named}" in error_of(lambda x: KERNEL(**GOOD | wrong))


def test_however_the_call_is_written():
    def inline(x):
        return KERNEL(
            inputs=[x],
            grid=tuple(size / 1 for size in (x.size, 1, 1)),
            threadgroup=(8, 1, 1),
            output_shapes=[x.shape],
            output_dtypes=[x.dtype],
        )[0].astype(x.dtype)

    bound = partial(KERNEL, **GOOD | {"grid": (8.0, 1, 1)})
    for candidate in (inline, mx.compile(inline), lambda x: bound(inputs=[x])):
        assert "grid[0] is 8.0" in error_of(candidate)
    assert "keywords only" in error_of(lambda x: KERNEL([x]))


def test_another_call_that_fails_to_make_an_array_keeps_its_message():
    assert error_of(lambda x: mx.array("x")).startswith("ValueError: Invalid type")


def test_timeit_names_it_too():
    with pytest.raises(TypeError) as raised:
        qsabench.timeit(lambda x: KERNEL(**GOOD | {"grid": (8.0, 1, 1)}), X)
    assert "grid[0] is 8.0" in raised.value.__notes__[0]


def test_without_the_source_the_rules_are_listed():
    assert "three ints" in error_of(eval("lambda x: KERNEL(inputs=[x])"))


@pytest.mark.skipif(sys.platform != "linux", reason="a Mac's abort has other words")
def test_an_output_that_is_too_long_is_named_though_it_aborts(cli):
    cli.write(
        "bench.py",
        """
        import mlx.core as mx, qsabench
        from tests.trial.test_kernel_call import GOOD, KERNEL, X

        @qsabench.benchmark()
        def long():
            call = lambda x: KERNEL(**GOOD | {"output_shapes": [(2**31,)]})
            return qsabench.Case(inputs=(X,), control=mx.abs, candidates={"kernel": call})
        """,
    )
    assert "a dimension of 2**31" in cli.json("run", "bench.py", code=1)["trials"][0]["error"]
