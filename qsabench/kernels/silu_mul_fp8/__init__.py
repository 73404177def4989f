"""SiLU of the gate, times the up values, quantised to fp8."""

import importlib
import sys
from types import ModuleType
from typing import Any


class _Callable(ModuleType):
    """This package has the name of its call, so `kernels.silu_mul_fp8(x, scale)` reaches the package."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return importlib.import_module(f"{__name__}.kernel").silu_mul_fp8(*args, **kwargs)


sys.modules[__name__].__class__ = _Callable
