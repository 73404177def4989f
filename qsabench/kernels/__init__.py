"""Fused calls for a model, each with a plain MLX definition beside its CUDA and Metal kernels.

__init__.pyi lists the public names. They are imported on first use, so that one operator's module does not
load all the others. dispatch.py says how a kernel is chosen, and registry.py lists the operators.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
