"""Which lane a call takes.

A lane is a layout of the selection, such as a mask or a list of block ids. All six describe the same tokens.
"""

from dataclasses import dataclass
from typing import Literal

Lane = Literal["none", "dense", "flash", "decode_tokens", "gather_rows", "flash_prefill"]

# From these sizes on, a piece of a prompt is read by block id rather than through a mask.
_LARGE_ROWS = 32
_LARGE_POS = 32768


@dataclass(frozen=True, kw_only=True)
class Routing:
    """The lanes that are switched on. With none, a selection is a dense mask.

    `large` says that this call is a large piece of a prompt. `gather` applies to calls of up to `maximum`
    rows, once there are `minimum` tokens. A `tile` above 0 scores that many rows at a time, to bound memory.
    """

    large: bool = False
    flash: bool = False
    decode: bool = False
    gather: bool = False
    minimum: int = 16384
    maximum: int = 8
    tile: int = 0

    @classmethod
    def usual(cls, rows: int, pos: int) -> "Routing":
        """What an indexer takes when its caller names no routing."""
        return cls(large=rows >= _LARGE_ROWS and pos >= _LARGE_POS, flash=True, gather=True)

    def lane(self, rows: int, pos: int) -> Lane:
        """The lane of a call that selects. Only the indexer decides on `none`."""
        if rows == 1:
            return "flash" if self.flash else "decode_tokens" if self.decode else "dense"
        if self.large:
            return "flash_prefill"
        if self.gather and rows <= self.maximum and pos + rows >= self.minimum and not 0 < self.tile < rows:
            return "gather_rows"
        return "dense"
