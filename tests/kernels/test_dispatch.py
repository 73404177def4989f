"""The one way in which every operator chooses a kernel."""

import re
from dataclasses import replace

import mlx.core as mx
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.kernels import cuda_device, dispatch
from qsabench.kernels.dispatch import Choice, Kernel, Operator, Refusal
from qsabench.kernels.matmul import cpu as cpu_matmul
from qsabench.kernels.matmul.fast import MATMUL
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.kernels.probe import WRONG_VALUES, check
from qsabench.kernels.qsa import fast
from qsabench.kernels.qsa.metal import probes as qsa_probes
from qsabench.kernels.registry import EXPECTATIONS, OPERATORS
from qsabench.kernels.silu_mul_fp8 import cuda as cuda_silu
from qsabench.kernels.silu_mul_fp8 import kernel as silu
from qsabench.kernels.silu_mul_fp8 import metal as metal_silu
from qsabench.suites.attention import attention_prepare
from qsabench.suites.mpp import mpp
from tests.metal_emulation import exported

X = mx.zeros(4)
REGISTERED = [
    pytest.param(operator, kernel, id=f"{operator.name}, {kernel.label}")
    for operator in OPERATORS
    for kernel in operator.kernels
]


@pytest.fixture(autouse=True)
def on_the_cpu_and_registering_nothing_for_good(monkeypatch):
    for operator in OPERATORS:
        monkeypatch.setattr(operator, "kernels", operator.kernels)
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def double():
    return Operator("double", lambda x: Choice(lambda x: x + x, "plain MLX"), lambda kernel: (X,))


def fake(label="fake", backend="cpu", unsupported=None, failure=None, function=print):
    def bind(*_):
        assert not (unsupported or failure), "a kernel that refused was bound"
        return function

    def probe(*_):
        assert not unsupported, "an unsupported kernel was probed"
        return failure

    return Kernel(backend=backend, label=label, unsupported=lambda *_: unsupported, probe=probe, bind=bind)


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_a_kernel_for_one_more_back_end_takes_one_line(operator, monkeypatch):
    monkeypatch.setattr(dispatch, "active_backend", lambda: "rocm")
    arguments = operator.example(operator.kernels[0])
    assert operator.choose(*arguments).reason == "there are no kernels for rocm"
    operator.register(fake("ROCm kernel", "rocm"))
    assert operator.choose(*arguments) == Choice(print, "ROCm kernel")


def test_a_new_kernel_reaches_the_public_calls():
    arguments = fast.OPERATORS["attend"].example(None)
    fast.register({"attend": fake(function=lambda *_: "attended")})
    assert fast.KERNELS.attend(*arguments) == "attended"

    x = mx.zeros((2, 16), mx.float16)
    assert silu.silu_mul_fp8(x, 1.0).dtype == mx.uint8
    silu.SILU_MUL_FP8.register(fake(function=lambda *_: "quantised"))
    assert silu.silu_mul_fp8(x, 1.0) == "quantised"
    assert silu.implementation(x, silu.DEFAULT) == "fake"


def test_a_new_kernel_reaches_the_scenarios(monkeypatch):
    capture = qsabench.load_capture(tokens=19)
    MATMUL.register(replace(cpu_matmul.KERNEL, name="new", label="new kernel"))
    assert list(mpp(capture, "cpu", "out").candidates) == ["new", "tiled"]

    monkeypatch.setenv("QSABENCH_GOLDEN", "1")
    PREPARE.register(fake("CPU kernel"))
    case = attention_prepare(capture, "cpu")
    assert resolve(case.candidates["qkv"], case.make_inputs()).implementation == "CPU kernel"


@pytest.mark.parametrize(
    ("refusing", "error", "words"),
    [
        ({"unsupported": lambda *_: "too wide"}, qsabench.Skip, "too wide"),
        (
            {"probe": lambda *_: "wrong"},
            RuntimeError,
            "the new kernel failed its check on a small input: wrong",
        ),
    ],
)
def test_a_sweep_reports_a_refusal_and_does_not_fall_back(refusing, error, words):
    MATMUL.register(replace(cpu_matmul.KERNEL, name="new", **refusing))
    case = mpp(qsabench.load_capture(tokens=19), "cpu", "out", kernel="new")
    with pytest.raises(error, match=words):
        resolve(case.candidates["new"][0], case.make_inputs())


def test_the_newest_kernel_that_accepts_is_bound(double):
    double.register(fake("oldest"))
    double.register(fake("general"), fake("second"))
    double.register(fake("narrow", unsupported="too wide"), fake("broken", failure="wrong"))
    double.register(fake("elsewhere", "cuda"))
    assert double.choose(X) == Choice(print, "general")


@pytest.mark.parametrize(
    ("kernels", "refusal"),
    [
        ([], Refusal("there are no kernels for the CPU")),
        ([fake(unsupported="too wide"), fake(failure="wrong")], Refusal("too wide")),
        ([fake(failure="wrong")], Refusal("wrong", probe_failed=True)),
    ],
)
def test_the_fallback_carries_the_first_reason(double, kernels, refusal):
    double.register(*kernels)
    choice = double.choose(X)
    assert double.find(X) == refusal
    assert (choice.implementation, choice.reason, choice.function(3)) == ("plain MLX", refusal.reason, 6)


def test_binding_happens_once_for_a_shape(double, monkeypatch):
    seen = []
    bind = double.once_per_shape(lambda x, size: seen.append((x.tolist(), size)) or len(seen))
    assert [bind(mx.ones(2), 8), bind(mx.arange(2.0), 8)] == [1, 1]
    assert seen == [([0, 0], 8)]
    assert [bind(mx.ones(3), 8), bind(mx.ones(2, mx.float16), 8), bind(mx.ones(2), 16)] == [2, 3, 4]
    double.register(fake())
    assert bind(mx.ones(2), 8) == 5
    monkeypatch.setattr(dispatch, "active_backend", lambda: "cuda")
    assert bind(mx.ones(2), 8) == 6


@pytest.mark.parametrize(("operator", "kernel"), REGISTERED)
def test_every_kernel_can_be_tried_without_knowing_its_operator(operator, kernel, monkeypatch):
    """The hardware is pretended, so a refusal could only be the example's fault."""
    monkeypatch.setattr(cuda_device, "hopper_unavailable", lambda: None)
    monkeypatch.setattr("qsabench.kernels.qsa.cuda.unsupported_device", lambda _: None)
    monkeypatch.setattr("qsabench.kernels.nvrtc.missing", lambda: None)
    monkeypatch.setattr("qsabench.kernels.matmul.metal.mpp_unavailable", lambda: None)
    monkeypatch.setattr(cuda_silu, "_capability", lambda: (9, 0))
    assert kernel.unsupported(*operator.example(kernel)) is None
    assert kernel.probe or kernel.backend != "metal"


@pytest.mark.parametrize(("operator", "kernel"), [each for each in REGISTERED if "Metal" in each.id])
def test_a_metal_kernel_that_writes_nothing_is_refused(operator, kernel, monkeypatch):
    """`exported` launches nothing and returns zeros. The probes' caches must not keep that verdict."""
    monkeypatch.setattr("qsabench.kernels.matmul.metal.mpp_unavailable", lambda: None)
    monkeypatch.setattr(metal_silu, "_probed", metal_silu.probe)
    refusals = []
    qsa_probes.clear_cache()
    try:
        exported(lambda: refusals.append(kernel.refusal(*operator.example(kernel))))
    finally:
        qsa_probes.clear_cache()
    assert refusals == [Refusal(WRONG_VALUES, probe_failed=True)]


@pytest.mark.parametrize(("operator", "kernel"), REGISTERED)
def test_the_fallback_passes_each_kernels_check(operator, kernel, unfused):
    arguments = operator.example(kernel)
    call, expected = EXPECTATIONS[operator](*arguments)
    assert check(lambda: call(operator.fallback(*arguments).function), expected) is None


def test_the_examples_in_the_docs_work(pytestconfig, capsys, unfused):
    page = (pytestconfig.rootpath / "docs/kernels/choosing.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    printed = capsys.readouterr().out.splitlines()
    assert all(f'# "{line}"' in page for line in printed[:2])
    assert "silu_mul_fp8 MLX operations, tile by tile accepted" in printed
    assert silu.implementation(mx.zeros((8, 64), mx.float16), silu.DEFAULT) == "compiled MLX"
