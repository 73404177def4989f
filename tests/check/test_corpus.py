"""The corpus of benchmarks/fault_rates.py is what that benchmark says it is."""

import json
import subprocess
import sys

import pytest

from tests.conftest import PYTHONPATH, ROOT

# In a process of its own, since the corpus sets NumPy's and torch's settings. Its limits assume no TF32.
CODE = """
import mlx.core as mx
mx.set_default_device(mx.cpu)
import json, fault_rates as rates
files = rates.CORPUS.glob("in_*.py")
print(json.dumps({name: ok for file in files for name, ok in rates.by_allclose(file).items()}))
"""


def test_every_fault_passes_on_its_given_input(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    passes = json.loads(subprocess.check_output([sys.executable, "-c", CODE], cwd=ROOT / "benchmarks"))
    faults = [name for name in passes if "/honest." not in name]
    assert [name for name in faults if not passes[name]] == []
    assert min(len(faults), len(passes) - len(faults)) >= 100
    assert len({name.partition("/")[0] for name in faults}) >= 20
