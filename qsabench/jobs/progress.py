"""What long work tells whoever is watching."""


class Progress:
    """A watcher of long work. This one says nothing, and the command line has one that draws."""

    def begin(self, total: int, done: int = 0) -> None:
        """There are `total` steps."""

    def working_on(self, what: str) -> None:
        """A step starts. Nothing is drawn while it runs."""

    def advance(self) -> None:
        """A step is done."""

    def say(self, text: str) -> None:
        """A remark, or a line that the user's code printed."""

    def warn(self, text: str) -> None:
        """A warning that should not wait for the end."""
