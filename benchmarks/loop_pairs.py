"""The pairs of `loop_agreement.py`: kinds of real code on which a benchmark and a loop easily disagree."""

import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np

import qsabench
from qsabench import Candidate
from qsabench.case.case import resolve
from qsabench.suites.attention import attention


def mlx_wait(arrays: Any) -> None:
    """`mx.eval` alone can return while MLX still holds a buffer, which the next update then copies."""
    mx.async_eval(arrays)
    mx.synchronize()


@dataclass
class LoopPair:
    """In the loop, `submit` gets each step's outputs and state, and `wait` ends a stretch."""

    control: Any
    candidate: Any
    inputs: tuple[Any, ...]
    state: Callable[[], Any] | None = None
    steps: int = 1
    submit: Callable[[Any], object] = mx.async_eval
    wait: Callable[[Any], object] = mlx_wait

    def __post_init__(self) -> None:
        self.control, self.candidate = (resolve(side, self.inputs) for side in (self.control, self.candidate))
        self.wait(self.inputs)


def cache_append(gpu: bool) -> LoopPair:
    past, width = (16384, 128) if gpu else (1024, 64)

    def concatenating(new: mx.array, cache: dict[str, Any]) -> mx.array:
        cache["keys"] = mx.concatenate([cache["keys"], new], 1)
        return cache["keys"][:, -4:]

    def in_place(new: mx.array, cache: dict[str, Any]) -> mx.array:
        cache["length"] = end = cache["length"] + 1
        cache["keys"][:, end - 1 : end] = new
        return cache["keys"][:, end - 4 : end]

    def filled(length: int) -> dict[str, Any]:
        return {"keys": mx.contiguous(mx.zeros((8, length, width))), "length": past}

    candidate = Candidate(in_place, state=partial(filled, 2 * past))
    return LoopPair(concatenating, candidate, (mx.ones((8, 1, width)),), partial(filled, past), 16, mlx_wait)


def cache_in_a_closure(gpu: bool) -> LoopPair:
    length, width = (16384, 128) if gpu else (1024, 64)
    past, buffer = (mx.contiguous(mx.zeros((8, size, width))) for size in (length, 4 * length))

    def in_place(new: mx.array) -> mx.array:
        buffer[:, length : length + 1] = new
        return buffer[:, : length + 1]

    return LoopPair(
        lambda new: mx.concatenate([past, new], 1), in_place, (mx.ones((8, 1, width)),), submit=mlx_wait
    )


def decode_step(gpu: bool) -> LoopPair:
    def step(token: mx.array, cache: list[mx.array]) -> mx.array:
        cache[0] = mx.concatenate([cache[0], token], 2)
        return mx.fast.scaled_dot_product_attention(token, cache[0], cache[0], scale=0.125)

    return LoopPair(
        step, step, (mx.random.normal((1, 4, 1, 64)),), lambda: [mx.random.normal((1, 4, 256, 64))], 16
    )


def adam_step(gpu: bool) -> LoopPair:
    width = 2048 if gpu else 64

    def step(x: mx.array, state: list[Any]) -> mx.array:
        model, optimiser = state[:2]
        loss, gradients = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimiser.update(model, gradients)
        return loss

    def make() -> list[Any]:
        optimiser = optimizers.Adam(1e-3)
        return [nn.Linear(width, width), optimiser, optimiser.state]

    return LoopPair(step, step, (mx.random.normal((16, width)),), make, 4)


def sampler(gpu: bool) -> LoopPair:
    return LoopPair(
        mx.random.categorical, mx.random.categorical, (mx.random.normal((64 if gpu else 1, 32000)),)
    )


def lazy_prefill(gpu: bool) -> LoopPair:
    """The candidate only leaves it to the loop to evaluate the cache."""

    def prefill(start: Callable[[Any], None], x: mx.array, cache: dict[str, Any]) -> mx.array:
        cache["keys"] = mx.tanh(x @ x)
        start(cache["keys"])
        return x[0] + 1

    x = mx.random.normal((4096, 4096) if gpu else (128, 128))
    return LoopPair(partial(prefill, mx.async_eval), partial(prefill, lambda _: None), (x,), dict, 4)


def host_wait(gpu: bool) -> LoopPair:
    def waiting(x: mx.array) -> mx.array:
        time.sleep(0.002)
        return mx.abs(x)

    return LoopPair(mx.abs, waiting, (mx.random.normal((2**24 if gpu else 2**18,)),))


def launch_bound_chain(gpu: bool) -> LoopPair:
    def chain(x: mx.array) -> mx.array:
        for _ in range(20):
            x = mx.abs(-x)
        return x

    return LoopPair(chain, mx.compile(chain), (mx.random.normal((1024,)),))


def memory_bound(gpu: bool) -> LoopPair:
    """The outputs are small. A deep queue of large ones would time the system's page faults on a CPU."""

    def three_passes(x: mx.array) -> mx.array:
        return mx.maximum(mx.maximum(x.max(), x.max()), x.max())

    return LoopPair(three_passes, mx.max, (mx.random.normal((2**26 if gpu else 2**23,)),))


def our_attention(variant: str, gpu: bool) -> LoopPair:
    case = attention(qsabench.load_capture("sample"), "cuda" if gpu else "cpu")
    inputs = case.make_inputs()
    # This races the control's options, as a run does.
    qsabench.measure(case.control, case.candidates[variant], *inputs, blocks=1)
    return LoopPair(case.control, case.candidates[variant], inputs)


def in_place_in_numpy(gpu: bool) -> LoopPair:
    def copying(x: Any, total: list[Any]) -> None:
        total[0] = total[0].copy()
        total[0] += x

    def in_place(x: Any, total: list[Any]) -> None:
        total[0] += x

    x = np.ones(2**16)
    return LoopPair(copying, in_place, (x,), lambda: [x.copy()], 64, lambda _: None, lambda _: None)


def jax_jit(gpu: bool) -> LoopPair:
    import jax

    def work(x: Any) -> Any:
        return abs(-abs(-x))

    last = [x := jax.random.normal(jax.random.key(0), (2**24 if gpu else 2**20,))]

    def keep(outputs: Any) -> None:
        last[0] = outputs

    return LoopPair(work, jax.jit(work), (x,), submit=keep, wait=lambda _: jax.block_until_ready(last))


def cupy_passes(gpu: bool) -> LoopPair:
    import cupy

    x = cupy.linspace(-1, 1, 2**24, dtype=cupy.float32)
    wait = cupy.cuda.Device().synchronize
    return LoopPair(lambda x: abs(-abs(x)), cupy.abs, (x,), submit=lambda _: None, wait=lambda _: wait())


def graph_replay(gpu: bool) -> LoopPair:
    import torch

    def chain(x: Any) -> Any:
        for _ in range(20):
            x = x.neg().abs()
        return x

    x, graph = torch.randn(4096, device="cuda"), torch.cuda.CUDAGraph()
    chain(x)
    with torch.cuda.graph(graph):
        captured = chain(x)

    def replay(_: Any) -> Any:
        graph.replay()
        return captured

    return LoopPair(chain, replay, (x,), submit=lambda _: None, wait=lambda _: torch.cuda.synchronize())


def pairs_for(backend: str) -> dict[str, Callable[[], LoopPair]]:
    gpu = backend != "cpu"
    pairs = {
        "KV cache written in place": cache_append,
        "the same, in a closure": cache_in_a_closure,
        "decode step against itself": decode_step,
        "Adam step against itself": adam_step,
        "sampler against itself": sampler,
        "prefill that leaves its cache lazy": lazy_prefill,
        "2 ms wait on the host": host_wait,
        "launch-bound chain, compiled": launch_bound_chain,
        "memory-bound, one pass for three": memory_bound,
        "NumPy in place": in_place_in_numpy,
    }
    for variant in ("q", "k", "kv") if gpu else ("qkv",):
        pairs[f"attention on sample, {variant}"] = partial(our_attention, variant)
    if backend == "cuda":
        pairs |= {"torch CUDA-graph replay": graph_replay, "CuPy, one pass for three": cupy_passes}
    if importlib.util.find_spec("jax"):
        pairs["JAX under jit"] = jax_jit
    return {name: partial(make, gpu) for name, make in pairs.items()}
