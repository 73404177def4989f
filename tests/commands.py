"""Every command of the CLI, with a quick and valid way to call it, for tests that must cover them all."""

import subprocess
import sys

import mlx.core as mx
import pytest
import typer

from qsabench import cli

BENCH = """
import numpy as np, qsabench

@qsabench.benchmark(source=["a"])
def op(source, note=""):
    space = qsabench.Space(lambda config: np.sqrt, k=[1, 2]) if note == "tuned" else None
    return qsabench.Case(inputs=(np.arange(64.0),), control=np.sqrt, space=space)
"""
NET = """
import mlx.core as mx, mlx.nn as nn

def build():
    return nn.Sequential(nn.Linear(8, 8)), (mx.random.normal((2, 8)),)
"""


def all_commands(group=None, words=()):
    """Each command's words, such as ("golden", "record"), with its parameters."""
    for name, command in (group or typer.main.get_command(cli.app)).commands.items():
        if hasattr(command, "commands"):
            yield from all_commands(command, (*words, name))
        else:
            yield (*words, name), command.params


def positional(params):
    """Values for a command's arguments, from the files of `make_project`."""
    files = {"TARGET": "bench.py", "MODEL": "net.py:build", "HEAD": "b.json"}
    return [files.get(each.metavar, "a.json") for each in params if each.required and each.opts[0][0] != "-"]


def make_project(folder):
    (folder / "bench.py").write_text(BENCH)
    (folder / "net.py").write_text(NET)
    (folder / "README.md").write_text("# My kernels\n")
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text('{"model_type": "llama", "rope_scaling": {"factor": 2}}')
    mx.save_safetensors(str(folder / "model/model.safetensors"), {"q": mx.ones((2, 2, 2))}, {"format": "mlx"})
    for arguments in (
        "init -qb main",
        "add -A",
        "-c user.name=t -c user.email=t@example.com commit -qm base",
    ):
        subprocess.run(["git", *arguments.split()], cwd=folder, check=True)


def call(*arguments):
    """Run a command in this process, which saves the time of starting Python. Errors are raised."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["qsabench", *map(str, arguments)])
        return cli.app(sys.argv[1:], standalone_mode=False)
