"""Backward passes in MLX and torch, written as their users write them."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest

import qsabench
from qsabench.arrays import adapter

torch = pytest.importorskip("torch")
measure = partial(qsabench.measure, blocks=4, warmup=1, budget=0.2, clock="wall")


@pytest.fixture(autouse=True)
def _seeded():
    mx.random.seed(0)
    torch.manual_seed(0)


def by_backward(x):
    x.sin().sum().backward()
    return x.grad


def by_grad(x):
    return torch.autograd.grad(x.sin().sum(), x)[0]


@pytest.mark.parametrize("transform", [mx.grad, mx.value_and_grad])
def test_mlx_gradients(transform):
    x, control = mx.random.normal((8, 16)), transform(lambda x: (x * x).sum())
    assert measure(control, transform(lambda x: mx.square(x).sum()), x).status == "ok"
    assert measure(control, transform(lambda x: (x * mx.stop_gradient(x)).sum()), x).status == "mismatch"


@pytest.mark.parametrize("given", ["both", "model", "x"])
def test_an_mlx_modules_gradients(given):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)), mx.random.normal((8, 16))
    before = model(x).tolist()

    def step(loss):
        return lambda *_: nn.value_and_grad(model, lambda: loss(model(x)).mean())()

    inputs = {"both": (model, x), "model": (model,), "x": (x,)}[given]
    assert measure(step(mx.square), step(lambda y: y * y), *inputs).status == "ok"
    assert measure(step(mx.square), step(lambda y: y * mx.stop_gradient(y)), *inputs).status == "mismatch"
    assert model(x).tolist() == before


@pytest.mark.parametrize("tried_before", [False, True])
@pytest.mark.parametrize(
    "sides", [(by_backward, by_backward), (by_backward, by_grad), (by_grad, by_backward)]
)
def test_gradients_do_not_add_up_across_calls(sides, tried_before):
    x = torch.nn.Parameter(torch.randn(8, 16))
    before = by_backward(x) if tried_before else None
    trial = measure(*sides, x)
    assert trial.status == "ok" and trial.equal_fraction == 1
    assert x.grad is before and (before is None or torch.equal(before, x.cos()))


def test_gradients_still_add_up_within_a_call():
    def twice(x):
        by_backward(x)
        return by_backward(x)

    x = torch.randn(16, requires_grad=True)
    assert measure(lambda x: 2 * by_grad(x), twice, x).status == "ok"
    assert measure(by_backward, twice, x).status == "mismatch"


def test_a_gradient_that_is_only_read_stays():
    x = torch.randn(16, requires_grad=True)
    by_backward(x)
    assert measure(lambda x: x - x.grad, lambda x: -x.grad + x, x).status == "ok"


def test_a_retained_graph_survives_the_guards():
    x, upstream = torch.randn(8, 16, requires_grad=True), torch.randn(8, 16)

    def backward_of(y):
        return lambda x, upstream: torch.autograd.grad(y, x, upstream, retain_graph=True)

    sides = backward_of(x * x), backward_of(x.square())
    for _ in range(2):
        trial = measure(*sides, x, upstream)
        assert trial.status == "ok", trial.error


def test_a_queue_with_cold_caches_keeps_the_tensors_that_need_gradients(monkeypatch):
    monkeypatch.setattr(adapter("torch"), "waiter", lambda _: lambda outputs: None)
    x = torch.randn(16, requires_grad=True)
    trial = measure(by_backward, by_grad, x, clock="queued", cache="cold", repeats=4, blocks=2)
    assert trial.status == "ok", trial.error


def test_a_torch_module_among_the_inputs():
    model = torch.nn.Sequential(torch.nn.Linear(16, 8, bias=False), torch.nn.BatchNorm1d(8))

    def step(model, x, rate=0):
        loss = model(x).sin().mean()
        loss.backward()
        model[0].weight.data -= rate * model[0].weight.grad
        return loss, [each.grad for each in model.parameters()]

    x = torch.randn(32, 16)
    assert measure(step, step, model, x).status == "ok"
    assert all(each.grad is None for each in model.parameters())
    assert measure(step, partial(step, rate=0.1), model, x).status == "invalid"


@pytest.mark.parametrize("around", [False, True])
def test_inference_tensors_are_guarded(around):
    with torch.inference_mode():
        model, x = torch.nn.Linear(16, 16), torch.randn(8, 16)
        answer = model(x)
    forward = torch.inference_mode()(lambda model, x: model(x))
    with torch.inference_mode(around):
        assert measure(forward, forward, model, x).status == "ok"
        assert measure(forward, lambda *_: answer.clone(), model, x).status == "invalid"
