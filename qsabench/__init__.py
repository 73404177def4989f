"""Is the candidate faster than the control, and does it compute the same?

The public names are listed in `__init__.pyi`. Each is imported on first use, so that commands which need no
MLX do not wait for it.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
