"""A tiled matmul's configuration, and the order in which it visits its output tiles."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TileConfig:
    """`tile` is (M, N, K). `simdgroups` counts the groups of 32 threads (warps, on CUDA) that multiply.

    `walk` 0 visits the output tiles row by row. `walk` n visits bands of n tile rows, each band column
    by column, so that neighbours in time share their operands; the last band may be shorter.
    """

    tile: tuple[int, int, int]
    simdgroups: int
    walk: int = 0


def tile_at(index: int, rows: int, columns: int, walk: int) -> tuple[int, int]:
    """The (row, column) of the `index`th tile visited, among rows x columns tiles."""
    band = max(walk, 1)
    first_row = index // (band * columns) * band
    height = min(band, rows - first_row)
    within = index - first_row * columns
    return first_row + within % height, within // height
