"""What to install where MLX has no back end."""

import sys
from importlib import import_module

from qsabench.base.errors import InputError


def require_backend() -> None:
    """On Linux, the `mlx` package alone has no back end and fails to import."""
    try:
        import_module("mlx.core")
    except ImportError as error:
        commands = "  pip install mlx"
        if sys.platform != "darwin":
            commands = (
                "  pip install 'mlx[cpu]'       # any Linux machine\n"
                "  pip install 'mlx[cuda13]' 'cupti-python==13.*' 'cuda-bindings==13.*' cuda-core"
                " nvidia-ml-py  # an NVIDIA GPU\n"
                "These are qsabench's extras 'cpu' and 'cuda'. Install only one of them."
            )
        raise InputError(f"MLX has no back end here ({error}). Install one:\n{commands}") from None
