"""The benchmark behind scalars.jsonl, which the first release recorded: never record it again."""

import numpy as np

import qsabench


@qsabench.benchmark()
def scalars():
    return qsabench.Case(inputs=(np.arange(4.0), (0.5, 2)), control=lambda x, pair: (x[3] * pair[0], pair[1]))
