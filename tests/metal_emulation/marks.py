"""Running one test both in emulation and on a real device."""

import mlx.core as mx
import pytest

from tests.metal_emulation.emulator import emulate

needs_apple_gpu = pytest.mark.skipif(not mx.metal.is_available(), reason="needs an Apple GPU")


def on_device(call):
    """`call()` on the GPU, with the outputs of its kernels filled with NaN as they are in emulation."""
    make = mx.fast.metal_kernel

    def make_prefilled(*args, **kwargs):
        kernel = make(*args, **kwargs)

        def launch(**arguments):
            floats = all(mx.issubdtype(dtype, mx.floating) for dtype in arguments["output_dtypes"])
            return kernel(**({"init_value": float("nan")} if floats else {}) | arguments)

        return launch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mx.fast, "metal_kernel", make_prefilled)
        return call()


# Gives a test the argument `run`, to be used as `run(call)`.
emulated_and_on_device = pytest.mark.parametrize(
    "run", [pytest.param(emulate, id="emulated"), pytest.param(on_device, id="device", marks=needs_apple_gpu)]
)
