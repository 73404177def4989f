"""A machine that changes speed during a trial."""

import numpy as np

from qsabench.stats.estimate import Times

_NOTABLE_DRIFT = 0.1
_FEWEST_BLOCKS = 16


def find_drift(control: Times) -> float | None:
    """The control's change from the first quarter of the blocks to the last, if it is notable."""
    if len(control) < _FEWEST_BLOCKS:
        return None
    quarter = len(control) // 4
    best = control.min(axis=1)
    change = float(np.median(best[-quarter:]) / np.median(best[:quarter])) - 1
    return change if abs(change) > _NOTABLE_DRIFT else None
