"""Process-wide settings: their snapshot, and that none of one case reaches the next."""

import os

import mlx.core as mx
import numpy as np
import pytest

from qsabench.arrays import settings
from qsabench.jobs.flags import Flags, make_job
from qsabench.worker.client import WorkerClient
from qsabench.worker.process import Launch
from tests.conftest import PYTHONPATH

needs_config = pytest.mark.skipif(not hasattr(mx, "config"), reason="this MLX has no mx.config")
TWO_CASES = """
import os, mlx.core as mx, qsabench

def case(seen):
    return qsabench.Case(control=int, candidates={{f"{{seen}} {{os.getpid()}}": int}})

@qsabench.benchmark()
def changes():
    {change}
    return case({read})

@qsabench.benchmark()
def follows():
    return case({read})
"""


def undone(change):
    before = settings.snapshot()
    change()
    names = settings.changed(before)
    assert settings.restore(before) == [] and settings.snapshot() == before
    return names


def test_a_change_is_named_and_undone():
    assert undone(lambda: None) == []
    assert undone(lambda: np.seterr(divide="raise")) == ["np.seterr"]
    assert undone(lambda: os.environ.update(ADDED="1")) == ["os.environ"]


def test_any_option_of_jax_is_undone():
    jax = pytest.importorskip("jax")
    assert undone(lambda: jax.config.update("jax_debug_nans", True)) == ["jax_debug_nans"]


def test_the_options_of_torch_s_compiler_are_undone():
    torch = pytest.importorskip("torch")
    config = pytest.importorskip("torch._inductor.config")
    assert undone(lambda: setattr(config, "max_autotune", True)) == ["torch._inductor.config"]
    assert undone(lambda: torch.compiler.set_stance("force_eager")) == ["torch.compiler.set_stance"]
    assert not config.max_autotune


@needs_config
@pytest.mark.parametrize(
    ("change", "name", "same_worker"),
    [
        ('mx.config.update("MLX_ENABLE_TF32", 0)', "MLX_ENABLE_TF32", True),
        ('mx.config.get("MLX_READ", 1), mx.config.update("MLX_READ", 0)', "MLX_READ", True),
        ('mx.config.update("MLX_UNREAD", 0)', "MLX_UNREAD", False),
        ('os.environ["MLX_UNREAD"] = "0"', "MLX_UNREAD", False),
    ],
)
def test_mlx_s_configuration_does_not_reach_the_next_case(cli, change, name, same_worker):
    text = TWO_CASES.format(change=change, read=f'mx.config.get("{name}", 1)')
    job = make_job(str(cli.write("b.py", text)), Flags())
    with WorkerClient(job, Launch(environment={"PYTHONPATH": PYTHONPATH})) as client:
        (changed, first), (next_seen, second) = (each.trial.variant.split() for each in client.all_trials())
    assert (changed, next_seen, first == second) == ("0", "1", same_worker)


@pytest.mark.parametrize(("traced", "same_worker"), [(100, True), (300, False)])
def test_no_stream_is_traced_twice_and_a_new_worker_frees_them(cli, traced, same_worker):
    """A kernel takes longer in a graph that was made for another."""
    change = (
        "from qsabench.arrays.mlx_streams import OwnStreams; "
        "now = lambda _: str(mx.default_stream(mx.default_device())); "
        f"os.environ['SEEN'] = str(len({{OwnStreams().moved(0, now)(1) for _ in range({traced})}}))"
    )
    text = TWO_CASES.format(change=change, read="os.getenv('SEEN')") + "mx.set_memory_limit(2**33)"
    job = make_job(str(cli.write("b.py", text)), Flags())
    with WorkerClient(job, Launch(environment={"PYTHONPATH": PYTHONPATH})) as client:
        (streams, first), (_, second) = (each.trial.variant.split() for each in client.all_trials())
    assert (int(streams), first == second) == (traced, same_worker)


def test_earlier_trials_do_not_use_up_torch_s_limit_of_compilations(cli):
    pytest.importorskip("torch")
    text = """
import torch._dynamo, qsabench

torch._dynamo.config.recompile_limit = 1

def scaled(factor):
    def function(x):
        return x * len(factor) * 0 + torch.compiler.is_compiling()
    return torch.compile(function, dynamic=False, backend="eager")

def case(size, factors):
    candidates = {str(factor): scaled("x" * factor) for factor in factors}
    return qsabench.Case(inputs=(torch.ones(size),), control=lambda x: x * 0 + 1, candidates=candidates)

@qsabench.benchmark(size=[2, 3])
def shapes(size):
    return case(size, [1])

@qsabench.benchmark()
def candidates():
    return case(2, [1, 2])
"""
    cli.write("b.py", text)
    result = cli.json("run", "b.py", "--blocks", "1", "--budget", "0.05")
    assert [each["status"] for each in result["trials"]] == ["ok"] * 4
