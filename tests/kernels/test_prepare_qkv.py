"""`prepare_qkv`, with whichever kernel this machine has, and without one."""

from dataclasses import replace

import mlx.core as mx
import pytest

import qsabench
from qsabench.capture.preparation import Angles, Preparation, Rope, prepare
from qsabench.kernels.prepare import metal, qkv
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.kernels.probe import noise
from tests.compared import compare
from tests.kernels.test_matmul_cuda import strided, unaligned
from tests.metal_emulation import emulated_and_on_device
from tests.metal_emulation.cases import Prepared

TOKENS, HEADS, WIDTH, ROTATED = 37, (6, 3, 3), 128, 96


@pytest.fixture(params=["kernel", "fallback"])
def either(request, monkeypatch):
    if request.param == "fallback":
        monkeypatch.setattr(PREPARE, "kernels", ())


def arrays(seed):
    """A fused projection's output, two norm weights and two tables."""
    angles = noise((TOKENS, ROTATED // 2), mx.float32, seed)
    norms = [noise((WIDTH,), mx.bfloat16, seed + at) for at in (1, 2)]
    return noise((TOKENS, sum(HEADS), WIDTH), mx.bfloat16, seed), *norms, mx.cos(angles), mx.sin(angles)


def arguments(projected, q_norm, k_norm, cos, sin):
    operands = mx.split(projected, [HEADS[0], HEADS[0] + HEADS[1]], axis=1)
    return *operands, Preparation({"q": q_norm, "k": k_norm}, 1e-5, Rope(cos, sin))


def call(*given):
    return qkv.prepare_qkv(*arguments(*given))


def assert_prepared(outputs, given):
    *operands, preparation = arguments(*given)
    expected = {name: prepare(name, x, preparation) for name, x in zip("qkv", operands, strict=True)}
    assert compare(expected, dict(zip("qkv", outputs, strict=True)), None).problem is None


def test_one_binding_serves_every_layer_and_works_under_compile(monkeypatch):
    probed = []
    counting = [replace(kernel, probe=lambda *_: probed.append(1)) for kernel in PREPARE.kernels]
    monkeypatch.setattr(PREPARE, "kernels", tuple(counting))
    compiled = mx.compile(call)
    for seed, function in enumerate([compiled, compiled, call, call]):
        assert_prepared(function(*arrays(seed)), arrays(seed))
    q, k, _, preparation = arguments(*arrays(0))
    assert qkv.choose(q, k, preparation).reason is None
    assert probed == [1]


@pytest.mark.parametrize("view", [strided, unaligned])
def test_views(view, either):
    if view is unaligned and mx.metal.is_available():
        pytest.skip("the Metal GPU kernel needs aligned operands")
    for place in range(5):
        given = arrays(place)
        assert_prepared(call(*(view(x) if at == place else x for at, x in enumerate(given))), given)


@pytest.mark.parametrize("cut", [lambda whole, **tables: Rope(**tables), replace], ids=["new", "replaced"])
@pytest.mark.parametrize("end", [24, None])
def test_after_a_prompt_the_rows_from_its_end_on_are_used(cut, end, either):
    whole, x = Rope.from_angles(Angles(10_000.0), 64, 16), noise((4, 2, 16), mx.float32, seed=0)
    rope = cut(whole, cos=whole.cos[20:end], sin=whole.sin[20:end])
    right = mx.fast.rope(x[None].swapaxes(1, 2), 16, traditional=False, base=10_000.0, scale=1.0, offset=20)
    for found in qkv.prepare_qkv(x, x, x, Preparation(rope=rope))[:2]:
        assert mx.allclose(found, right, atol=1e-5)


def test_without_a_kernel_it_falls_back(monkeypatch):
    monkeypatch.setattr(PREPARE, "kernels", ())
    q, k, _, preparation = arguments(*arrays(0))
    assert "no kernels" in qkv.choose(q, k, preparation).reason
    assert_prepared(call(*arrays(0)), arrays(0))


def test_a_norm_of_another_dtype_falls_back():
    q, k, v, preparation = arguments(*arrays(0))
    preparation = replace(preparation, norms={"q": mx.ones(WIDTH)})
    assert "dtype" in qkv.choose(q, k, preparation).reason
    assert mx.array_equal(qkv.prepare_qkv(q, k, v, preparation)[0], prepare("q", q, preparation))


@pytest.mark.parametrize("rows", [1, 4])
def test_tables_with_too_few_rows_are_refused(rows, either):
    x, rope = mx.ones((8, 2, 16)), Rope(mx.ones((rows, 8)), mx.ones((rows, 8)), False)
    with pytest.raises(qsabench.InputError, match=f"each of 8 tokens, not {rows}"):
        qkv.prepare_qkv(x, x, x, Preparation({}, 1e-5, rope))


def test_a_batch_axis_on_only_some_operands_is_refused():
    *operands, preparation = arguments(*arrays(0))
    with pytest.raises(qsabench.InputError, match=r"\[tokens, heads, width\]"):
        qkv.prepare_qkv(operands[0][None], *operands[1:], preparation)


@emulated_and_on_device
def test_the_metal_kernel_takes_other_constants(run):
    case = Prepared("qk")
    other = case.preparation()
    other = replace(other, norms={name: -x for name, x in other.norms.items()})
    case.verify(run(lambda: metal.fuse(case.operands(), other)(case.operands(), case.preparation())))


def test_a_norm_under_another_name_is_refused():
    with pytest.raises(qsabench.InputError, match="'q' and 'k', not 'q_norm'"):
        Preparation({"q_norm": mx.ones(8)})


@pytest.mark.parametrize("batch", [1, 3])
def test_a_batch_is_its_sequences_and_takes_mlxs_transforms(batch):
    q, k, v = (noise((batch, 5, heads, 16), mx.float32, heads) for heads in (4, 2, 1))
    how = Preparation({"q": noise((16,), mx.float32, 0)}, rope=Rope.from_angles(Angles(100.0), 7, 8))
    each = [qkv.prepare_qkv(q[at], k[at], v[at], how) for at in range(batch)]
    mapped = mx.vmap(lambda *one: qkv.prepare_qkv(*one, how))(q, k, v)
    for found, other, parts in zip(
        qkv.prepare_qkv(q, k, v, how), mapped, zip(*each, strict=True), strict=True
    ):
        assert mx.array_equal(found, mx.concatenate(parts)) and mx.allclose(other[:, 0], found, atol=1e-5)
    # A rotation keeps lengths.
    assert mx.allclose(
        mx.grad(lambda k: qkv.prepare_qkv(q, k, v, how)[1].square().sum())(k), 2 * k, atol=1e-5
    )
