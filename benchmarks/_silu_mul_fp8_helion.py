"""`silu_mul_fp8` in Helion, with the roundings of our plain version."""

from collections.abc import Callable
from typing import Any

import helion
import helion.language as hl
import torch

from qsabench.tables.lookup import lookup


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


def helion_with(table: str, width: int, tokens: int) -> Callable[..., torch.Tensor]:
    """With a dynamic token count, as vLLM runs its own kernel, and every field of the table's config."""
    shape = {"intermediate": width, "numtokens": tokens}
    fields: dict[str, Any] = lookup(table, torch.cuda.get_device_name(), shape).config
    return helion.kernel(in_helion, config=helion.Config(**fields), static_shapes=False)
