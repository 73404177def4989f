"""Acting on an array library as soon as it is there, whoever imports it and whenever."""

from collections.abc import Callable

from wrapt import register_post_import_hook

from qsabench import arrays


def for_each_library(action: Callable[[arrays.Library], None]) -> None:
    """Call `action` for the libraries that are loaded, and for each other one when its import ends."""
    for name in arrays.LIBRARIES:
        register_post_import_hook(lambda module: action(arrays.adapter(module.__name__)), name)
