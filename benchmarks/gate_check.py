"""The small gate that this repository's CI runs end to end. Each side imports its own `workloads`.

qsabench gate benchmarks/gate_check.py --base HEAD
"""

from workloads import chain, chain_input

import qsabench


@qsabench.benchmark()
def steps() -> qsabench.Case:
    return qsabench.Case(inputs=lambda: (chain_input(),), control=chain(0))
