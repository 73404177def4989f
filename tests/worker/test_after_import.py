"""Actions that wait for a module's import."""

import importlib
import sys
from functools import partial

import pytest
from wrapt.importer import ImportHookFinder

from qsabench import arrays
from qsabench.worker.after_import import for_each_library


@pytest.fixture(autouse=True)
def _modules_as_libraries(monkeypatch):
    monkeypatch.setattr(arrays, "adapter", sys.modules.get)
    # wrapt adds its finder once in a process, and a test that puts `sys.meta_path` back drops it.
    monkeypatch.setattr("wrapt.importer._post_import_hooks_init", False)
    monkeypatch.setattr(sys, "meta_path", [x for x in sys.meta_path if not isinstance(x, ImportHookFinder)])


def test_every_action_runs_once_in_the_order_given(tmp_path, monkeypatch):
    (tmp_path / "awaited_module.py").write_text("seen = []")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(arrays, "LIBRARIES", ["awaited_module"])
    for number in range(3):
        for_each_library(partial(lambda number, module: module.seen.append(number), number))
    assert importlib.import_module("awaited_module").seen == [0, 1, 2]


def test_more_actions_do_not_lengthen_the_search_for_an_absent_module(monkeypatch):
    monkeypatch.setattr(arrays, "LIBRARIES", ["absent_module"])
    asked = []

    class Last:
        def find_spec(self, name, path, target=None):
            asked.append(name)

    def searches_with(more_actions):
        for _ in range(more_actions):
            for_each_library(print)
        asked.clear()
        with pytest.raises(ModuleNotFoundError):
            importlib.import_module("absent_module")
        return asked.count("absent_module")

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Last()])
    assert searches_with(1) == searches_with(4) > 0
