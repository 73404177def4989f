"""How every operator chooses between its kernels and its fallback.

An `Operator` is something to compute, such as the fused preparation. A `Kernel` is one way to compute it on
one back end. `Operator.choose` takes the same steps for all of them:

1. `no_gain`: would MLX's own operations be as quick for these arguments?
2. `unsupported`: can the kernel take these arguments on this machine, and if not, why?
3. `probe`: does it give the right answer on a small input?
4. `bind`: plan and compile it, and return the function to call.
5. If every kernel refused, fall back to MLX's own operations, and keep the reason.

All the slow work belongs in these steps, so that the bound function has only to launch.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache, wraps
from typing import Any, Generic, ParamSpec, TypeVar, cast

from mlx.core import array, zeros

from qsabench.machine.backend import active_backend

# The arguments for which an operator's kernel is chosen, and the type of the function that results.
Args = ParamSpec("Args")
Function = TypeVar("Function")
_Binder = TypeVar("_Binder", bound=Callable[..., Any])

_SHAPES_KEPT = 4096
# Marks the key of an array. A plain tuple is made far quicker than a named one, and every launch makes some.
_ARRAY = object()


@dataclass(frozen=True)
class Refusal:
    """Why a kernel is not used. `probe_failed` means that it should have worked here, but did not."""

    reason: str
    probe_failed: bool = False


@dataclass(frozen=True)
class Choice(Generic[Function]):
    """The function to call, and its label in results. `reason` is set only for a fallback, and says why."""

    function: Function
    implementation: str
    reason: str | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Kernel(Generic[Args, Function]):
    """One implementation of an operator. Its functions all take the operator's arguments.

    All but `bind` return a reason, or None if all is well. A kernel without a probe is trusted.
    """

    backend: str
    label: str
    unsupported: Callable[Args, str | None]
    bind: Callable[Args, Function]
    probe: Callable[Args, str | None] | None = None
    no_gain: Callable[Args, str | None] | None = None

    def refusal(self, *args: Args.args, **kwargs: Args.kwargs) -> Refusal | None:
        """Why this kernel must not be bound to these arguments, or None if it may be."""
        if reason := self.unsupported(*args, **kwargs):
            return Refusal(reason)
        if self.probe and (reason := self.probe(*args, **kwargs)):
            return Refusal(reason, probe_failed=True)
        return None


def outline_of(*args: Any) -> Hashable:
    """Each array's shape and dtype, and the value of any other argument, which must be hashable."""
    return tuple([(_ARRAY, x.shape, x.dtype) if isinstance(x, array) else x for x in args])


class Operator(Generic[Args, Function]):
    """An operation, the kernels that are registered for it, and what runs when none of them can.

    `example` gives small arguments that a kernel should accept on the hardware that it was written for.
    With them, a kernel can be tried by code that knows nothing about its operator.
    """

    def __init__(
        self,
        name: str,
        fallback: Callable[Args, Choice[Function]],
        example: Callable[[Kernel[Args, Function]], tuple[Any, ...]],
    ) -> None:
        self.name, self.fallback, self.example = name, fallback, example
        self.kernels: tuple[Kernel[Args, Function], ...] = ()

    def register(self, *kernels: Kernel[Args, Function]) -> None:
        """Add kernels. They are tried in the order given, and before any that were registered earlier."""
        self.kernels = (*kernels, *self.kernels)

    def kernels_for(self, backend: str) -> list[Kernel[Args, Function]]:
        """The kernels of one back end, in the order in which they are tried."""
        return [kernel for kernel in self.kernels if kernel.backend == backend]

    def find(self, *args: Args.args, **kwargs: Args.kwargs) -> Kernel[Args, Function] | Refusal:
        """The active back end's first kernel that accepts these arguments, or else the first refusal."""
        backend, first = active_backend(), None
        for kernel in self.kernels_for(backend):
            reason = kernel.no_gain(*args, **kwargs) if kernel.no_gain else None
            refusal = Refusal(reason) if reason else kernel.refusal(*args, **kwargs)
            if not refusal:
                return kernel
            first = first or refusal
        return first or Refusal(f"there are no kernels for {'the CPU' if backend == 'cpu' else backend}")

    def choose(self, *args: Args.args, **kwargs: Args.kwargs) -> Choice[Function]:
        """Bind the kernel that `find` gives, or else the fallback."""
        found = self.find(*args, **kwargs)
        if isinstance(found, Refusal):
            return replace(self.fallback(*args, **kwargs), reason=found.reason)
        return Choice(found.bind(*args, **kwargs), found.label)

    def once_per_shape(self, bind: _Binder, outline: Callable[..., Hashable] = outline_of) -> _Binder:
        """Decorate a function that binds this operator, so that it runs once for each `outline` of arguments.

        `bind` gets zeros in place of the arrays, so it can neither depend on their values nor keep them
        alive. Another back end, or a newly registered kernel, makes it run again.
        """

        @wraps(bind)
        def by_shape(*args: Any) -> object:
            bound = _bound(bind, active_backend(), self.kernels, outline(*args))
            if not bound:
                # These zeros are never evaluated, so they take no memory.
                bound.append(bind(*(zeros(x.shape, x.dtype) if isinstance(x, array) else x for x in args)))
            return bound[0]

        return cast(_Binder, by_shape)


def forget_choices() -> None:
    """Make every function under `once_per_shape` choose again."""
    _bound.cache_clear()


@lru_cache(maxsize=_SHAPES_KEPT)
def _bound(*_key: Hashable) -> list[object]:
    """The place of what is bound for this key, which is empty at first."""
    return []
