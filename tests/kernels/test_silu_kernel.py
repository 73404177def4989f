"""Configs, the order of tiles, and the choice of what runs, on the CPU."""

import mlx.core as mx
import pytest

from qsabench.base.errors import InputError
from qsabench.kernels.silu_mul_fp8 import kernel, plain, tiling
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, FIELDS, SiluConfig, space
from qsabench.tables.platforms import platform_name
from qsabench.tables.write import write_table
from tests.kernels.silu_cases import CONFIGS, DTYPES, SCALE, SHAPES, operands, reference_configs


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """Where the shipped table is looked for. It starts absent."""
    monkeypatch.setattr(kernel, "TABLE", tmp_path / "table.json")
    monkeypatch.setattr(kernel, "_shipped", kernel._shipped.__wrapped__)
    monkeypatch.setattr(kernel, "_bound", kernel._bound.__wrapped__)
    with mx.stream(mx.cpu):
        yield kernel.TABLE


@pytest.mark.parametrize("backend", FIELDS)
def test_a_space_varies_every_field_that_has_a_meaning(backend):
    configs = [config.to_fields() for config in space(backend)]
    assert 24 <= len(configs) <= 40
    assert len({repr([fields[name] for name in FIELDS[backend]]) for fields in configs}) == len(configs)
    assert all(len({repr(fields[name]) for fields in configs}) > 1 for name in FIELDS[backend])
    assert DEFAULT in space(backend)


def test_fields_round_trip_and_others_are_ignored():
    for config in [*CONFIGS.values(), *space("cuda")]:
        assert SiluConfig.from_fields(config.to_fields() | {"num_stages": 3}) == config


def test_every_vllm_entry_is_a_config():
    assert len(reference_configs()) == 616


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_sizes", [32]),
        ("block_sizes", [3, 32]),
        ("block_sizes", [0, 32]),
        ("block_sizes", [2048, 1024]),
        ("flatten_loops", True),
        ("loop_orders", [[0, 0]]),
        ("l2_groupings", [0]),
        ("num_warps", 64),
        ("num_warps", True),
        ("load_eviction_policies", ["soon", "", ""]),
    ],
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} should be"):
        SiluConfig.from_fields(DEFAULT.to_fields() | {name: value})


@pytest.mark.parametrize(
    ("order", "band", "expected"),
    [
        ((0, 1), 1, "00 10 20 01 11 21"),
        ((1, 0), 1, "00 01 10 11 20 21"),
        ((0, 1), 2, "00 10 01 11 20 21"),
    ],
)
def test_tiles_come_in_helions_order(order, band, expected):
    config = SiluConfig((1, 1), loop_orders=(order,), l2_groupings=(band,))
    assert ["{}{}".format(*tiling.corner(config, index, 3, 2)) for index in range(6)] == expected.split()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONFIGS)
def test_tiles_give_the_plain_result(dtype, name):
    for shape in SHAPES:
        x = operands(shape, dtype)
        assert mx.array_equal(kernel.bind(x, SCALE, CONFIGS[name])(x, SCALE), plain.silu_mul_fp8(x, SCALE))


def test_an_input_too_large_for_one_launch_is_split(monkeypatch):
    monkeypatch.setattr(tiling, "MOST_ELEMENTS", 100)
    x, shapes = operands((3, 7, 16), mx.float16), []
    run = tiling.in_launches(lambda shape: shapes.append(shape) or plain.silu_mul_fp8, DEFAULT, x)
    assert shapes == [(6, 32), (6, 32), (6, 32), (3, 32)]
    assert mx.array_equal(run(x, SCALE), plain.silu_mul_fp8(x, SCALE))


def test_the_table_chooses_for_its_own_device_only(table):
    x, tuned = operands((2, 3, 72), mx.bfloat16), CONFIGS["pairs"]
    entries = {
        "intermediate_64_numtokens_4": DEFAULT.to_fields(),
        "intermediate_64_numtokens_8": tuned.to_fields(),
    }
    assert kernel.tuned_config(x) == DEFAULT
    write_table(table, "another_device", entries)
    assert kernel.tuned_config(x) == DEFAULT
    assert kernel.implementation(x).endswith("default config")
    write_table(table, platform_name(mx.device_info()["device_name"]), entries)
    assert kernel.tuned_config(x) == tuned
    assert kernel.implementation(x).endswith("tuned config")
    assert mx.array_equal(kernel.silu_mul_fp8(x, SCALE), plain.silu_mul_fp8(x, SCALE))


@pytest.mark.parametrize(("shape", "dtype"), [((3, 8), mx.float32), ((0, 8), mx.bfloat16)])
def test_plain_stands_in_unless_a_config_was_asked_for(shape, dtype):
    x = operands(shape, dtype)
    assert kernel.implementation(x).startswith("plain MLX")
    assert mx.array_equal(kernel.silu_mul_fp8(x, SCALE), plain.silu_mul_fp8(x, SCALE))
    with pytest.raises(InputError, match=kernel.unsupported(x, DEFAULT)):
        kernel.bind(x, SCALE, DEFAULT)


def test_too_many_tiles_are_unsupported():
    assert "tiles" in kernel.unsupported(mx.zeros((512, 4096), mx.float16), SiluConfig((1, 1)))


def test_bad_operands_are_refused():
    x = operands((3, 8), mx.float16)
    with pytest.raises(InputError, match="even number"):
        kernel.silu_mul_fp8(x[:, :7], SCALE)
    with pytest.raises(InputError, match="one number"):
        kernel.silu_mul_fp8(x, mx.ones(8))
    with pytest.raises(InputError, match="bound to"):
        kernel.bind(x, SCALE)(x[:2], SCALE)
