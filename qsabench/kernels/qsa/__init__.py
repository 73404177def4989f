"""Qwen Sparse Attention: an indexer picks blocks of earlier tokens, and attention reads only those."""

from qsabench.kernels.qsa.cache import IndexerCache
from qsabench.kernels.qsa.compiled import CompiledIndexer
from qsabench.kernels.qsa.graph_cache import Budgets, Mode
from qsabench.kernels.qsa.indexer import Indexer
from qsabench.kernels.qsa.layer import Attention, AttentionCache, attend_selection
from qsabench.kernels.qsa.parts import Config, Kernels, Weights
from qsabench.kernels.qsa.plain import Rotation
from qsabench.kernels.qsa.projection import Dense, Quantized
from qsabench.kernels.qsa.routing import Lane, Routing
from qsabench.kernels.qsa.selection import Selection, select

__all__ = [
    "Attention",
    "AttentionCache",
    "Budgets",
    "CompiledIndexer",
    "Config",
    "Dense",
    "Indexer",
    "IndexerCache",
    "Kernels",
    "Lane",
    "Mode",
    "Quantized",
    "Rotation",
    "Routing",
    "Selection",
    "Weights",
    "attend_selection",
    "select",
]
