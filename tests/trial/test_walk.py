"""The one walk finds an array wherever it is hidden, or reports that it could not look."""

import collections
import contextvars
import dataclasses
import functools
import itertools
import queue
import random
import threading
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qsabench
from qsabench.arrays.walk import (
    NothingToEvaluate,
    Role,
    Routes,
    arrays_in,
    leaves,
    objects_in,
    output_leaves,
    unopened,
)
from tests.jobs.scripted import codes, work_of

QUICK = {"blocks": 1, "warmup": 0, "budget": 0.01}
ALIVE = []


class Plain:
    def __init__(self, held):
        self.held = held

    def method(self):
        return self.held


class Slotted:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


class Tagged(list):
    pass


def with_attribute(value, held):
    value.held = held
    return value


def in_queue(held):
    (found := queue.SimpleQueue()).put(held)
    return found


def in_cycle(held):
    found = [held]
    found.append(found)
    return found


def in_object_array(held):
    (found := np.empty(1, object))[0] = Plain(held)
    return found


def weakly(held):
    ALIVE.append(Plain(held))
    return weakref.ref(ALIVE[-1])


def in_context(held):
    return contextvars.ContextVar("held", default=held)


WRAPPERS = {
    "list": lambda x: [1, "a", x],
    "tuple": lambda x: (x,),
    "dict": lambda x: {"a": None, 3: x},
    "odd key": lambda x: {Plain(None): x},
    "key": lambda x: {Plain(x): 1},
    "deque": lambda x: collections.deque([x]),
    "set": lambda x: {Plain(x)},
    "named tuple": collections.namedtuple("One", "held"),
    "user dict": lambda x: collections.UserDict(held=x),
    "proxy": lambda x: types.MappingProxyType({"held": x}),
    "default dict": lambda x: collections.defaultdict(list, held=x),
    "dataclass": dataclasses.make_dataclass("One", ["held"]),
    "object": Plain,
    "slots": Slotted,
    "namespace": lambda x: types.SimpleNamespace(held=x),
    "list's attribute": lambda x: with_attribute(Tagged(), x),
    "module": lambda x: with_attribute(nn.Module(), x),
    "thread's own": lambda x: with_attribute(threading.local(), x),
    "closure": lambda x: lambda: x,
    "default": lambda x: lambda held=x: held,
    "function's attribute": lambda x: with_attribute(lambda: 0, x),
    "partial": lambda x: functools.partial(print, x),
    "method": lambda x: Plain(x).method,
    "native method": lambda x: [x].append,
    "generator": lambda x: (each for each in [x]),
    "iterator": lambda x: itertools.cycle([x]),
    "cached function": lambda x: functools.lru_cache(lambda: x),
    "compiled function": lambda x: mx.compile(lambda: x),
    "queue": in_queue,
    "cycle": in_cycle,
    "object array": in_object_array,
    "weak reference": weakly,
    "context": in_context,
}


@given(st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=6), st.sampled_from([mx.ones, np.ones]))
def test_a_hidden_array_is_always_found_or_reported(names, make):
    hidden = value = make(3)
    for name in names:
        value = WRAPPERS[name](value)
    assert any(each is hidden for each in arrays_in(lambda: value, Role.HELD))
    for role in (Role.INPUT, Role.STATE):
        found = list(leaves(value, role))
        if not unopened(value, role):
            assert any(leaf is hidden for _, leaf in found)
            gathered = Routes(role, found).gather(value, (type(hidden),), [])
            assert any(each is hidden for each in gathered) or "object array" in names
    try:
        assert any(leaf is hidden for leaf in output_leaves(value).values())
    except NothingToEvaluate:
        assert names


def test_any_depth_is_walked():
    value = hidden = np.ones(2)
    for _ in range(3000):
        value = Plain(value)
    assert arrays_in(value) == [hidden]


def test_a_native_object_is_reported_and_a_plain_value_is_not():
    harmless = [mx.float32, np.dtype("f4"), mx.cpu, range(3), slice(2), random.Random(), threading.Lock()]
    assert unopened([*harmless, np.random.default_rng(0)], Role.STATE) == []
    native = np.nditer(np.ones(2))
    trial = qsabench.measure(lambda x, _: x + 1, lambda x, _: 1 + x, np.ones(4), {"it": native}, **QUICK)
    assert trial.status == "ok" and "inputs[1].it" in trial.warnings[0].message and "unopened" in codes(trial)


def test_reading_a_closure_runs_none_of_its_code():
    class Touchy(dict):
        def __getattr__(self, name):
            raise RuntimeError

        items = keys = values = __iter__ = None

    touchy = Touchy(held=np.ones(2))
    assert len(arrays_in(lambda: touchy, Role.HELD)) == 1


@pytest.mark.parametrize("folder", ["src", "site-packages"])
def test_a_modules_globals_are_reached_wherever_it_is_installed(folder):
    library = types.ModuleType("kvlib")
    source = "CACHE = {}\nclass Store:\n def __call__(self): self.keep()\n def keep(self): return CACHE"
    exec(compile(source, f"/{folder}/kvlib.py", "exec"), vars(library))
    library.CACHE["keys"], store = np.ones(2), library.Store()
    assert len(arrays_in(lambda: library.CACHE, Role.HELD)) == len(arrays_in(store, Role.HELD)) == 1


@pytest.mark.parametrize("is_first", [True, False])
def test_a_huge_library_is_left_unread_and_hides_no_nearer_array(is_first):
    """By names alone, a Helion kernel leads to tens of thousands of functions."""
    compiler, own = {"__name__": "compiler"}, {"__name__": "own", "CACHE": np.ones(2)}
    exec("".join(f"def f{n}(): return f{n + 1}()\n" for n in range(5000)), compiler)
    exec("def outer(): return inner()\ndef inner(): return CACHE", own)
    both = [compiler["f0"], own["outer"]][:: 1 if is_first else -1]
    reached = list(objects_in(both, Role.HELD))
    assert any(each is own["CACHE"] for each in reached) and len(reached) < 1000


def test_a_librarys_table_of_functions_does_not_crowd_out_the_users_code():
    library = {"__name__": "library"}
    exec("".join(f"def f{n}(): return {n}\n" for n in range(600)), library)
    own = {"__name__": "own", "CACHE": np.ones(2), "TABLE": [library[f"f{n}"] for n in range(600)]}
    exec("def side(): return TABLE[0](), helper()\ndef helper(): return CACHE", own)
    assert len(arrays_in(own["side"], Role.HELD)) == 1


def test_an_assert_in_a_test_does_not_lead_the_walk_through_pytest():
    table = np.ones(2)

    def checked(x):
        assert x.min() >= 0
        return x * table

    reached = list(objects_in(checked, Role.HELD))
    assert any(each is table for each in reached) and len(reached) < 100


def test_the_clock_visits_only_what_holds_arrays():
    visits = []

    class Tokens(list):
        def __iter__(self):
            visits.append(1)
            return super().__iter__()

    work = work_of(lambda x, _: x + 1, mx.ones(2), state=lambda: [Tokens("abc"), [mx.ones(2)]], steps=4)
    call = work.ready(4)
    visits.clear()
    call(4)
    assert not visits


def test_a_plain_object_is_compared_by_its_attributes():
    def scaled(factor):
        return lambda x: Plain(x * factor)

    assert qsabench.measure(scaled(2), scaled(2), mx.ones(4), **QUICK).status == "ok"
    assert "output.held" in qsabench.measure(scaled(2), scaled(3), mx.ones(4), **QUICK).error


@pytest.mark.parametrize(("is_lazy", "status"), [(True, "mismatch"), (False, "ok")])
def test_a_subclass_counts_by_the_memory_that_it_has_filled(is_lazy, status):
    torch = pytest.importorskip("torch")

    class Later(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function(*(x.__dict__["work"]() if type(x) is Later else x for x in args), **kwargs or {})

    def later(x):
        out = (torch.zeros_like(x) if is_lazy else x * 2).as_subclass(Later)
        out.__dict__["work"] = lambda: x * 2
        return out

    assert qsabench.measure(lambda x: x * 2, later, torch.arange(8.0), **QUICK).status == status


@pytest.mark.parametrize(("shift", "status"), [(0, "ok"), (1, "mismatch")])
def test_an_array_of_text_is_compared_word_by_word(shift, status):
    def labelled(by):
        return lambda x: (x * 2, (x + by).astype(str))

    assert qsabench.measure(labelled(0), labelled(shift), np.arange(8.0), **QUICK).status == status
