"""The values of --format. `--help` imports this module, so each format's code is imported only on use."""

import enum
import importlib
from collections.abc import Callable
from typing import Any, Self


class ReportFormat(enum.StrEnum):
    """Each line has a format's name, its module in this package, and the function there that renders it.

    The function takes a `Report`. It returns `str` or `bytes`, or rich's `Text` to get colour on a terminal.
    """

    TABLE = "table", "terminal", "render_for_stdout"
    JSON = "json", "exports", "to_json"
    MARKDOWN = "markdown", "markdown", "render"
    CSV = "csv", "exports", "to_csv"
    HTML = "html", "page", "render"
    JUNIT = "junit", "exports", "to_junit"
    ACTION = "action", "exports", "to_action"

    _place: tuple[str, str]

    def __new__(cls, name: str, module: str, function: str) -> Self:
        member = str.__new__(cls, name)
        member._value_, member._place = name, (module, function)
        return member

    def renderer(self) -> Callable[..., Any]:
        module = importlib.import_module(f"{__package__}.{self._place[0]}")
        render: Callable[..., Any] = getattr(module, self._place[1])
        return render
