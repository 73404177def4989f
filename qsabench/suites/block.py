"""A whole diffusion block: the best stock MLX against our kernels, one at a time and all together."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.capture.layout import LINEARS
from qsabench.capture.preparation import OPERANDS
from qsabench.kernels.dispatch import Choice
from qsabench.kernels.int8 import Int8Weight, group_for
from qsabench.kernels.matmul import linear, plain
from qsabench.kernels.matmul.plain import Activation, Epilogue, QuantizedWeight, Weight, each_array
from qsabench.kernels.norm import fast as norm
from qsabench.kernels.prepare import qkv
from qsabench.kernels.prepare.fused import compile_label
from qsabench.machine.memory import shortage
from qsabench.suites.block_steps import BlockSteps, BlockWeights, forward, unfused
from qsabench.suites.quantisation import BITS, quantisation

VARIANTS = ("norm", "prepare", "matmul", "swiglu", "residual", "all")
# int8 needs every product, and gains from the norm only together with them.
INT8_VARIANTS = ("matmul", "all")
_CPU_TOKENS = 8
# Two timesteps of three modalities.
_MODULATION_ROWS = 6
# Four products in a row, each with an error of up to 1.5%, and a softmax that magnifies the first.
_INT8_TOLERANCE = qsabench.Tolerance(relative_rmse=0.05)

Block = Callable[[mx.array, mx.array, mx.array], mx.array]


@qsabench.benchmark(cases=[{}, {"bits": 8}])
def block(
    capture: qsabench.Capture, backend: str, bits: int | None = None, int8: bool = False
) -> qsabench.Case:
    """Norm, modulation, qkv, preparation, attention, output projection and a SwiGLU MLP."""
    if bits is not None and (type(bits) is not int or bits not in BITS):
        raise qsabench.InputError(f"bits={bits} is not available. Choose from: {', '.join(map(str, BITS))}.")
    if type(int8) is not bool:
        raise qsabench.InputError(f"int8={int8} is not available. Choose from: true, false.")
    bits = quantisation(capture, bits)[0]
    capture = _checked(capture, backend, bits, int8)
    weights = cache(partial(block_weights, capture, bits))
    our_weights = cache(lambda: in_int8(weights())) if int8 else weights
    # Each form is whether to compile it, and whether its projections are apart.
    compiled = f"stock MLX under {compile_label()}"
    forms = {
        compiled: (True, False),
        f"{compiled}, a matmul for each of q, k, v, gate and value": (True, True),
        "stock MLX, eager (compiling it is no faster)": (False, False),
    }

    def built(form: str, steps: BlockSteps, given: Callable[[], BlockWeights] = weights) -> Block:
        function = partial(forward, steps, given())
        return mx.compile(function) if forms[form][0] else function

    @cache
    def stock(form: str) -> Block:
        return built(form, unfused(plain.matmul, apart=forms[form][1]))

    control = qsabench.Fastest({form: qsabench.Deferred(lambda *_, form=form: stock(form)) for form in forms})

    def variant(name: str, *inputs: mx.array) -> qsabench.Candidate:
        form = control.ranking[0]
        choices: list[tuple[str, Choice[Any]]] = []
        # This only builds a graph, which shows what each step chooses.
        forward(with_kernels(name, forms[form][1], choices, int8), our_weights(), *inputs)
        reasons = {step: choice.reason for step, choice in choices if choice.reason}
        fallbacks = "; ".join(f"{step}: {reason}" for step, reason in reasons.items())
        is_stock = not int8 and all(choice.reason for _, choice in choices)
        return qsabench.Candidate(
            stock(form)
            if is_stock
            else built(form, with_kernels(name, forms[form][1], int8=int8), our_weights),
            implementation=_label(choices),
            warning=f"Plain MLX stands in for {fallbacks}." if reasons and backend != "cpu" else None,
            same_as_control=is_stock,
            tolerance=_INT8_TOLERANCE if int8 else None,
        )

    def dequantized(*_: mx.array) -> qsabench.Candidate:
        form = control.ranking[0]
        steps = unfused(decoded_matmul, apart=forms[form][1])
        return qsabench.Candidate(built(form, steps), implementation="stock MLX: mx.dequantize, then matmul")

    names = INT8_VARIANTS if int8 else VARIANTS
    candidates = {name: qsabench.Deferred(partial(variant, name)) for name in names}
    return qsabench.Case(
        inputs=partial(_inputs, capture, backend),
        control=control,
        candidates=candidates | ({"dequantize": qsabench.Deferred(dequantized)} if bits and not int8 else {}),
        # The fused steps round less often than stock MLX, so the sides may differ by more than either errs.
        reference=lambda *inputs: _in_float32(weights(), *inputs),
        flops=_flops(capture),
        items=(capture.shape("qkv")[0], "tok"),
    )


def block_weights(capture: qsabench.Capture, bits: int | None) -> BlockWeights:
    linears: dict[str, Weight] = {}
    for name in LINEARS:
        dense = capture.weight(name)
        linears[name] = QuantizedWeight.of(dense, bits, quantisation(capture, bits)[1]) if bits else dense
        mx.eval(plain.arrays_of(linears[name]))
    norms = tuple(_seeded(capture, (), seed, mean=1.0, spread=0.1) for seed in (2, 3))
    mx.eval(norms)
    heads, head_width = tuple(capture.shape(name)[1] for name in OPERANDS), capture.shape("q")[2]
    preparation = capture.preparation()
    return BlockWeights(linears, norms, preparation, heads, head_width, capture.scale, capture.recipe.causal)


def in_int8(weights: BlockWeights) -> BlockWeights:
    linears: dict[str, Weight] = {}
    for name, weight in weights.linears.items():
        linears[name] = Int8Weight.of(plain.decoded(weight))
        mx.eval(plain.arrays_of(linears[name]))
    return replace(weights, linears=linears)


def with_kernels(
    variant: str, apart: bool, choices: list[tuple[str, Choice[Any]]] | None = None, int8: bool = False
) -> BlockSteps:
    """The stock steps, with ours for those that the variant names. `choices` collects what each one runs."""

    def step(
        call: Callable[..., Any], choose: Callable[..., Choice[Any]], **fixed: bool
    ) -> Callable[..., Any]:
        if choices is None:
            return partial(call, **fixed)

        def watched(*arguments: Any, **options: Any) -> Any:
            choices.append((call.__name__, choose(*arguments, **options, **fixed)))
            return call(*arguments, **options, **fixed)

        return watched

    product = step(linear.linear, partial(linear.choose, Epilogue.NONE))
    if variant == "matmul":
        return unfused(product, apart)
    ours = BlockSteps(
        norm=step(norm.modulated_norm, norm.choose, int8=int8),
        project=unfused(product).project,
        prepare=step(qkv.prepare_qkv, lambda q, k, _v, preparation: qkv.choose(q, k, preparation)),
        swiglu=step(linear.swiglu, partial(linear.choose, Epilogue.SWIGLU)),
        gated_residual=step(linear.gated_residual, partial(linear.choose, Epilogue.RESIDUAL)),
    )
    if variant == "all":
        return ours
    field = "gated_residual" if variant == "residual" else variant
    return replace(unfused(plain.matmul, apart), **{field: getattr(ours, field)})


def decoded_matmul(x: Activation, weight: Weight) -> mx.array:
    return plain.matmul(x, plain.decoded(weight))


def _checked(capture: qsabench.Capture, backend: str, bits: int | None, int8: bool) -> qsabench.Capture:
    capture.require(*LINEARS)
    capture.check_attention()
    if backend == "cpu" and capture.name == "sample" and capture.recipe.tokens is None:
        capture.note(f"Sized for MLX's slow CPU back end: the first {_CPU_TOKENS} tokens.")
        capture = capture.changed(tokens=_CPU_TOKENS)
    if backend == "cpu" and bits:
        capture.note("With bits, in float32: MLX's quantised matmul on the CPU adds up in its input's dtype.")
        capture = capture.changed(dtype="float32")
    capture = capture.sized_for(backend)

    width, hidden = capture.shape("qkv")[1], capture.shape("fc2")[1]
    q, k, v = (math.prod(capture.shape(name)[1:]) for name in OPERANDS)
    wanted = {
        "qkv": (q + k + v, width),
        "out": (width, q),
        "fc1": (2 * hidden, width),
        "fc2": (width, hidden),
    }
    for name, shape in wanted.items():
        if (found := capture.weight_shape(name)) != shape:
            raise qsabench.InputError(
                f"{capture.name}: {name}'s weight is {list(found)}, and a block with a SwiGLU MLP needs "
                f"{list(shape)}. Use another capture."
            )
        if int8:
            group_for(shape[1])
        if bits and shape[1] % (group_size := quantisation(capture, bits)[1]):
            raise qsabench.InputError(
                f"{name} is {shape[1]} wide, which groups of {group_size} do not divide."
            )
    capture.note("The modulation and the weights of the block's two norms are seeded random values.")
    return capture


def _inputs(capture: qsabench.Capture, backend: str) -> tuple[mx.array, mx.array, mx.array]:
    if reason := shortage(_peak_bytes(capture, backend)):
        raise qsabench.Skip(f"{reason} --capture sample-large follows the memory.")
    tokens = capture.shape("qkv")[0]
    # A packed sequence has its text, audio and video in runs.
    index = mx.arange(tokens) * _MODULATION_ROWS // tokens
    return capture["qkv"], _seeded(capture, (2, 3, _MODULATION_ROWS), seed=1, mean=0.0, spread=0.5), index


def _seeded(
    capture: qsabench.Capture, rows: tuple[int, ...], seed: int, mean: float, spread: float
) -> mx.array:
    values = mx.random.normal(
        (*rows, capture.shape("qkv")[1]), loc=mean, scale=spread, key=mx.random.key(seed)
    )
    return values.astype(getattr(mx, capture.dtype("qkv")))


def _in_float32(weights: BlockWeights, x: mx.array, modulation: mx.array, index: mx.array) -> mx.array:
    def wide(array: mx.array) -> mx.array:
        return array if array.dtype == mx.uint32 else array.astype(mx.float32)

    norms = {name: wide(weight) for name, weight in weights.preparation.norms.items()}
    weights = replace(
        weights,
        linears={name: each_array(wide, weight) for name, weight in weights.linears.items()},
        norms=tuple(map(wide, weights.norms)),
        preparation=replace(weights.preparation, norms=norms),
    )
    return forward(unfused(decoded_matmul), weights, wide(x), wide(modulation), index)


def _label(choices: list[tuple[str, Choice[Any]]]) -> str:
    """Each implementation, with the steps that it runs."""
    steps: dict[str, dict[str, None]] = {}
    for step, choice in choices:
        steps.setdefault(choice.implementation, {})[step] = None
    return "; ".join(f"{implementation}: {', '.join(names)}" for implementation, names in steps.items())


def _flops(capture: qsabench.Capture) -> float:
    tokens, heads, head_width = capture.shape("q")
    pairs = tokens * (tokens + 1) / 2 if capture.recipe.causal else tokens**2
    return 2.0 * tokens * _parameters(capture) + 4.0 * pairs * heads * head_width


def _parameters(capture: qsabench.Capture) -> int:
    return sum(math.prod(capture.weight_shape(name)) for name in LINEARS)


def _peak_bytes(capture: qsabench.Capture, backend: str) -> float:
    """The reference needs the most: the weights and their float32 copies, and each product about twice."""
    tokens, heads, _ = capture.shape("q")
    outputs = tokens * sum(capture.weight_shape(name)[0] for name in LINEARS)
    # On CUDA, attention in float32 holds its scores and their softmax.
    scores = heads * tokens**2 if backend == "cuda" else 0
    return 8.0 * (_parameters(capture) + outputs + scores)
