from qsabench.arrays.walk import output_leaves
from qsabench.checks import numerics


def compare(control, candidate, tolerance=None):
    """The numerics of two functions' outputs."""
    return numerics.compare(output_leaves(control), output_leaves(candidate), tolerance)
