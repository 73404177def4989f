"""The CPU kernel of the preparation at 2,048 tokens, against a plain copy and against `torch.compile`.

    python benchmarks/cpu_prepare.py --out results/cpu-prepare-peers.json

It takes the flags of `qsabench run`, and the second peer needs torch. The peer is the control, so a speedup
above 1 is ours. Against the copy, which moves the same bytes, the speedup is our share of its GB/s.

The clock is `wall` unless --clock names another. The peers outside MLX finish each call before the next, and
reuse memory that is in the cache, while each queued call of MLX holds outputs of its own.

`block=sample` is the built-in capture. `block=normed` gives it a q/k norm, and RoPE from tables.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

import qsabench
from qsabench.capture.preparation import OPERANDS, Preparation
from qsabench.kernels.prepare.fused import PREPARE, fallback_warning

TOKENS = 2048
BLOCKS = ("sample", "normed")


@qsabench.benchmark(block=BLOCKS, by=("mlx", "memcpy"))
def copy(capture: qsabench.Capture, backend: str, block: str, by: str) -> qsabench.Case:
    """MLX's copy pays for its call and its new outputs, as our kernel does. `memcpy` pays for neither."""
    operands, preparation = _work(capture, backend, block)

    def comparable(outputs: Any) -> np.ndarray:
        """Only v is the same on both sides. The other peer, and `attention-prepare`, check q and k."""
        v = outputs[2]
        return np.frombuffer(mx.contiguous(v[0].swapaxes(0, 1)) if v.ndim == 4 else v, np.uint8).copy()

    return _case(operands, preparation, _copy_by_mlx if by == "mlx" else _memcpy, comparable)


def _copy_by_mlx(*given: mx.array) -> qsabench.Candidate:
    """MLX has no plain copy of its own, but makes one to update an array that is still in use."""
    start = mx.array([0])
    return qsabench.Candidate(
        lambda *arrays: [mx.slice_update(x, x[:1, :1, :1], start, axes=(0,)) for x in arrays],
        implementation="a copy by MLX",
    )


def _memcpy(*given: mx.array) -> qsabench.Candidate:
    targets = [np.empty(x.nbytes, np.uint8) for x in given]

    def run(*arrays: mx.array) -> list[np.ndarray]:
        for target, x in zip(targets, arrays, strict=True):
            np.copyto(target, np.frombuffer(x, np.uint8))
        return targets

    return qsabench.Candidate(run, implementation="memcpy into the same buffers")


@qsabench.benchmark(block=BLOCKS, threads=("one", "all"))
def torch_compile(capture: qsabench.Capture, backend: str, block: str, threads: str) -> qsabench.Case:
    """`threads` are torch's. Our kernel has one, like MLX's own."""
    operands, preparation = _work(capture, backend, block)
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise qsabench.Skip("This peer needs torch, which is not installed.") from None

    def peer(*_: mx.array) -> qsabench.Candidate:
        usual = _usual_threads(torch)
        torch.set_num_threads(1 if threads == "one" else usual)
        torch.compiler.reset()
        compiled = torch.compile(_in_torch(torch, preparation), dynamic=False, fullgraph=True)
        label = f"torch.compile {torch.__version__}, static shapes, threads: {torch.get_num_threads()}"
        return qsabench.Candidate(lambda *arrays: compiled(*arrays[3:]), implementation=label)

    def comparable(outputs: Any) -> list[mx.array]:
        dtype = operands[0].dtype
        return [y if isinstance(y, mx.array) else mx.array(y.float().numpy()).astype(dtype) for y in outputs]

    return _case([*operands, *(_tensor(torch, x) for x in operands)], preparation, peer, comparable)


@cache
def _usual_threads(torch: Any) -> int:
    """Remembered, since the cases change it."""
    return torch.get_num_threads()


def _work(capture: qsabench.Capture, backend: str, block: str) -> tuple[list[mx.array], Preparation]:
    if backend != "cpu":
        raise qsabench.Skip("This measures the CPU kernel. Add --set backend=cpu.")
    capture = capture.changed(tokens=capture.recipe.tokens or TOKENS)
    operands, preparation = [capture[name] for name in OPERANDS], capture.preparation()
    if block == "normed":
        capture.note("The norm weights of block=normed are seeded random values.")
        width, dtype = operands[0].shape[2], operands[0].dtype
        norms = {name: mx.random.normal((width,), loc=1, scale=0.1).astype(dtype) for name in "qk"}
        rope = preparation.rope and replace(preparation.rope, angles=None)
        preparation = replace(preparation, norms=norms, rope=rope)
    return operands, preparation


def _case(
    inputs: list[Any],
    preparation: Preparation,
    peer: Callable[..., qsabench.Candidate],
    view: Callable[[Any], Any],
) -> qsabench.Case:
    def ours(q: mx.array, k: mx.array, v: mx.array, *_: Any) -> qsabench.Candidate:
        choice = PREPARE.choose({"q": q, "k": k, "v": v}, preparation)
        return qsabench.Candidate(
            lambda q, k, v, *_: list(choice.function({"q": q, "k": k, "v": v}).values()),
            implementation=choice.implementation,
            warning=fallback_warning(choice),
        )

    return qsabench.Case(
        inputs=inputs,
        control=qsabench.Deferred(peer),
        candidates={"kernel": qsabench.Deferred(ours)},
        view=view,
        bytes=2 * sum(x.nbytes for x in inputs[:3]),
    )


def _tensor(torch: Any, x: mx.array) -> Any:
    return torch.from_numpy(np.array(x.astype(mx.float32))).to(getattr(torch, str(x.dtype).split(".")[-1]))


def _in_torch(torch: Any, preparation: Preparation) -> Callable[..., list[Any]]:
    """The preparation in float32, with contiguous [1, heads, tokens, width] outputs."""
    rope, norms = preparation.rope, {name: _tensor(torch, x) for name, x in preparation.norms.items()}
    if not rope or rope.interleaved:
        raise qsabench.Skip("The peer is written for RoPE that pairs a head's halves.")
    cos, sin = (_tensor(torch, table)[:, None] for table in (rope.cos, rope.sin))
    half, eps = rope.width // 2, preparation.eps

    def prepare(name: str, x: Any) -> Any:
        y = x.float()
        if name in norms:
            y = y * torch.rsqrt((y * y).mean(-1, keepdim=True) + eps) * norms[name].float()
        if name != "v":
            a, b = y[..., :half], y[..., half : 2 * half]
            y = torch.cat([a * cos - b * sin, a * sin + b * cos, y[..., 2 * half :]], -1)
        return y.to(x.dtype).transpose(0, 1).contiguous()[None]

    return lambda q, k, v: [prepare("q", q), prepare("k", k), prepare("v", v)]


if __name__ == "__main__":
    from qsabench.cli import main

    sys.argv[1:1] = ["run", __file__, "--clock", "wall"]
    main()
