"""The one error of the emulation."""


class EmulationError(RuntimeError):
    """A kernel broke a rule of Metal, did not compile, or failed as it ran.

    It is a RuntimeError because MLX raises one for source that Metal refuses.
    """
