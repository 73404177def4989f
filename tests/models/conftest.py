import sys
import textwrap

import pytest

from tests.models.tiny import tiny_model

OWN_MODEL = """
from typing import TypeVar

import mlx.core as mx
import mlx.nn as nn

SETTINGS = {"scale": 1.0}
# From Python 3.12 on, its type has room for attributes and `vars` refuses it.
T = TypeVar("T")


def activation(x):
    return nn.silu(x)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def __call__(self, x):
        return self.down(activation(self.up(x))) * SETTINGS["scale"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(32), Mlp()

    def __call__(self, x, shift):
        return x + self.mlp(self.norm(x) + shift)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head, self.unused = [Block() for _ in range(3)], nn.Linear(32, 8), nn.Linear(2, 2)

    def __call__(self, x, shift):
        for block in self.blocks:
            x = block(x, shift)
        return self.head(x)


def build():
    return Net(), (mx.random.normal((5, 32)), mx.random.normal((32,)))


ONLY = Net()


def one_for_all():
    return ONLY, build()[1]
"""


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    pytest.importorskip("mlx_lm")
    return tiny_model(tmp_path_factory.mktemp("models"), "llama")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the working folder. What importing it does to this process is undone."""
    monkeypatch.chdir(tmp_path)
    for name in ("path", "meta_path", "argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))

    def write(name, text):
        (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")
        return name

    write("net.py", OWN_MODEL)
    yield write
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]
