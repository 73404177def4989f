"""JAX on the CPU. Its tests share one file, so that one process imports it."""

import dataclasses
import time
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.arrays import WORKER_VARIABLES, adapter, constant_name, dtype_like, to_numpy
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.walk import output_leaves
from tests.jobs.scripted import work_of

jax = pytest.importorskip("jax", reason="needs JAX")
jnp = jax.numpy
measure = partial(qsabench.measure, blocks=4, warmup=1, budget=0.2, clock="wall")


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    # Asking for the CPU starts JAX's GPUs too.
    for name, value in WORKER_VARIABLES.items():
        monkeypatch.setenv(name, value)
    jax.config.update("jax_default_device", jax.devices("cpu")[0])
    yield
    jax.config.update("jax_default_device", None)


def floats(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), dtype)


def triple(x):
    return x * 3


@jax.jit
def slow(x):
    return jax.lax.fori_loop(0, 8, lambda _, y: jnp.tanh(y @ x), x)


@jax.tree_util.register_pytree_node_class
class Node:
    def __init__(self, value):
        self.value = value

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


@partial(jax.tree_util.register_dataclass, data_fields=["params"], meta_fields=["apply"])
@dataclasses.dataclass
class TrainState:
    params: object
    apply: object


@dataclasses.dataclass
class Plain:
    value: object


CONTAINERS = {
    "array": lambda y: y,
    "dict": lambda y: {"a": [None, 1, y]},
    "node": lambda y: Node({"a": Node(y)}),
    "static field": lambda y: TrainState(y, triple),
    "no pytree": lambda y: Node(Plain(Node(y))),
    "beside MLX": lambda y: (mx.ones(2), Node(y)),
}


@pytest.mark.parametrize("wrap", CONTAINERS.values(), ids=CONTAINERS)
def test_every_call_is_waited_for_in_any_container(wrap):
    x, made = floats(256, 256), []

    def fn(x):
        made.append(slow(x))
        return wrap(made[-1])

    work_of(fn, x).ready(3)(3)
    assert all(each.is_ready() for each in made)
    assert measure(lambda x: wrap(x * 3), lambda x: wrap(x * 3.01), floats(8)).status == "mismatch"


@pytest.mark.parametrize("waits", [False, True])
def test_a_state_is_waited_for(waits):
    x, states = floats(256, 256), []
    work = work_of(lambda x, state: state.update(y=slow(x)), x, state=lambda: states.append({}) or states[-1])
    work.ready(2, waits)(2)
    assert states[-1]["y"].is_ready()


def test_a_pytrees_fields_are_named():
    assert list(map(str, output_leaves(TrainState({"w": floats(2)}, triple)))) == ["output.params.w"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int32"])
def test_dtypes(dtype):
    x = floats(8, 16, dtype=dtype)
    assert np.array_equal(to_numpy(x), np.asarray(x.astype("float32")))
    assert measure(triple, jax.jit(triple), x).status == "ok"
    assert measure(triple, lambda x: x * 5, x).status == "mismatch"


def test_bfloat16_is_the_same_in_every_library():
    x = floats(8, dtype="bfloat16")
    assert fingerprint(x) == fingerprint(np.asarray(x)) == fingerprint(mx.array(to_numpy(x), mx.bfloat16))
    assert constant_name(jnp.bfloat16) == "bfloat16" and dtype_like(jnp.bfloat16, "float16") is jnp.float16


def test_typed_keys_are_inputs_and_outputs():
    def draw(key):
        return jax.random.split(key), jax.random.normal(key, (64,))

    key = jax.random.key(0)
    assert measure(draw, jax.jit(draw), key).status == "ok"
    assert measure(jax.random.split, lambda key: jax.random.split(key)[::-1], key).status == "mismatch"
    assert key == jax.random.key(0)


def test_gradients_with_an_integer_argument():
    def loss(params, ids, scale=1):
        return scale * jnp.tanh(params.value[ids]).sum()

    grad = partial(jax.value_and_grad, argnums=(0, 1), allow_int=True)
    inputs = Node(floats(16, 8)), jnp.arange(4)
    assert measure(grad(loss), jax.jit(grad(loss)), *inputs).status == "ok"
    assert measure(grad(loss), grad(partial(loss, scale=2)), *inputs).status == "mismatch"


def test_a_donated_input_is_a_changed_input_and_is_given_back():
    x = floats(64)
    trial = measure(triple, jax.jit(triple, donate_argnums=0), x)
    assert trial.status == "invalid" and "changed its inputs" in trial.error
    assert np.array_equal(x, floats(64))


def test_a_cached_answer_is_caught():
    x, memo = floats(64, 64), {}
    trial = measure(slow, lambda x: memo[id(x)] if id(x) in memo else memo.setdefault(id(x), slow(x)), x)
    assert trial.status == "invalid" and "cached" in trial.error


def test_the_inputs_end_as_they_began_so_nothing_is_compiled_again():
    inputs = floats(8), jnp.asarray(2.0), jax.device_put(floats(8), jax.devices("cpu")[0])
    before = [(jax.typeof(each), each.committed, each.tolist()) for each in inputs]
    assert measure(lambda a, b, c: a * b + c, jax.jit(lambda a, b, c: c + b * a), *inputs).status == "ok"
    assert [(jax.typeof(each), each.committed, each.tolist()) for each in inputs] == before


def test_an_honest_candidate_is_not_accused_where_arrays_cannot_be_changed(monkeypatch):
    def unhurried(x):
        time.sleep(0.002)
        return triple(x)

    monkeypatch.setattr(adapter("jax"), "overwrite", lambda array, _: array.no_such_method())
    trial = measure(unhurried, triple, floats(64))
    assert trial.status == "ok" and "inputs[0] with other values" in trial.inputs_checked
    answer = triple(x := floats(64))
    trial = measure(unhurried, lambda _: answer + 0, x)
    assert trial.status == "ok" and "cache_unchecked" in [each.code for each in trial.warnings]


def test_each_setting_can_be_read_and_put_back():
    for read, write in adapter("jax").settings().values():
        before = read()
        write(before)
        assert read() == before


def test_a_run_leaves_jax_its_settings_and_records_its_version(cli, monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    cli.write(
        "bench.py",
        """
        import os
        os.environ["JAX_ENABLE_X64"] = "1"
        import jax.numpy as jnp
        import qsabench

        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false" and jnp.ones(1).dtype == "float64"

        @qsabench.benchmark(dtype=[jnp.bfloat16])
        def tanh(dtype):
            return qsabench.Case(inputs=(jnp.ones(64, dtype),), control=jnp.tanh)
        """,
    )
    result = cli.json("run", "bench.py", "--blocks", 4, "--warmup", 1)
    assert [(each["id"], each["status"]) for each in result["trials"]] == [
        ("tanh/self[dtype=bfloat16]", "ok")
    ]
    assert result["environment"]["versions"]["jax"] == jax.__version__
