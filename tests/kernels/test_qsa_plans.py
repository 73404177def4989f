"""QSA's calls check and plan once for a shape, and still refuse a position that their kernel cannot take."""

import gc
import re
import shutil
import weakref
from dataclasses import replace
from unittest import mock

import mlx.core as mx
import pytest

from qsabench.kernels import dispatch, nvrtc
from qsabench.kernels.qsa import cuda, examples, fast, metal, plain
from qsabench.kernels.qsa.cuda import attention, launch, selection
from qsabench.kernels.qsa.cuda.replay import replayed
from qsabench.kernels.qsa.metal import launch as metal_launch
from tests.conftest import ON_GPU

POSITION_AT = {"norm_rotate": 3, "pool": 4, "scores": 2, "top_blocks": 2, "select": 3, "attend": 5}


def at(pos, operation, arguments):
    return [pos if place == POSITION_AT[operation] else x for place, x in enumerate(arguments)]


@pytest.fixture
def launches(monkeypatch):
    """The arguments of every launch, on either back end. Nothing is compiled or run."""
    made = []

    def record(**arguments):
        made.append(arguments)
        return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))

    monkeypatch.setattr(mx.fast, "precompiled_cuda_kernel", record)
    monkeypatch.setattr(mx.fast, "cuda_kernel", lambda *_, **__: record)
    monkeypatch.setattr(metal_launch, "_kernel", lambda *_: record)
    monkeypatch.setattr(nvrtc, "cubin", lambda *_: b"")
    monkeypatch.setattr(cuda, "unsupported_device", lambda _: None)
    for module in (launch, attention):
        monkeypatch.setattr(module, "architecture", lambda: "sm_90a")
    for module in (selection, attention):
        monkeypatch.setattr(module, "multiprocessors", lambda: 132)
    dispatch.forget_choices()
    yield made
    dispatch.forget_choices()


@pytest.mark.parametrize("back_end", [cuda, metal], ids=["cuda", "metal"])
@pytest.mark.parametrize("operation", fast.OPERATORS)
def test_a_new_position_is_not_checked_again(launches, back_end, operation):
    arguments = examples.arguments(operation)
    with mock.patch.object(back_end.limits, operation, wraps=getattr(back_end.limits, operation)) as checks:
        for pos in (3, 0, 101):
            getattr(back_end, operation)(*at(pos, operation, arguments))
    assert checks.call_count == 1


@pytest.mark.parametrize("pos", [0, 255, 256, 2**26])
def test_a_replayed_graph_is_traced_once_and_reads_the_position(pos):
    traces = []
    position_of = replayed(lambda position: traces.append(1) or position[None])
    assert [position_of(at).item() for at in (7, pos, 8)] == [7, pos, 8]
    # On a CPU with no C++ compiler, MLX calls the function itself each time.
    assert len(traces) == (1 if ON_GPU or shutil.which("g++") else 3)


def test_a_callers_compile_may_be_the_first_to_ask_for_a_position():
    shifted = replayed(lambda position, x: mx.concatenate([position, x]))
    assert mx.compile(lambda x: shifted(77_777, x))(mx.array([5])).tolist() == [77_777, 5]


@pytest.mark.parametrize(("rows", "first_inputs"), [(1, 7), (attention.FEW_ROWS + 1, 9)])
def test_only_many_rows_pay_for_cutting_the_cache_into_heads(launches, rows, first_inputs):
    q, cache = mx.zeros((rows, 24, 256), mx.bfloat16), mx.zeros((2, 999, 256), mx.bfloat16)
    ids = mx.zeros((rows, 64), mx.int32)
    cuda.attend(q, cache, cache, ids, ids > 0, 900, 4, 1.0)
    assert [(len(each["inputs"]), len(each["output_shapes"])) for each in launches] == [
        (first_inputs, 1),
        (1, 1),
    ]


@pytest.mark.parametrize("place", range(5))
@pytest.mark.parametrize(
    "change", [lambda x: x.astype(mx.float32), lambda x: x[..., :8]], ids=["dtype", "shape"]
)
def test_a_plan_of_attention_serves_no_other_operand(launches, place, change):
    arguments = list(examples.arguments("attend"))
    cuda.attend(*arguments)
    arguments[place] = change(arguments[place])
    with pytest.raises(ValueError, match=re.escape(cuda.unsupported("attend", *arguments))):
        cuda.attend(*arguments)


def test_another_shape_dtype_or_setting_is_planned_for(launches):
    queries, pooled, topk, pos, ratio = examples.arguments("select")
    assert cuda.select(queries, pooled, topk, pos, ratio)[0].shape == (5, 16)
    assert cuda.select(queries[:2], pooled, topk, pos, ratio)[0].shape == (2, 16)
    assert cuda.select(queries, pooled[:9], topk, pos, ratio)[0].shape == (5, 9)
    assert cuda.select(queries, pooled, 7, pos, ratio)[0].shape == (5, 7)
    with pytest.raises(ValueError, match="bfloat16"):
        cuda.select(queries.astype(mx.float32), pooled, topk, pos, ratio)


@pytest.mark.parametrize(
    ("pos", "reason"),
    [(168, "past the 172 keys"), (-1, "position"), (3.0, "Python int"), (mx.array(3), "Python int")],
)
def test_a_plan_does_not_let_a_bad_position_through(launches, pos, reason):
    arguments = examples.arguments("attend")
    cuda.attend(*at(167, "attend", arguments))
    with pytest.raises(ValueError, match=reason):
        cuda.attend(*at(pos, "attend", arguments))


def test_a_fallback_for_one_position_is_not_kept_for_others(launches, monkeypatch):
    operator, arguments = fast.OPERATORS["norm_rotate"], examples.arguments("norm_rotate")
    monkeypatch.setattr(operator, "kernels", operator.kernels)
    monkeypatch.setattr("qsabench.kernels.dispatch.active_backend", lambda: "cuda")
    kernel = cuda.BY_OPERATION["norm_rotate"]
    operator.register(replace(kernel, probe=None))
    for pos, launched in [(2**27, 0), (5, 1), (2**27, 0), (2**22, 1)]:
        launches.clear()
        out = fast.norm_rotate(*at(pos, "norm_rotate", arguments))
        assert len(launches) == launched
        assert launched or mx.array_equal(out, plain.norm_rotate(*at(pos, "norm_rotate", arguments)))


@pytest.mark.parametrize("back_end", [cuda, metal], ids=["cuda", "metal"])
@pytest.mark.parametrize("operation", fast.OPERATORS)
def test_a_plan_keeps_no_operand_alive(launches, back_end, operation):
    arguments = examples.arguments(operation)
    getattr(back_end, operation)(*arguments)
    operands = [weakref.ref(x) for x in arguments if isinstance(x, mx.array)]
    del arguments
    launches.clear()
    gc.collect()
    assert [each() for each in operands] == [None] * len(operands)


def test_a_growing_cache_does_not_pile_up_plans(launches):
    queries, pooled, *rest = examples.arguments("select")
    for blocks in range(20, 21 + dispatch._SHAPES_KEPT):
        metal.select(queries, mx.zeros((blocks, 128), pooled.dtype), *rest)
    assert dispatch._bound.cache_info().currsize == dispatch._SHAPES_KEPT


@pytest.mark.parametrize("back_end", [cuda, metal, fast], ids=["cuda", "metal", "fast"])
def test_arguments_may_be_named_as_in_the_definition(launches, back_end):
    queries, pooled, pos, ratio = examples.arguments("scores")
    assert back_end.scores(queries, pooled, ratio=ratio, tf32=True, pos=pos).shape == (5, 43)
    with pytest.raises(TypeError, match="pos"):
        back_end.scores(queries, pooled)


def test_a_chosen_function_takes_other_shapes(launches, monkeypatch):
    monkeypatch.setattr(dispatch, "active_backend", lambda: "cuda")
    queries, *rest = examples.arguments("select")
    choice = fast.choose("select", queries, *rest)
    assert choice.implementation == "CUDA kernel"
    assert choice.function(queries[:2], *rest)[0].shape == (2, 16)
