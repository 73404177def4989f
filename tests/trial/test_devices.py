"""Which GPUs a call is waited for on, with stand-ins for tensors on them."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.arrays import adapter, at_work

torch = pytest.importorskip("torch")


def on(*devices):
    return [SimpleNamespace(device=torch.device(device)) for device in devices]


def test_torch_waits_once_for_each_device(monkeypatch):
    waits = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: waits.append(str(device)))
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("mps"))
    adapter("torch").waiter(on("cuda:1", "cpu", "cuda:1", "mps:0"))(None)
    assert waits == ["cuda:1", "mps"] and adapter("torch").waiter(on("cpu")) is None


def test_torch_adds_up_the_peaks_of_its_devices(monkeypatch):
    resets = []
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda device: resets.append(device.index))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 10 + 100 * device.index)
    assert adapter("torch").peak_memory(lambda: None, on("cuda:1", "cuda:2", "cpu")) == 300
    assert resets == [1, 2] and adapter("torch").peak_memory(lambda: None, on("cpu")) is None


def test_inputs_show_the_device_unless_they_are_the_other_sides(monkeypatch):
    for name in ("torch", "mlx.core"):
        monkeypatch.setattr(adapter(name), "is_on_gpu", lambda _: True)
    tensor, lazy, host = torch.ones(1), mx.ones(1), np.ones(1)

    def kinds(output):
        return [type(each) for each in at_work([output], [tensor, lazy, host])]

    assert kinds(host) == [np.ndarray, torch.Tensor]
    assert kinds(tensor) == [torch.Tensor, torch.Tensor]
    assert kinds(lazy) == [mx.array]
