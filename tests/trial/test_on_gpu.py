"""What only a real GPU can show."""

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.arrays import adapter
from qsabench.arrays.chunks import HOST
from qsabench.arrays.fingerprint import checksum
from qsabench.checks.difference import difference
from qsabench.checks.local import local_error
from qsabench.checks.logits import divergence
from qsabench.checks.precision import precision_of

needs_gpu = pytest.mark.skipif(mx.default_device() == mx.cpu, reason="needs a GPU")
needs_cuda = pytest.mark.skipif(not mx.cuda.is_available(), reason="needs an NVIDIA GPU")
QUICK = {"blocks": 8, "warmup": 2}


@needs_gpu
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32, mx.int64, mx.int8, mx.bool_])
def test_the_device_agrees_with_the_host(dtype):
    a = (mx.random.normal((3000, 3001), key=mx.random.key(0)) * 50).astype(dtype).T
    b = mx.where(mx.arange(3000) == 1234, mx.zeros_like(a), a)
    device, host = difference(a, b, adapter("mlx.core")), difference(a, b, HOST)
    assert (device.equal, device.max_abs, device.largest) == (host.equal, host.max_abs, host.largest)
    assert device.relative_rmse == pytest.approx(host.relative_rmse, rel=1e-5)
    assert checksum(a, adapter("mlx.core")) == checksum(a, HOST)


@needs_gpu
@pytest.mark.parametrize("shape", [(600_000,), (70_000, 8), (3, 200, 24, 64)], ids=str)
def test_the_device_judges_locally_as_the_host_does(shape):
    a, noise = (mx.random.normal(shape, key=mx.random.key(seed)) for seed in (0, 1))
    a, b = (mx.where(noise > 1, -1e4, x).astype(mx.bfloat16) for x in (a, a + noise / 100))
    device, host = (local_error(a, b, precision_of(a), library=each) for each in (adapter("mlx.core"), HOST))
    assert (device.worst, device.rms) == pytest.approx((host.worst, host.rms), rel=1e-3)
    assert divergence(a, b, 0, adapter("mlx.core")) == pytest.approx(divergence(a, b, 0, HOST), rel=1e-3)
    best = qsabench.picked_scores(a, a.argmax(-1))["scores"]
    assert best.reshape(a.shape[:-1]).tolist() == a.max(-1).tolist()


@needs_cuda
def test_a_view_on_the_gpu_is_warned_of():
    x = mx.random.normal((512, 512), key=mx.random.key(0))
    for candidate, is_view in ((lambda x: x.T, True), (lambda x: x.T * 1, False)):
        trial = qsabench.measure(lambda x: mx.contiguous(x.T), candidate, x, **QUICK)
        assert any("only returns views" in each.message for each in trial.warnings) == is_view


@needs_cuda
def test_auto_takes_both_clocks_for_gpu_work_alone():
    x = mx.random.normal((2048, 2048), key=mx.random.key(0))
    for _ in range(2):
        trial = qsabench.measure(mx.exp, mx.exp, x, **QUICK)
        assert (trial.status, set(trial.by_clock)) == ("ok", {"wall", "queued", "device"})
        assert trial.device_speedup and trial.queued_speedup and trial.wall_speedup
        assert qsabench.measure(np.exp, np.exp, np.ones(10_000), **QUICK).clock == "wall"
    assert qsabench.measure(lambda x: mx.contiguous(x.T), lambda x: x.T, x, **QUICK).clock == "queued"
    assert qsabench.measure(mx.exp, mx.exp, x, cache="cold", clock="device", **QUICK).repeats == 1
    assert qsabench.measure(mx.exp, mx.exp, x, cache="cold", **QUICK).status == "ok"


@needs_cuda
def test_kernels_are_listed_with_their_counts():
    x = mx.random.normal((2048, 2048), key=mx.random.key(0))
    trial = qsabench.measure(lambda x: mx.abs(-mx.abs(x)), mx.abs, x, kernels=True, **QUICK)
    counts = {
        each.name.partition("cu::unary")[2].partition("cu::")[2][:3]: each.count
        for each in trial.control.kernels
    }
    assert counts == {"Abs": 2, "Neg": 1} and [each.count for each in trial.candidate.kernels] == [1]


@needs_cuda
@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_the_device_clock_keeps_its_unit_after_torch_has_profiled():
    torch = pytest.importorskip("torch", reason="needs torch for the GPU")
    x = torch.randn(2**24, device="cuda")

    def quickest():
        return qsabench.measure(torch.tanh, torch.tanh, x, clock="device", **QUICK).control.min_ms

    before = quickest()
    with torch.profiler.profile():
        torch.tanh(x).sum().item()
    # The processor's cycles, which it leaves CUPTI counting, are two or three to a nanosecond.
    assert quickest() == pytest.approx(before, rel=0.3)


@needs_cuda
def test_torch_on_the_gpu_beside_mlx():
    torch = pytest.importorskip("torch", reason="needs torch for the GPU")
    if not torch.cuda.is_available():
        pytest.skip("needs torch for the GPU")
    x = mx.random.normal((512, 512), key=mx.random.key(0))
    t = torch.tensor(x.tolist(), device="cuda")
    trial = qsabench.measure(lambda x, _: x * 2, lambda _, t: t * 2, x, t, **QUICK)
    assert (trial.status, "device" in trial.by_clock, trial.equal_fraction) == ("ok", True, 1)
    assert trial.candidate.peak_memory_bytes == t.nbytes
    assert qsabench.measure(torch.exp, lambda t: torch.exp(t) * 1.01, t, **QUICK).status == "mismatch"
    assert checksum(t, adapter("torch")) == checksum(x, adapter("mlx.core"))


@needs_cuda
def test_a_sticky_cuda_error_costs_one_trial(cli):
    cli.write(
        "bench.py",
        """
        import mlx.core as mx, qsabench

        def wild(x):
            kernel = mx.fast.cuda_kernel("wild", ["x"], ["y"], "y[1ull << 40] = x[0];")
            launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1)}
            return kernel(inputs=[x], output_shapes=[x.shape], output_dtypes=[x.dtype], **launch)[0]

        @qsabench.benchmark()
        def b():
            x = mx.random.normal((1024, 1024))
            return qsabench.Case(inputs=(x,), control=mx.abs, candidates={"wild": wild, "good": mx.abs})
        """,
    )
    trials = cli.json("run", "bench.py", "--blocks", 8, code=1)["trials"]
    assert [trial["status"] for trial in trials] == ["error", "ok"]


@needs_gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_attention_runs_the_hand_written_kernel(cli, dtype):
    result = cli.json("run", "attention", "--variant", "qkv", "--set", f"dtype={dtype}", "--blocks", 8)
    (trial,) = result["trials"]
    assert (trial["status"], trial["implementation"].split()[1]) == ("ok", "kernel")
    assert result["activation_ranges"]["q"]["shape"][0] >= 2048
    assert "uuid" not in str(result["environment"])
