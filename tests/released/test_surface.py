"""What version 0.1.0 (commit f5b8ea0) offers. Later versions may add to it, and take nothing away.

The keys of a scenario are pinned in files/scenario.toml.
"""

import inspect
import re

import mlx.core as mx
import pytest
import yaml

import qsabench
from qsabench.result.warnings import Known
from tests.conftest import ROOT

FILES = ROOT / "tests/released/files"
# `...` is a default whose value is not pinned, such as a fresh dict.
SIGNATURES = {
    "Candidate": lambda fn, *, params=..., implementation=None, skip=None, warning=None: None,
    "Capture": lambda name, tensors, recipe, digest=None, usage=None: None,
    "Case": lambda *, control, inputs=(), candidates=..., tolerance=None, view=None, flops=None, bytes=None,
        space=None, shape=None: None,
    "Deferred": lambda build, *, params=...: None,
    "Pick": lambda config, key, platform, unused: None,
    "Space": lambda build, /, *, configs=({},), **fields: None,
    "Table": lambda source, platforms: None,
    "Tolerance": lambda *, max_abs=None, relative_rmse=None, equal_fraction=None, bits=False: None,
    "benchmark": lambda name=None, /, *, cases=None, tune_cases=None, **axes: None,
    "load_capture": lambda source="sample", /, names=None, **settings: None,
    "lookup": lambda table, device_name, shape, *, fields=None: None,
    "measure": lambda control, candidate, /, *inputs, tolerance=None, view=None, flops=None, bytes=None,
        **options: None,
    "platform_name": lambda device_name: None,
    "read_result": lambda path: None,
    "read_table": lambda path, *, check=None: None,
    "record": lambda block, /, *args, **kwargs: None,
    "save_capture": lambda path, tensors, /, **settings: None,
    "write_table": lambda path, platform, entries: None,
}  # fmt: skip
MEMBERS = {
    "Capture": "keys require shape dtype weight_shape weight scale preparation check_attention sized_for "
    "changed note",
    "Result": "format complete created command scope selection seed settings shard planned environment "
    "inputs activation_ranges sources warnings trials threshold failed",
    "Table": "find section",
    "Tolerance": "exact",
    "Trial": "id group variant params candidate_params status error error_detail verdict speedup speedup_ci "
    "reduction_pct seconds_to_decide wall_speedup max_abs relative_rmse equal_fraction worst implementation "
    "control_implementation warnings clock tick_ms repeats sampling_seconds flops bytes input_hash order "
    "control candidate failed blocks case median_ms",
}

SELECTING = "--capture --variant --filter --set --map --seed"
MEASURING = (
    "--blocks --order --warmup --budget --threshold --clock --cache --sustain --timeout --out --format"
)
RUNNING = f"{SELECTING} {MEASURING} --repeats --one-core --all-cores --resume --shard"
FLAGS = {
    "": "--version",
    "run": RUNNING,
    "list": f"{SELECTING} --shard --format",
    "report": "--format",
    "capture": "--out --tokens --text --text-file --layer --weights --no-weights",
    "compare": "--gate --threshold --absolute --allow-missing --out --format",
    "gate": f"{SELECTING} {MEASURING} --base --base-python --base-env --head-env --setup --strict "
    "--allow-missing --pairs",
    "tune": f"{RUNNING} --table --audit --platform --total-budget",
    "merge": "--out --format",
    "calibrate": "--seconds --threshold --budget --clock --seed --out --format",
    "golden record": f"{SELECTING} --out --timeout",
    "golden check": "--target --capture --timeout --format",
}
FORMATS = "table json markdown csv html junit action"
WARNING_CODES = (
    "drift stalls few_blocks near_empty no_finite_output cache_unchecked clocks_disagree no_device_clock "
    "cuda_graphs_off throttling power_cap battery low_power other_processes code_changed implementation "
    "slow_backend non_finite_input layout incomplete other_device other_mode other_clock absolute_change "
    "nothing_timed"
)
VARIABLES = "QSABENCH_GOLDEN QSABENCH_PYTHON QSABENCH_SIDE"
ACTION_DEFAULTS = {
    "target": None,
    "base": "${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha "
    "|| github.event.before }}",
    "threshold": "3",
    "setup": "",
    "args": "",
    "out": "qsabench-gate.json",
    "extras": "cpu",
    "working-directory": ".",
}


def ids(variants, *cases):
    return [variant + case for case in cases or [""] for variant in variants.split()]


CONTEXTS = ("context=128", "context=512")
ATTENTION = ids("q k v kv qk qkv")
SPARSE = "gather_rows dense_mask compiled fused"
CPU_TRIALS = {
    "attention": ATTENTION,
    "attention-prepare": ATTENTION,
    "attention-layout": ATTENTION,
    "projection": ids("kv qk qkv"),
    "mpp": [
        f"tiled[operator={operator},tile={tile},simdgroups=1,walk={walk}]"
        for operator in ("fc1", "fc2")
        for tile in ("16x32x256", "32x64x512")
        for walk in (0, 8)
    ],
    "silu-mul-fp8": ids(
        "compiled kernel", *(f"[intermediate={i},numtokens={n}]" for i in (2048, 2880) for n in (1, 8, 64))
    ),
    "qsa-select": ids("flash decode_tokens dense compiled fused", *(f"[rows=1,{c}]" for c in CONTEXTS))
    + ids("flash_prefill gather_rows dense compiled fused", *(f"[rows=8,{c}]" for c in CONTEXTS)),
    "qsa-attention": ids(SPARSE, *(f"[rows={r},{c},selection=random]" for r in (1, 8) for c in CONTEXTS))
    + ids(SPARSE, *(f"[rows=8,{c},selection=overlapping]" for c in CONTEXTS))
    + ids("self", *(f"[rows={r},{c},selection=all]" for r in (1, 8) for c in CONTEXTS)),
}


def test_the_public_names():
    assert {*SIGNATURES, *MEMBERS, "InputError", "Skip"} <= set(qsabench.__all__)
    assert issubclass(qsabench.InputError, ValueError) and issubclass(qsabench.Skip, Exception)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_call_that_worked_still_does(name):
    released = inspect.signature(SIGNATURES[name]).parameters
    now = inspect.signature(getattr(qsabench, name)).parameters
    for place, old in enumerate(released.values()):
        if old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            assert old.kind in [each.kind for each in now.values()]
            continue
        new = now[old.name]
        assert new.kind == old.kind
        assert old.kind == old.KEYWORD_ONLY or list(now)[place] == old.name
        assert old.default in (old.empty, new.default) or (
            old.default is ... and new.default is not new.empty
        )
    for new in now.values():
        optional = new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)
        assert optional or new.name in released


@pytest.mark.parametrize("name", MEMBERS)
def test_fields_and_methods(name):
    kind = getattr(qsabench, name)
    assert set(MEMBERS[name].split()) <= {*dir(kind), *getattr(kind, "model_fields", ())}


@pytest.mark.parametrize("command", FLAGS)
def test_commands_flags_and_formats(output, command):
    text = output(*command.split(), "--help")
    declared = " ".join(re.findall(r"^  (-\S+(?:(?:,| /) -\S+)*)", text, re.M))
    assert set(FLAGS[command].split()) <= set(re.findall(r"--[\w-]+", declared))
    if "--format" in FLAGS[command]:
        formats = "table json" if command in ("list", "calibrate", "golden check") else FORMATS
        assert set(formats.split()) <= set(re.search(r"^  --format \W([\w|]+)", text, re.M)[1].split("|"))


def test_exit_codes(cli, output):
    output("report", FILES / "result.json", code=0)
    output("report", FILES / "gate.json", code=1)
    assert "is the output of `qsabench calibrate`" in cli.refusal("report", FILES / "calibration.json")
    assert "130 interrupted" in " ".join(output("--help").split())


def test_warning_codes_and_variables():
    """Most need a certain machine to appear, so this only finds where each is defined."""
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "qsabench").rglob("*.py"))
    assert set(VARIABLES.split()) <= set(re.findall(r'"(\w+)"', source))
    assert set(WARNING_CODES.split()) <= {kind.stored_code() for kind in Known.__subclasses__()}


def test_the_inputs_of_the_action():
    inputs = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))["inputs"]
    assert {name: inputs[name].get("default") for name in ACTION_DEFAULTS} == ACTION_DEFAULTS
    assert [name for name, each in inputs.items() if each.get("required")] == ["target"]


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="a GPU has other grids of trials")
@pytest.mark.parametrize("scenario", CPU_TRIALS)
def test_built_in_trial_ids(output, scenario):
    assert {f"{scenario}/{each}" for each in CPU_TRIALS[scenario]} <= set(output("list", scenario).split())
