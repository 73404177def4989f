"""What an indexer keeps between calls, for one sequence."""

from dataclasses import dataclass

import mlx.core as mx

from qsabench.base.counting import ceil_div

GROWTH_STEP = 256


@dataclass(eq=False)
class IndexerCache:
    """An indexer's raw keys by position, and its block keys in `pooled`, both as [1, capacity, D].

    `offset` tokens and `pooled_len` blocks count. The indexer does not move `offset`: whoever attends
    calls `advance` afterwards.
    """

    ratio: int = 4
    offset: int = 0
    pooled_len: int = 0
    raw: mx.array | None = None
    pooled: mx.array | None = None
    # The least capacities, which also hold for a buffer that does not exist yet.
    reserved_raw: int = 0
    reserved_pooled: int = 0

    @property
    def mirror(self) -> mx.array | None:
        """The whole of `pooled`, as float32 [1, 1, D, capacity]. It costs nothing until it is read."""
        return None if self.pooled is None else self.pooled.astype(mx.float32).swapaxes(1, 2)[None]

    @property
    def first_unpooled(self) -> int:
        """The first block that a call must pool. Blocks past `offset` were trimmed or will be overwritten."""
        return min(self.pooled_len, self.offset // self.ratio)

    def advance(self, rows: int) -> None:
        self.offset += rows

    def trim(self, tokens: int) -> int:
        """Forget the last `tokens` tokens, and return how many there were. Nothing is erased or shrunk."""
        if tokens < 0:
            raise ValueError(f"cannot trim {tokens} tokens")
        trimmed = min(tokens, self.offset)
        self.offset -= trimmed
        self.pooled_len = self.first_unpooled
        return trimmed

    def reserve(self, raw: int, pooled: int) -> None:
        """Raise the capacities to `raw` tokens and `pooled` blocks. It never lowers them."""
        self.reserved_raw = max(self.reserved_raw, raw)
        self.reserved_pooled = max(self.reserved_pooled, pooled)
        if self.raw is not None:
            self.raw = padded(self.raw, raw)
        if self.pooled is not None:
            self.pooled = padded(self.pooled, pooled)


def capacity(buffer: mx.array | None) -> int:
    return 0 if buffer is None else buffer.shape[1]


def padded(buffer: mx.array, size: int) -> mx.array:
    """`buffer` with zeros added to its middle axis, up to `size`."""
    extra = size - capacity(buffer)
    return mx.pad(buffer, [(0, 0), (0, extra), (0, 0)]) if extra > 0 else buffer


def written(buffer: mx.array | None, rows: mx.array, start: int, reserved: int = 0) -> mx.array:
    """`buffer` with `rows` at `start` of the middle axis. One that is too small at least doubles."""
    end = start + rows.shape[1]
    if buffer is None:
        buffer = mx.zeros((rows.shape[0], reserved, rows.shape[2]), rows.dtype)
    if end > capacity(buffer):
        buffer = padded(buffer, max(ceil_div(end, GROWTH_STEP) * GROWTH_STEP, 2 * capacity(buffer)))
    buffer[:, start:end] = rows
    return buffer
