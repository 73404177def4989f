"""The decorator that declares a benchmark and its grid of cases."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, overload

from qsabench.case.case import Case

CaseFunction = Callable[..., Case]
Points = Iterable[Mapping[str, Any]]
Cases = Points | Callable[[str], Points] | None
# Arguments that the harness supplies to a function that names them.
SUPPLIED = ("capture", "backend")
# Each is told of every new benchmark, so that a loader finds those that no variable keeps.
LISTENERS: list[Callable[["Benchmark"], None]] = []


@dataclass(frozen=True, eq=False)
class Benchmark:
    """A function that builds a case, and the parameters to build it for. Calling it calls the function."""

    function: CaseFunction
    name: str
    axes: Mapping[str, Any]
    cases: Cases = None
    tune_cases: Cases = None

    def __call__(self, *args: Any, **kwargs: Any) -> Case:
        return self.function(*args, **kwargs)

    @property
    def arguments(self) -> list[str]:
        parameters = inspect.signature(self.function).parameters.values()
        return [each.name for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]

    def redefines(self, other: "Benchmark") -> bool:
        """Whether this is another function for the same trials, as after a second `def` of one name."""
        code, other_code = (getattr(each.function, "__code__", None) for each in (self, other))
        if self.name != other.name or code is other_code:
            return False
        return repr((self.axes, self.cases)) == repr((other.axes, other.cases))

    def for_tuning(self) -> "Benchmark":
        return self if self.tune_cases is None else replace(self, axes={}, cases=self.tune_cases)

    def points(self, backend: str) -> list[dict[str, Any]]:
        """The parameters of each case on `backend`."""
        listed = self.cases(backend) if callable(self.cases) else self.cases
        axes = {key: _values(axis(backend) if callable(axis) else axis) for key, axis in self.axes.items()}
        return [
            {**point, **dict(zip(axes, values, strict=True))}
            for point in ([{}] if listed is None else listed)
            for values in itertools.product(*axes.values())
        ]


@overload
def benchmark(name: CaseFunction, /) -> Benchmark: ...
@overload
def benchmark(
    name: str | None = None, /, *, cases: Cases = None, tune_cases: Cases = None, **axes: Any
) -> Callable[[CaseFunction], Benchmark]: ...
def benchmark(
    name: str | CaseFunction | None = None,
    /,
    *,
    cases: Cases = None,
    tune_cases: Cases = None,
    **axes: Any,
) -> Benchmark | Callable[[CaseFunction], Benchmark]:
    """Declare a function that returns a `Case`. It is called once for each combination of `axes`.

    `cases` lists combinations that are no full product. It, or an axis, may be a function of the back
    end's name. `tune` takes `tune_cases` in place of both, where it needs more shapes than `run` should
    show. The trials' group is `name`, or else the function's name.
    """
    if callable(name):
        return benchmark()(name)

    def declare(function: CaseFunction) -> Benchmark:
        made = Benchmark(function, name or function.__name__, axes, cases, tune_cases)
        for listener in LISTENERS:
            listener(made)
        return made

    return declare


def _values(axis: Any) -> list[Any]:
    # Workers know a case by its number, and each process goes through a set of names in another order.
    if isinstance(axis, set | frozenset) and not all(isinstance(item, int | float) for item in axis):
        return sorted(axis, key=lambda item: str(getattr(item, "__name__", item)))
    return list(axis) if isinstance(axis, Iterable) and not isinstance(axis, str | Mapping) else [axis]
