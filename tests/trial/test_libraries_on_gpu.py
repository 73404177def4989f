"""torch, JAX and CuPy on an NVIDIA GPU."""

import os
from functools import partial
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.arrays import (
    WORKER_VARIABLES,
    adapter,
    at_work,
    generators_kept,
    library_of,
    seed_generators,
    to_numpy,
)
from qsabench.arrays.chunks import HOST, library_for
from qsabench.arrays.fingerprint import checksum, fingerprint
from qsabench.checks.difference import difference
from qsabench.checks.local import local_error
from qsabench.checks.logits import divergence
from qsabench.checks.precision import precision_of
from qsabench.clocks.calls import Workload
from qsabench.jobs.calibrate.requests import measure_peaks

pytestmark = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")
measure = partial(qsabench.measure, blocks=8, warmup=2, budget=0.5, clock="wall")


def on_gpu(name):
    """The library's NumPy-like module, and a function that puts a NumPy array on the GPU."""
    for variable, value in WORKER_VARIABLES.items():
        os.environ.setdefault(variable, value)
    module = pytest.importorskip(name, reason=f"needs {name} for the GPU")
    if not (module.default_backend() == "gpu" if name == "jax" else module.cuda.is_available()):
        pytest.skip(f"needs {name} for the GPU")
    xp = module.numpy if name == "jax" else module
    put = partial(xp.tensor, device="cuda") if name == "torch" else xp.asarray
    return SimpleNamespace(name=name, module=module, xp=xp, put=put)


@pytest.fixture(params=["torch", "jax", "cupy"])
def library(request):
    return on_gpu(request.param)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def products(x):
    """Milliseconds of work that take microseconds to launch."""
    return x @ x @ x @ x @ x


def is_idle_after(fn, x, is_idle):
    """Whether the GPU is done whenever the timed calls of `fn` have returned."""
    call = Workload(fn, [x], at_work([fn(x)], [x])).ready(3)
    return all(is_idle(call(3)) for _ in range(4))


def test_checks_and_guards(library):
    xp, x = library.xp, library.put(floats(512, 1024))
    answer, before = xp.exp(x), fingerprint(x)
    trial = measure(xp.exp, lambda x: xp.exp(x / 2) ** 2, x)
    assert trial.status == "ok", trial.error
    assert measure(xp.exp, lambda x: xp.exp(x) * 1.01, x).status == "mismatch"
    assert measure(xp.exp, lambda x: answer * 1, x).status == "invalid"
    assert fingerprint(x) == before == fingerprint(floats(512, 1024))


def test_the_work_is_waited_for(library):
    x = library.put(floats(4096, 4096) / 64)
    is_idle = {
        "torch": lambda _: library.module.cuda.current_stream().query(),
        "cupy": lambda _: library.module.cuda.get_current_stream().done,
        "jax": lambda outputs: outputs.is_ready(),
    }
    assert is_idle_after(products, x, is_idle[library.name])
    assert set(measure(products, products, x, clock="auto").by_clock) == {"wall", "queued", "device"}


def test_a_cold_cache_is_the_gpus_also_when_mlx_is_on_the_cpu(library, monkeypatch):
    x, evicted = library.put(floats(1024, 1024)), []
    evict = library_of(x).evict
    monkeypatch.setattr(library_of(x), "evict", lambda example: evicted.append(evict(example)))
    with mx.stream(mx.cpu):
        for fn in (library.xp.abs, lambda x: float(x.max())):
            evicted.clear()
            assert measure(fn, fn, x, cache="cold").status == "ok" and evicted


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_peak_memory_also_behind_a_python_number(name):
    library = on_gpu(name)
    x = library.put(floats(1024, 1024))
    trial = measure(lambda x: float(x.max()) * 2, lambda x: float((x + x).max()), x)
    assert trial.control.peak_memory_bytes < 2**22 <= trial.candidate.peak_memory_bytes < 2**23


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_another_stream_is_waited_for_also_behind_a_python_number(name):
    library = on_gpu(name)
    x, cuda = library.put(floats(4096, 4096) / 64), library.module.cuda
    stream = cuda.Stream(non_blocking=True) if name == "cupy" else cuda.Stream()

    def fn(x):
        with stream if name == "cupy" else cuda.stream(stream):
            products(x)
        return 1.0

    assert is_idle_after(fn, x, lambda _: stream.done if name == "cupy" else stream.query())


def test_torch_backward():
    torch = on_gpu("torch").module

    def step(model, x):
        model(x).square().mean().backward()
        return model.weight.grad

    trial = measure(step, step, torch.nn.Linear(256, 256).cuda(), torch.tensor(floats(64, 256)).cuda())
    assert trial.status == "ok", trial.error


def test_jax_keys_gradients_and_donation():
    jax = on_gpu("jax").module
    x, key = jax.numpy.asarray(floats(256, 256), "bfloat16"), jax.random.key(0)
    grad = jax.jit(jax.grad(lambda x, key: (x * x * jax.random.normal(key, x.shape, x.dtype)).sum()))
    assert measure(grad, grad, x, key).status == "ok"
    assert measure(abs, jax.jit(abs, donate_argnums=0), x).status == "invalid" and not x.is_deleted()


@pytest.mark.parametrize("dtype", ["float64", "float16", "int64", "int8", "bool"])
def test_cupy_compares_on_the_device_as_the_host_does(dtype):
    cupy = on_gpu("cupy").module
    a = cupy.asarray((floats(300, 301) * 20).astype(dtype)).T
    b = a.copy()
    b[:, 7] = 0
    assert library_for([a, b]) is adapter("cupy")
    device, host = difference(a, b), difference(a, b, HOST)
    assert (device.equal, device.max_abs, device.largest) == (host.equal, host.max_abs, host.largest)
    assert all(checksum(each, adapter("cupy")) == checksum(each, HOST) for each in (a, a[0], a[0, 0]))
    if "float" in dtype:
        device, host = (local_error(a, b, precision_of(a), library=each) for each in (None, HOST))
        assert (device.worst, device.rms) == pytest.approx((host.worst, host.rms), rel=1e-3)
        assert divergence(a, b, 0) == pytest.approx(divergence(a, b, 0, HOST), rel=1e-3)


def test_cupy_bfloat16():
    cupy, types = on_gpu("cupy").module, pytest.importorskip("ml_dtypes", reason="needs it for the GPU")
    values = floats(64, 64).astype(types.bfloat16)
    x = cupy.asarray(values)
    assert np.array_equal(to_numpy(x), values.astype(np.float32)) and fingerprint(x) == fingerprint(values)
    assert measure(lambda x: x + x, lambda x: x + x, x).status == "ok"


def test_cupy_cannot_inherit_the_controls_answer():
    cupy = on_gpu("cupy").module

    def skips_a_row(x):
        out = cupy.empty_like(x)
        cupy.exp(x[1:], out=out[1:])
        return out

    assert measure(cupy.exp, skips_a_row, cupy.asarray(floats(64, 1024))).status == "mismatch"


def test_cupys_generator_is_seeded_and_put_back():
    random, draws = on_gpu("cupy").module.random, []
    before = random.get_random_state()
    with generators_kept():
        for _ in range(2):
            seed_generators(3)
            draws.append(random.rand(4).tolist())
    assert draws[0] == draws[1] and random.get_random_state() is before


def test_the_peaks_are_a_gpus():
    peaks = measure_peaks(None)
    print(peaks)
    assert peaks.matmul_dtype == "bfloat16"
    assert 50 < peaks.copy_gb_per_s < 20_000 and 1 < peaks.matmul_tflop_per_s < 5000
