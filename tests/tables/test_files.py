"""Reading and writing tables."""

import json
import subprocess
import sys

import pytest

import qsabench
from qsabench.base.errors import InputError
from qsabench.tables.read import read_table
from qsabench.tables.write import check_table, write_table

KEY = "intermediate_2048_numtokens_8"
CONFIG = {"block_sizes": [1, 512], "num_warps": 4, "num_stages": 2}
CONFIGS = {KEY: CONFIG, "default": {"block_sizes": [2, 2]}}
LISTED = [
    {"key": {"intermediate": 2048, "numtokens": 8}, "config": CONFIG},
    {"key": {}, "config": CONFIGS["default"]},
]
LAYOUTS = {"platforms": {"nvidia_h100": CONFIGS}, "keys": CONFIGS, "list": LISTED}
NEW = [({"numtokens": 16, "intermediate": 2048}, {"block_sizes": (4, 4)})]


def saved(folder, data, name="nvidia_h100.json", encoding="utf-8"):
    path = folder / name
    path.write_text(data if isinstance(data, str) else json.dumps(data), encoding=encoding)
    return path


def contents(path):
    sections = read_table(path).platforms.items()
    return {name: {key: entry.config for key, entry in each.entries.items()} for name, each in sections}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_every_layout(tmp_path, layout, encoding):
    assert contents(saved(tmp_path, LAYOUTS[layout], encoding=encoding)) == {"nvidia_h100": CONFIGS}


def test_reads_a_folder_but_not_the_evidence_in_it(tmp_path):
    saved(tmp_path, CONFIGS)
    saved(tmp_path, LISTED, "nvidia_h200.json")
    saved(tmp_path, {"format": "qsabench/1", "trials": []}, "evidence.json")
    assert contents(tmp_path) == {"nvidia_h100": CONFIGS, "nvidia_h200": CONFIGS}


def test_a_platform_may_look_like_a_key(tmp_path):
    data = {"nvidia_geforce_rtx_4090": {"rows_1": {"stage_2": 3}}}
    assert contents(saved(tmp_path, data)) == data


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize(
    ("key", "config", "why"),
    [
        ("bogus", CONFIG, "not a shape key"),
        ("intermediate_abc_numtokens_8", CONFIG, "other keys have"),
        ("intermediate_4096", CONFIG, "other keys have"),
        ("intermediate_1_numtokens_1", [1], "should be an object"),
        ("intermediate_1_numtokens_1", {"num_warps": 4}, "block_sizes is missing"),
        ("intermediate_1_numtokens_1", CONFIG | {"num_warps": "many"}, "num_warps should be"),
    ],
)
def test_a_malformed_entry_is_named(tmp_path, nested, key, config, why):
    configs = {key: config} | CONFIGS
    path = saved(tmp_path, {"nvidia_h100": configs} if nested else configs)
    with pytest.raises(InputError, match=why) as caught:
        read_table(path)
    assert str(caught.value).startswith(f"{path}: platform 'nvidia_h100', key '{key}': ")


def test_a_callers_check_is_located(tmp_path):
    def check(config):
        raise InputError("too wide.")

    with pytest.raises(InputError, match=f"key '{KEY}': too wide"):
        read_table(saved(tmp_path, CONFIGS), check=check)


NOT_TABLES = [
    "",
    "{",
    "3",
    "[1]",
    '{"name": "x"}',
    '{"trials": []}',
    '{"a": {"rows_1": {}, "rows_1": {}}}',
    '{"a": {"rows_1": {"x": NaN}}}',
    '{"compilerOptions": {"strict": true}}',
    '[{"key": "rows_1", "config": {}}]',
    json.dumps(LISTED + LISTED),
]


@pytest.mark.parametrize("text", NOT_TABLES)
def test_what_is_no_table_is_neither_read_nor_replaced(tmp_path, text):
    path = saved(tmp_path, text)
    with pytest.raises(InputError, match=path.name):
        read_table(path)
    if not text:
        return  # An empty file holds nothing to lose, and is replaced.
    with pytest.raises(InputError, match="left as it is"):
        write_table(path, "nvidia_h100", NEW)
    assert path.read_text(encoding="utf-8") == text


def test_nothing_to_read(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "absent.json")
    with pytest.raises(InputError, match="holds no config table"):
        read_table(tmp_path)


def test_writes_the_reference_layout(tmp_path):
    path = tmp_path / "new" / "table.json"
    write_table(path, "apple_m5", [({"rows": 512, "width": 4096}, {"tile": 8}), ({}, {"tile": 1})])
    expected = {"apple_m5": {"rows_512_width_4096": {"tile": 8}, "default": {"tile": 1}}}
    assert json.loads(path.read_bytes()) == expected


def test_keeps_other_platforms_and_shapes(tmp_path):
    path = saved(tmp_path, {"nvidia_h200": CONFIGS, "nvidia_h100": CONFIGS})
    write_table(path, "nvidia_h100", {KEY: {"block_sizes": [8, 8]}})
    assert contents(path) == {"nvidia_h200": CONFIGS, "nvidia_h100": CONFIGS | {KEY: {"block_sizes": [8, 8]}}}
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_keeps_the_layout_and_the_order_of_axes(tmp_path, layout):
    path = saved(tmp_path, LAYOUTS[layout])
    write_table(path, "nvidia_h100", NEW)
    added = {"intermediate_2048_numtokens_16": {"block_sizes": [4, 4]}}
    assert contents(path) == {"nvidia_h100": CONFIGS | added}
    assert next(iter(json.loads(path.read_bytes()))) == next(iter(LAYOUTS[layout]))


def test_a_folder_gains_a_file(tmp_path):
    path = saved(tmp_path, CONFIGS)
    with pytest.raises(InputError, match="holds only platform"):
        write_table(path, "apple_m5", CONFIGS)
    write_table(tmp_path, "apple_m5", CONFIGS)
    assert contents(tmp_path) == {"apple_m5": CONFIGS, "nvidia_h100": CONFIGS}


@pytest.mark.parametrize(
    "entries", [[({"rows": 1}, CONFIG)], {KEY: {"block_sizes": [3, 3]}}, {KEY: CONFIG | {"hook": print}}]
)
def test_what_could_not_be_read_back_is_not_written(tmp_path, entries):
    path = saved(tmp_path, LAYOUTS["platforms"])
    with pytest.raises(InputError):
        write_table(path, "nvidia_h100", entries)
    assert contents(path) == LAYOUTS["platforms"]


def test_checking_ahead_writes_nothing(tmp_path):
    check_table(tmp_path / "new.json", "nvidia_h100", [{"rows": 1}])
    assert [*tmp_path.iterdir()] == []
    with pytest.raises(InputError, match="axes"):
        check_table(saved(tmp_path, CONFIGS), "nvidia_h100", [{"rows": 1}])


def test_tables_need_no_mlx():
    code = "import sys, qsabench.tables.lookup, qsabench.tables.write; sys.exit('mlx.core' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_order_of_a_listed_key_does_not_change_the_rule(tmp_path):
    entries = [
        {"key": {"numtokens": tokens, "intermediate": 4096}, "config": {"block_sizes": [1, tokens]}}
        for tokens in (8, 16)
    ]
    (tmp_path / "gpu.json").write_text(json.dumps(entries))
    pick = qsabench.lookup(tmp_path, "gpu", {"intermediate": 4096, "numtokens": 9})
    assert pick.key == "intermediate_4096_numtokens_16"


def test_a_rewritten_list_keeps_its_keys_as_they_were(tmp_path):
    entry = {"key": {"causal": True, "tile": [64, 8]}, "config": {"warps": 4}}
    (tmp_path / "gpu.json").write_text(json.dumps([entry]))
    write_table(tmp_path, "gpu", [({"causal": False, "tile": [8, 8]}, {"warps": 2})])
    assert json.loads((tmp_path / "gpu.json").read_text())[0] == entry


def test_a_config_that_the_table_would_refuse_is_found_beforehand(tmp_path):
    with pytest.raises(InputError, match="block_sizes should be"):
        check_table(tmp_path / "t.json", "gpu", ["intermediate_8_numtokens_1"], [{"block_sizes": [16]}])


@pytest.mark.parametrize("config", [{"BLOCK_SIZE_M": 16}, {"8": {"BLOCK_SIZE_M": 16}}])
def test_a_table_by_batch_size_is_named_as_one(tmp_path, config):
    (tmp_path / "E=8.json").write_text(json.dumps({"triton_version": "3.4.0", "1": config, "64": config}))
    with pytest.raises(InputError, match="keyed by batch size"):
        read_table(tmp_path / "E=8.json")
