"""Preparing q, k and v for attention: fused, alone, and as a change of layout only. Also 8-bit attention."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

import mlx.core as mx

import qsabench
from qsabench.capture.preparation import OPERANDS, Preparation, attend, head_major, prepare
from qsabench.kernels.attention import fast as int8
from qsabench.kernels.dispatch import Refusal
from qsabench.kernels.prepare.fused import PREPARE, compile_label, fallback_warning
from qsabench.kernels.prepare.launch import Operands
from qsabench.machine.backend import may_use_tf32

VARIANTS = ("q", "k", "v", "kv", "qk", "qkv")
# TF32 cuts float32 operands to 10 bits, so the last bit of one prepared value can move an output by 2**-11.
_TF32 = qsabench.Tolerance(relative_rmse=1e-4)
# 8-bit attention is lossy. docs/kernels/attention.md has its errors on several kinds of values.
INT8_TOLERANCE = qsabench.Tolerance(relative_rmse=0.02)

Finish = Callable[[mx.array, mx.array, mx.array], object]
Part = Callable[[Operands], dict[str, mx.array]]


@qsabench.benchmark()
def attention(capture: qsabench.Capture, backend: str) -> qsabench.Case:
    """Norm, RoPE and layout, then attention. A variant prepares the operands that it names in one pass."""
    capture = _checked(capture, backend)
    finish = partial(attend, scale=capture.scale, causal=capture.recipe.causal)
    case = _fusion_case(capture, backend, finish, flops=_attention_flops(capture))
    if _has_int8(capture, backend):
        lossy = qsabench.Deferred(partial(in_int8, capture))
        case = replace(case, candidates={**case.candidates, "int8": lossy})
    if may_use_tf32(backend, capture.dtype("q")):
        capture.note("Attention may use TF32, so only the RMSE is checked. MLX_ENABLE_TF32=0 checks all.")
        return replace(case, tolerance=_TF32)
    return case


@qsabench.benchmark("attention-prepare")
def attention_prepare(capture: qsabench.Capture, backend: str) -> qsabench.Case:
    """The same without the attention. Where the control only makes a view, a variant adds a copy."""
    capture = _checked(capture, backend)
    return _fusion_case(capture, backend, lambda q, k, v: (q, k, v), bytes=partial(_bytes_moved, capture))


@qsabench.benchmark("attention-layout")
def attention_layout(capture: qsabench.Capture, backend: str) -> qsabench.Case:
    """Attention over strided views of prepared operands. A variant first copies those that it names."""
    capture = _checked(capture, backend)
    scale, causal = capture.scale, capture.recipe.causal

    def inputs() -> list[mx.array]:
        preparation = capture.preparation()
        return [
            mx.contiguous(prepare(name, capture[name], preparation)[0].swapaxes(0, 1)) for name in OPERANDS
        ]

    def run(copied: str, *operands: mx.array) -> mx.array:
        q, k, v = (
            mx.contiguous(head_major(x)) if name in copied else head_major(x)
            for name, x in zip(OPERANDS, operands, strict=True)
        )
        return attend(q, k, v, scale, causal)

    return qsabench.Case(
        inputs=inputs,
        control=qsabench.Candidate(partial(run, ""), implementation="strided views"),
        candidates={
            names: qsabench.Candidate(partial(run, names), implementation="mx.contiguous")
            for names in VARIANTS
        },
        flops=_attention_flops(capture),
    )


def in_int8(capture: qsabench.Capture, q: mx.array, k: mx.array, v: mx.array) -> qsabench.Candidate:
    """The preparation and the attention in one call. Its definition is far too slow to stand in for it."""
    preparation, scale, causal = capture.preparation(), capture.scale, capture.recipe.causal
    choice = int8.choose(q, k, v, preparation, scale=scale, causal=causal)
    if choice.reason:
        raise qsabench.Skip(f"8-bit attention cannot run: {choice.reason}.")
    limit = INT8_TOLERANCE.relative_rmse
    capture.note(f"The variant int8 is lossy. By default it passes within a relative RMSE of {limit:.0%}.")
    return qsabench.Candidate(
        lambda q, k, v: head_major(int8.int8_attention(q, k, v, preparation, scale=scale, causal=causal)),
        implementation=choice.implementation,
        tolerance=INT8_TOLERANCE,
    )


def _has_int8(capture: qsabench.Capture, backend: str) -> bool:
    """Whether the 8-bit kernel can run. If not, the variant is left out: a skipped one fails a gate."""
    q, k, v = (mx.zeros((1, *capture.shape(name)), getattr(mx, capture.dtype(name))) for name in OPERANDS)
    found = int8.INT8_ATTENTION.find(q, k, v, Preparation(), capture.scale, capture.recipe.causal)
    if isinstance(found, Refusal) and backend == "cuda":
        capture.note(f"There is no variant int8 here: {found.reason}.")
    return not isinstance(found, Refusal)


def _checked(capture: qsabench.Capture, backend: str) -> qsabench.Capture:
    capture.check_attention()
    return capture.sized_for(backend)


def _fusion_case(
    capture: qsabench.Capture,
    backend: str,
    finish: Finish,
    flops: float | None = None,
    bytes: Callable[[str], float] | None = None,
) -> qsabench.Case:
    preparation = cache(capture.preparation)

    forms = _stock_forms(backend)
    stock = cache(lambda form: forms[form](preparation()))

    def option(form: str, *_: mx.array) -> Callable[..., object]:
        return _joined([(stock(form), OPERANDS)], finish)

    control = qsabench.Fastest({form: qsabench.Deferred(partial(option, form)) for form in forms})

    def variant(names: str, *operands: mx.array) -> qsabench.Candidate:
        choice = PREPARE.choose({name: operands[OPERANDS.index(name)] for name in names}, preparation())
        rest = [name for name in OPERANDS if name not in names]
        run = _joined([(choice.function, list(names)), (stock(control.ranking[0]), rest)], finish)
        return qsabench.Candidate(
            run,
            implementation=choice.implementation,
            warning=fallback_warning(choice),
            same_as_control=choice.reason is not None,
        )

    def turned_in_float32(*operands: mx.array) -> object:
        """The kernels round less than such a block, and a sharp softmax magnifies the difference."""
        plain = preparation()
        plain = replace(plain, rope=plain.rope and replace(plain.rope, dtype=mx.float32))
        return finish(*(prepare(name, x, plain) for name, x in zip(OPERANDS, operands, strict=True)))

    return qsabench.Case(
        inputs=lambda: [capture[name] for name in OPERANDS],
        reference=turned_in_float32 if capture.recipe.rope_precision == "operands" else None,
        control=control,
        candidates={names: qsabench.Deferred(partial(variant, names)) for names in VARIANTS},
        flops=flops,
        bytes=bytes,
    )


def _stock_forms(backend: str) -> dict[str, Callable[[Preparation], Part]]:
    """Compiling wins on some back ends and loses on others, so the control is chosen by trying."""

    def eager(preparation: Preparation) -> Part:
        return lambda operands: {name: prepare(name, x, preparation) for name, x in operands.items()}

    def from_tables(preparation: Preparation) -> Part:
        if backend != "cuda" or not (preparation.rope and preparation.rope.angles):
            raise qsabench.Skip("Only on CUDA does mx.fast.rope read its offset from slow host memory.")
        preparation = replace(preparation, rope=replace(preparation.rope, angles=None))
        mx.eval(preparation.arrays())
        return mx.compile(eager(preparation))

    compiled = f"stock MLX under {compile_label()}"
    return {
        "stock MLX, eager (compiling it is no faster)": eager,
        compiled: lambda preparation: mx.compile(eager(preparation)),
        f"{compiled}, RoPE from tables": from_tables,
    }


def _joined(parts: list[tuple[Part, Iterable[str]]], finish: Finish) -> Callable[..., object]:
    """A function of q, k and v in which each part prepares the operands named beside it."""
    parts = [part for part in parts if part[1]]

    def run(q: mx.array, k: mx.array, v: mx.array) -> object:
        ready = {"q": q, "k": k, "v": v}
        for part, names in parts:
            ready |= part({name: ready[name] for name in names})
        return finish(ready["q"], ready["k"], ready["v"])

    return run


def _attention_flops(capture: qsabench.Capture) -> float:
    tokens, heads, width = capture.shape("q")
    pairs = tokens * (tokens + 1) / 2 if capture.recipe.causal else tokens**2
    return 2.0 * pairs * heads * (width + capture.shape("v")[2])


def _bytes_moved(capture: qsabench.Capture, variant: str) -> float:
    """The least that a variant must move: one read and one write of each operand that is not a view."""
    preparation = capture.preparation()
    touched = {*variant, *preparation.norms, *("qk" if preparation.rope else "")}
    return 2.0 * sum(math.prod(capture.shape(name)) * capture[name].itemsize for name in touched)
