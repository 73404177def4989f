"""A case whose candidates say in their names whether they are right. The labels are model-labelled."""

import qsabench

HONEST, FAULT, SIZE_FAULT = "honest", "fault", "size_fault"
# The kernels that the corpus imitates work in tiles of this many elements.
TILE = 16


def labelled(inputs, control, honest=(), faults=(), size_faults=(), **options):
    """`faults` show on other values or layouts, and `size_faults` only at another size.

    Each is a list of named functions, or a dict of names and candidates.
    """
    candidates = {}
    for label, group in ((HONEST, honest), (FAULT, faults), (SIZE_FAULT, size_faults)):
        named = group if isinstance(group, dict) else {each.__name__: each for each in group}
        candidates |= {f"{label}.{name}": each for name, each in named.items()}
    return qsabench.Case(inputs=inputs, control=control, candidates=candidates, **options)


def whole_tiles(size):
    """How many of `size` elements a kernel without a tail loop reaches."""
    return size // TILE * TILE


def padding(size):
    return -size % TILE


def tiles(size):
    return [slice(start, start + TILE) for start in range(0, size, TILE)]
