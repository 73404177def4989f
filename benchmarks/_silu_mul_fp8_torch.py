"""`silu_mul_fp8` in Helion and under `torch.compile`, with the roundings of our plain version.

Neither clamps: Triton's conversion to fp8 saturates by itself. Run as a script, with a table and shapes
written as WIDTHxTOKENS, this compiles both for those shapes into the caches on disk.
"""

import sys
from collections.abc import Callable
from typing import Any

import helion
import helion.language as hl
import torch
import torch._dynamo
import torch._inductor.config

from qsabench.tables.lookup import lookup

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


def in_helion(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    # A model has one width, and as a constant it lets Triton use wide loads.
    tokens, width = x.size(0), hl.specialize(x.size(1)) // 2
    gates, ups = x[:, :width], x[:, width:]
    codes = torch.empty([tokens, width], dtype=torch.float8_e4m3fn, device=x.device)
    # The loads come in the order of a config's eviction policies: gate, up, scale.
    for rows, columns in hl.tile([tokens, width]):
        activation = torch.nn.functional.silu(gates[rows, columns].to(torch.float32)).to(x.dtype)
        product = activation * ups[rows, columns]
        factor = 1.0 / hl.load(scale, [0])
        codes[rows, columns] = (product.to(torch.float32) * factor).to(codes.dtype)
    return codes


def compiled() -> Peer:
    # Inductor would otherwise stay in float32 throughout, and skip the two middle roundings.
    return torch.compile(in_torch, fullgraph=True, dynamic=False, options={"emulate_precision_casts": True})


def helion_with(table: str, width: int, tokens: int) -> Peer:
    """With a dynamic token count, as vLLM runs its own kernel, and every field of the table's config."""
    shape = {"intermediate": width, "numtokens": tokens}
    fields: dict[str, Any] = lookup(table, torch.cuda.get_device_name(), shape).config
    return helion.kernel(in_helion, config=helion.Config(**fields), static_shapes=False)


def compile_for(table: str, width: int, tokens: int) -> None:
    x = torch.zeros((tokens, 2 * width), dtype=torch.bfloat16, device="cuda")
    scale = torch.ones(1, device="cuda")
    compiled()(x, scale)
    helion_with(table, width, tokens)(x, scale)


if __name__ == "__main__":
    for size in sys.argv[2:]:
        compile_for(sys.argv[1], *map(int, size.split("x")))
