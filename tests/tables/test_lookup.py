"""The rule that picks an entry."""

import json

import pytest

import qsabench
from qsabench.base.errors import InputError
from qsabench.tables import lookup as module
from qsabench.tables.lookup import lookup
from qsabench.tables.read import read_table
from qsabench.tables.write import write_table
from tests.conftest import SHARED

REFERENCE = SHARED / "reference" / "silu_mul_fp8_configs.json"
needs_reference = pytest.mark.skipif(not REFERENCE.exists(), reason="needs vLLM's table in ../shared")
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture
def table_of(tmp_path):
    def write(*keys, platform="nvidia_h100"):
        path = tmp_path / "table.json"
        write_table(path, platform, {key: {"name": key, "tile": [1]} for key in keys})
        return path

    return write


@pytest.mark.parametrize(
    ("width", "tokens", "expected"),
    [
        (2048, 8, (2048, 8)),
        (2048, 9, (2048, 64)),
        (1, 0, (2048, 8)),
        (2048, 65, (2048, 64)),
        (5120, 8, (2048, 8)),
        (5121, 8, (8192, 256)),
        (9599, 8, (8192, 256)),
        (9600, 8, (11008, 1)),
        (10**6, 10**6, (11008, 1)),
    ],
)
def test_nearest_width_then_enough_tokens(table_of, width, tokens, expected):
    sizes = [(8192, 256), (2048, 64), (2048, 8), (11008, 1)]
    path = table_of("default", *("width_{}_tokens_{}".format(*size) for size in sizes))
    pick = lookup(path, H100, {"tokens": tokens, "width": width})
    assert pick.key == pick.config["name"] == "width_{}_tokens_{}".format(*expected)
    assert (pick.platform, pick.unused) == ("nvidia_h100", ())


def test_words_must_be_equal_wherever_they_stand(table_of):
    path = table_of("n_1_m_8_op=fc1", "n_1_m_64_op=fc1", "n_9_m_8_op=fc2", "default")
    assert lookup(path, H100, {"n": 9, "m": 9, "op": "fc1"}).key == "n_1_m_64_op=fc1"
    with pytest.raises(InputError, match="must be equal"):
        lookup(path, H100, {"n": 1, "m": 8, "op": "qkv"})


def test_default_serves_a_table_without_shapes(table_of):
    assert lookup(table_of("default"), H100, {"rows": 3}).key == "default"


@pytest.mark.parametrize("shape", [{}, {"row": 1}, {"rows": 1, "width": 2}, (1,)])
def test_the_axes_must_be_the_tables(table_of, shape):
    with pytest.raises(InputError, match=r"exactly \(rows\)"):
        lookup(table_of("rows_1"), H100, shape)


def test_no_device_borrows(table_of):
    with pytest.raises(InputError, match=r"no platform 'nvidia_h200'.*It has: nvidia_h100"):
        lookup(table_of("rows_1"), "NVIDIA H200", {"rows": 1})


def test_a_variants_own_entries_come_first(table_of):
    table_of("rows_1")
    path = table_of("rows_2", platform="nvidia_h100_pcie")
    assert lookup(path, "NVIDIA H100 PCIe", {"rows": 1}).platform == "nvidia_h100_pcie"
    assert lookup(path, H100, {"rows": 1}).platform == "nvidia_h100"


def test_fields_without_meaning_are_kept_and_named(table_of):
    pick = lookup(table_of("rows_1"), H100, {"rows": 1}, fields=["tile"])
    assert (list(pick.config), pick.unused) == (["name", "tile"], ("name",))


def test_a_file_is_read_again_only_when_it_changes(table_of, monkeypatch):
    reads = []
    monkeypatch.setattr(module, "read_table", lambda path: reads.append(path) or read_table(path))
    path = table_of("rows_1")
    lookup(path, H100, {"rows": 2}).config["tile"].clear()
    assert lookup(str(path), H100, {"rows": 2}).config["tile"] == [1]
    assert len(reads) == 1
    assert lookup(table_of("rows_2"), H100, {"rows": 2}).key == "rows_2"


@needs_reference
def test_every_reference_entry_loads_and_finds_itself():
    table = read_table(REFERENCE)
    assert len(table) == 616
    for platform, configs in json.loads(REFERENCE.read_bytes()).items():
        for key in configs.keys() - {"default"}:
            _, width, _, tokens = key.split("_")
            pick = lookup(table, platform, {"intermediate": int(width), "numtokens": int(tokens)})
            assert (pick.key, pick.config) == (key, configs[key])


@needs_reference
def test_the_stray_reference_entry_captures_its_neighbourhood():
    picks = [lookup(REFERENCE, H100, {"intermediate": w, "numtokens": 1}) for w in (5892, 5893, 7940, 7941)]
    assert [pick.key.split("_")[1] for pick in picks] == ["4096", "7688", "7688", "8192"]
    assert {"num_stages", "indexing", "pid_type"} <= set(picks[0].unused)
    assert not {"block_sizes", "num_warps", "load_eviction_policies"} & set(picks[0].unused)


@pytest.mark.parametrize(
    ("platform", "unused"),
    [
        ("nvidia_h100", ("num_stages",)),
        ("tesla_v100", ("num_stages",)),
        ("apple_m5", ("load_eviction_policies", "num_stages")),
        ("cpu", ("num_warps", "load_eviction_policies", "num_stages")),
    ],
)
@pytest.mark.parametrize("key", ["intermediate_8_numtokens_1", "default"])
def test_a_known_schema_names_the_unused_fields(tmp_path, platform, unused, key):
    config = {"block_sizes": [1, 8], "num_warps": 4, "load_eviction_policies": [""] * 3, "num_stages": 2}
    write_table(tmp_path / "t.json", platform, {key: config})
    assert lookup(tmp_path / "t.json", platform, {"intermediate": 8, "numtokens": 1}).unused == unused


@pytest.mark.parametrize(
    ("shape", "config"),
    [({"intermediate": 8, "numtokens": 1}, {"num_warps": 3}), ({"rows": 1}, {"block_sizes": [3]})],
)
def test_a_table_that_only_resembles_a_known_schema_is_free_of_its_rules(tmp_path, shape, config):
    write_table(tmp_path / "t.json", "gpu", [(shape, config)])
    pick = lookup(tmp_path / "t.json", "gpu", shape)
    assert (pick.config, pick.unused) == (config, ())


def test_a_default_stands_in_only_for_what_is_absent(tmp_path):
    path, default, shape = tmp_path / "table.json", {"threads": 1}, {"kind": "a", "rows": 3}

    def picked(device, shape):
        pick = qsabench.lookup(path, device, shape, default=default)
        return pick.key, pick.config

    assert picked("here", shape) == ("", default)
    qsabench.write_table(path, "here", [(shape, {"threads": 2})])
    assert picked("here", shape) == ("kind=a_rows_3", {"threads": 2})
    assert picked("there", shape) == picked("here", shape | {"kind": "b"}) == ("", default)
    with pytest.raises(qsabench.InputError, match="exactly"):
        picked("here", {"rows": 3})
