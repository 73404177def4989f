"""A benchmark file behaves as it would under pytest or `python -m`."""

import os
import sys

import mlx.core as mx
import pytest

from qsabench.base.errors import InputError
from qsabench.jobs.flags import Flags, make_job
from qsabench.jobs.select import all_trials
from qsabench.worker.client import WorkerClient
from qsabench.worker.process import Launch

# The trials of these files are named after what they found.
REPORT = """
import qsabench

def report(*values):
    return qsabench.Case(control=int, candidates={" ".join(map(str, values)): int})
"""
WITH_A_CHILD = """
import multiprocessing, pickle, statistics
{imports}

def in_child():
    return GAIN * statistics.mean([1, 3])

@qsabench.benchmark()
def found():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return report(__name__, pool.apply_async(in_child).get(60), pickle.loads(pickle.dumps(in_child))())
"""


@pytest.fixture
def listed(cli):
    def listed(name, text, folder=".", **files):
        for path, content in files.items():
            cli.write(path, content)
        job = make_job(str(cli.write(name, REPORT + text)), Flags())
        with WorkerClient(job, Launch(folder=cli.folder / folder)) as client:
            trials = [each.trial for each in all_trials(client)]
        assert [trial.error for trial in trials if trial.error] == []
        return trials

    return listed


@pytest.mark.parametrize(
    ("file", "imports", "others", "name"),
    [
        ("my-bench.py", "from gain import GAIN", ["gain.py"], "my-bench"),
        ("statistics.py", "from gain import GAIN", ["gain.py"], "__benchmark__"),
        ("bench/v1.2.py", "from gain import GAIN", ["bench/gain.py"], "__benchmark__"),
        ("bench/gain.py", "from gain import GAIN", ["gain/__init__.py"], "__benchmark__"),
        ("bench/b.py", "from .gain import GAIN", ["bench/gain.py"], "bench.b"),
        ("test.d/b.py", "from .gain import GAIN", ["test.d/gain.py"], "__benchmark__.b"),
        ("lib/p/q/b.py", "from .. import GAIN; import p", ["lib/p/__init__.py"], "p.q.b"),
        ("p/b.py", "from gain import GAIN", ["p/__init__.py", "p/gain.py", "p/statistics.py"], "p.b"),
    ],
)
def test_it_and_its_children_import_it_whatever_its_name(listed, file, imports, others, name):
    (trial,) = listed(file, WITH_A_CHILD.format(imports=imports), **dict.fromkeys(others, "GAIN = 3"))
    assert trial.variant == f"{name} 6 6"


def test_the_project_and_the_repository_are_on_the_path_from_any_folder(listed):
    files = [
        "r/.git/HEAD",
        "r/tools.py",
        "r/p/pyproject.toml",
        "r/p/src/gain.py",
        "r/p/src/wave.py",
        "w/near.py",
    ]
    text = "import gain, near, tools, wave\nqsabench.benchmark('b')(lambda: report(wave.Error.__name__))"
    assert listed("r/p/bench/b.py", text, "w", **dict.fromkeys(files, ""))[0].variant == "Error"


def test_every_benchmark_that_the_file_makes_is_found_once(listed):
    helper = """
def make(name): return qsabench.benchmark(name)(lambda: report(name))
ours, theirs = make("ours"), make("theirs")
"""
    text = """
from helper import make, ours
for name in ("a", "b"):
    @qsabench.benchmark(name)
    def looped(name=name): return report(name)
for rows in (1, 2):
    @qsabench.benchmark(rows=[rows])
    def sized(rows): return report(rows)
kept = [make("c")]
@qsabench.benchmark
def twice(): return report("first")
@qsabench.benchmark
def twice(): return report("second")
alias = twice
"""
    found = [trial.id for trial in listed("b.py", text, **{"helper.py": REPORT + helper})]
    assert found == ["ours/ours", "a/a", "b/b", "sized/1[rows=1]", "sized/2[rows=2]", "c/c", "twice/second"]


def test_a_loop_that_repeats_a_name_is_refused(listed):
    with pytest.raises(InputError, match="2 trials called b/1"):
        listed("b.py", "for _ in range(2):\n    qsabench.benchmark('b')(lambda: report(1))")


@pytest.mark.parametrize("when", ["import helper", "pass"])
def test_a_library_is_seeded_whoever_imports_it_and_whenever(listed, when):
    torch = pytest.importorskip("torch")
    helper = "import os, torch\nDRAWN = torch.rand(1).item()"
    text = f"""
import random, numpy as np, mlx.core as mx
drawn = random.random(), np.random.rand(), mx.random.uniform().item()
{when}

@qsabench.benchmark()
def b():
    import helper
    return report(*drawn, helper.DRAWN)
"""
    mx.random.seed(0)
    expected = [0.8444218515250481, 0.5488135039273248, mx.random.uniform().item()]
    expected.append(torch.rand(1, generator=torch.Generator().manual_seed(0)).item())
    assert listed("b.py", text, **{"helper.py": helper})[0].variant.split() == list(map(str, expected))


def test_settings_last_from_the_import_but_not_from_the_case_before(listed):
    pytest.importorskip("torch")
    text = """
import gc, os, sys, warnings
import mlx.core as mx, numpy as np, torch

os.environ["AT_IMPORT"] = "kept"
torch.set_default_dtype(torch.float64)

def traces():
    calls = []
    function = mx.compile(lambda x: (calls.append(1), x)[1])
    function(mx.ones(1)), function(mx.ones(1))
    return len(calls)

def state():
    backends = torch.backends
    return [
        os.environ.get("AT_IMPORT"), os.environ.get("ADDED"), os.getcwd(), gc.isenabled(),
        len(warnings.filters), np.geterr(), traces(),
        mx.default_stream(mx.default_device()), mx.get_memory_limit(),
        torch.get_num_threads(), torch.ones(1).dtype, torch.ones(1).device, torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32,
        backends.cudnn.benchmark, backends.cuda.flash_sdp_enabled(),
        torch.are_deterministic_algorithms_enabled(),
    ]

before = state()

@qsabench.benchmark()
def changes():
    del os.environ["AT_IMPORT"]
    os.environ["ADDED"] = "1"
    os.chdir("..")
    gc.disable()
    warnings.simplefilter("ignore", FutureWarning)
    np.seterr(all="raise")
    mx.disable_compile()
    mx.set_default_stream(mx.new_stream(mx.default_device()))
    mx.set_memory_limit(2**31 + 1)
    torch.set_num_threads(torch.get_num_threads() + 1)
    torch.set_default_dtype(torch.float16)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.set_autocast_enabled("cpu", True)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.use_deterministic_algorithms(True)
    return report("same:", *(old for old, new in zip(before, state()) if old == new))

@qsabench.benchmark(number=[1, 2])
def follows(number):
    leaked = [new for old, new in zip(before, state()) if old != new]
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    return report("leaked:", *leaked)
"""
    assert [trial.variant for trial in listed("b.py", text)] == ["same:", "leaked:", "leaked:"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity")
def test_a_case_that_pins_its_process_does_not_pin_the_next(listed):
    text = """
import os

@qsabench.benchmark(number=[1, 2])
def pins(number):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    return report(len(cores))
"""
    assert [trial.variant for trial in listed("b.py", text)] == [str(len(os.sched_getaffinity(0)))] * 2
