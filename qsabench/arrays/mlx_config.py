"""What `mx.config.update` has changed. MLX can neither list its configuration nor unset an entry."""

from functools import wraps
from typing import Any

# MLX keeps the default of whoever reads an entry first, so one is read only when it is about to be set.
_UNREAD = -(2**31)
_DEFAULTS = {"MLX_ENABLE_TF32": 1}


class WatchedConfig:
    """Wraps the `update` of the module `mx.config`, to learn each entry's name and its first value."""

    def __init__(self, config: Any) -> None:
        self._update = config.update
        self._first: dict[str, int] = {}
        self._now: dict[str, int] = {}

        @wraps(config.update)
        def update(name: str, value: int) -> None:
            first = (
                self._first[name] if name in self._first else config.get(name, _DEFAULTS.get(name, _UNREAD))
            )
            self._update(name, value)
            self._first[name], self._now[name] = first, value

        config.update = update

    def changes(self) -> dict[str, int]:
        return {name: value for name, value in self._now.items() if value != self._first[name]}

    def set_changes(self, changes: dict[str, int]) -> None:
        """An entry that MLX had not read before it was set stays changed, since its default is unknown."""
        for name, value in (self._first | changes).items():
            if value != _UNREAD:
                self._update(name, value)
                self._now[name] = value
