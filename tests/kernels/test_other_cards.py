"""The QSA kernels that also run on NVIDIA GPUs other than Hopper. The card is pretended."""

import re
from functools import partial

import mlx.core as mx
import pytest

from qsabench.kernels import cuda_device, dispatch, nvrtc
from qsabench.kernels.probe import WRONG_VALUES
from qsabench.kernels.qsa import cuda, examples, fast, probes
from qsabench.kernels.qsa.cuda import attention, launch
from tests.kernels.cuda_sources import sources_of

# The oldest, one with 99 KB of shared memory and 1,536 threads a multiprocessor, and the newest.
CAPABILITIES = [(8, 0), (8, 6), (12, 1)]


@pytest.fixture
def card(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(cuda_device, "capability", lambda: capability)
        monkeypatch.setattr(attention, "multiprocessors", lambda: 108)
        for module in (cuda_device, dispatch):
            monkeypatch.setattr(module, "active_backend", lambda: "cuda")

    def forget():
        probes.clear_cache()
        launch.architecture.cache_clear()
        cuda._unsupported_device.cache_clear()

    forget()
    yield pretend
    forget()


@pytest.mark.parametrize(
    ("capability", "accepted"),
    [((7, 5), []), ((8, 0), cuda.PORTABLE), ((9, 0), fast.OPERATORS), ((12, 1), cuda.PORTABLE)],
)
def test_what_each_card_is_offered(card, monkeypatch, capability, accepted):
    card(capability)
    monkeypatch.setattr(nvrtc, "missing", lambda: None)
    reasons = {name: cuda.unsupported(name, *examples.arguments(name)) for name in fast.OPERATORS}
    assert [name for name, reason in reasons.items() if reason is None] == list(accepted)
    assert all("has {}.{}".format(*capability) in reason for reason in reasons.values() if reason)


@pytest.mark.parametrize("operation", cuda.PORTABLE)
def test_a_kernel_that_writes_zeros_there_is_not_used(card, monkeypatch, operation):
    card((8, 9))
    monkeypatch.setattr(nvrtc, "missing", lambda: None)
    choices = []
    assert sources_of(lambda: choices.append(fast.choose(operation, *examples.arguments(operation))))
    assert [(each.implementation, each.reason) for each in choices] == [("plain MLX", WRONG_VALUES)]


@pytest.mark.skipif(nvrtc.missing() is not None, reason="needs NVRTC, the GPU compiler")
@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_they_compile_for_the_card_and_fit_its_shared_memory(card, monkeypatch, capability):
    """The compiler itself refuses more than 48 KB of static shared memory. Every card has 99 KB in all."""
    card(capability)
    launches = []

    def record(**arguments):
        launches.append(arguments)
        return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))

    def as_mlx_compiles(name, _inputs, _outputs, _body, header, shared_memory, **_):
        caller = "__global__ void f(Matrix<u16> x, Selection s, float* y) { attend_any_layout(x,x,x,s,1,y); }"
        code = nvrtc.cubin(nvrtc.Program(name, header + caller), launch.architecture())
        return partial(record, compiled_source=code, shared_memory=shared_memory)

    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", record)
    monkeypatch.setattr(mx.fast, "cuda_kernel", as_mlx_compiles)
    for operation in cuda.PORTABLE:
        getattr(cuda, operation)(*examples.arguments(operation))
    # Hopper has another kernel for so many rows.
    q, cache, ids = (
        mx.zeros((99, 24, 256), mx.float16),
        mx.zeros((2, 99, 256), mx.float16),
        mx.zeros((99, 3), mx.int32),
    )
    cuda.attend(q, cache, cache, ids, ids > 0, 0, 4, 1.0)
    assert len(launches) == 8
    assert max(each["shared_memory"] for each in launches) <= 99 * 1024
    assert all(re.search(rb"sm_%d%d\b" % capability, each["compiled_source"]) for each in launches)
