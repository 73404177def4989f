"""`silu_mul_fp8` under `torch.compile`, with the roundings of our plain version.

It does not clamp: Triton's conversion to fp8 saturates by itself. Run as a script, with a table and shapes
written as WIDTHxTOKENS, this compiles it for those shapes into the caches on disk. Unless the table is "",
it compiles Helion's kernel too.
"""

import importlib
import sys
from collections.abc import Callable

import torch
import torch._dynamo
import torch._inductor.config

Peer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# Every static shape is a recompilation, and past the limit Dynamo would run the rest eagerly.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
torch._dynamo.config.fail_on_recompile_limit_hit = True
# Inductor times a few launch configs on the first call. The process that measures must do that itself,
# on a quiet GPU, and not inherit the picks of many processes that compiled at once.
torch._inductor.config.autotune_local_cache = False
torch._inductor.config.compile_threads = 1


def in_torch(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    product = torch.nn.functional.silu(gate) * up
    return (product.float() * scale.reciprocal()).to(torch.float8_e4m3fn)


def compiled() -> Peer:
    # Inductor would otherwise stay in float32 throughout, and skip the two middle roundings.
    return torch.compile(in_torch, fullgraph=True, dynamic=False, options={"emulate_precision_casts": True})


def helion_with(table: str, width: int, tokens: int) -> Peer:
    """Helion is imported here, so that the other peer runs without it."""
    return importlib.import_module("_silu_mul_fp8_helion").helion_with(table, width, tokens)


def compile_for(table: str, width: int, tokens: int) -> None:
    x = torch.zeros((tokens, 2 * width), dtype=torch.bfloat16, device="cuda")
    scale = torch.ones(1, device="cuda")
    compiled()(x, scale)
    if table:
        helion_with(table, width, tokens)(x, scale)


if __name__ == "__main__":
    for size in sys.argv[2:]:
        compile_for(sys.argv[1], *map(int, size.split("x")))
