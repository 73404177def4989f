"""The C++ kernel of the preparation: its values, its life in MLX's graph, its build, and other processors."""

import gc
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from qsabench import InputError
from qsabench.capture.preparation import Angles, Rope, prepare
from qsabench.kernels import native, probe
from qsabench.kernels.prepare import cpu
from qsabench.kernels.prepare.fused import PREPARE, fallback_warning
from tests.compared import compare
from tests.conftest import ROOT
from tests.kernels.test_prepare import CASES, HEADS, TOKENS, make

pytestmark = pytest.mark.skipif(bool(native.unavailable()), reason=str(native.unavailable()))

USUAL = CASES[5]
# Widths that leave every narrower step something to do, down to a single channel.
AWKWARD = [
    ("qkv", mx.bfloat16, 191, 126, False, True, True),
    ("qkv", mx.bfloat16, 63, 62, True, True, False),
    ("qkv", mx.float16, 127, 126, False, True, False),
    ("qkv", mx.float32, 63, 62, True, True, True),
]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


@pytest.fixture(params=["kernel", "fallback"])
def bind(request):
    return cpu.fuse if request.param == "kernel" else lambda *given: PREPARE.fallback(*given).function


def plain(operands, preparation):
    return {name: prepare(name, x, preparation) for name, x in operands.items()}


def assert_agree(expected, found):
    assert compare(expected, found, None).problem is None


@pytest.mark.parametrize("case", CASES + AWKWARD, ids=str)
def test_it_is_chosen_and_matches_plain(case):
    operands, preparation = make(*case)
    choice = PREPARE.choose(operands, preparation)
    assert choice.implementation == "C++ kernel", choice.reason
    found = choice.function(operands)
    assert_agree(plain(operands, preparation), found)
    assert all(memoryview(x).c_contiguous for x in found.values())


@pytest.mark.parametrize("case", [*CASES[5:], *AWKWARD], ids=str)
def test_its_bits_are_those_of_mlxs_operations(case, bind):
    operands, preparation = make(*case, tokens=1100)
    found = bind(operands, preparation)(operands)
    assert compare(plain(operands, preparation), found, None).equal_fraction == 1


def test_tables_in_the_operands_dtype_round_each_product(bind):
    operands, preparation = make(*USUAL)
    preparation = replace(preparation, rope=replace(preparation.rope, dtype=mx.bfloat16))
    found = bind(operands, preparation)(operands)
    assert compare(plain(operands, preparation), found, None).equal_fraction == 1


def test_cut_tables_turn_each_token_by_its_row(bind):
    operands, preparation = make(*CASES[6])
    whole = Rope.from_angles(Angles(10_000.0), 100, 64, interleaved=True)
    cut = replace(preparation, rope=replace(whole, cos=whole.cos[20:], sin=whole.sin[20:]))
    later = replace(preparation, rope=replace(whole, angles=Angles(10_000.0, offset=20)))
    for found in (bind(operands, cut)(operands), bind(operands, preparation)(operands, cut)):
        assert compare(plain(operands, later), found, None).equal_fraction == 1


def test_where_mlx_adds_in_another_order_the_norm_is_left_to_it(monkeypatch):
    monkeypatch.setattr(cpu, "norm_has_mlxs_bits", lambda: False)
    monkeypatch.setattr(mx.fast, "rms_norm", lambda x, weight, eps: x * weight)
    operands, preparation = make(*USUAL)
    other, fused = replace(preparation, norms={"q": -preparation.norms["k"]}), cpu.fuse(operands, preparation)
    assert compare(plain(operands, preparation), fused(operands), None).equal_fraction == 1
    assert compare(plain(operands, other), fused(operands, other), None).equal_fraction == 1


def test_the_fallback_refuses_tables_with_too_few_rows():
    operands, preparation = make(*USUAL)
    with pytest.raises(InputError, match="each of 37 tokens, not 1"):
        PREPARE.choose(operands, replace(preparation, rope=Rope(mx.ones((1, 8)), mx.ones((1, 8)))))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: mx.concatenate([x, x, x], axis=1)[:, x.shape[1] : -x.shape[1]],
        lambda x: mx.contiguous(x.swapaxes(0, 1)).swapaxes(0, 1),
        lambda x: mx.contiguous(x.T).T,
        lambda x: x[::-1, ::-1, ::-1],
        lambda x: mx.broadcast_to(x[:1, :1, :1], x.shape),
    ],
    ids=["part of a fused projection", "head-major", "channel-major", "reversed", "broadcast"],
)
def test_strided_operands(view, bind):
    operands, preparation = make(*USUAL)
    strided = {name: view(x) for name, x in operands.items()}
    assert_agree(plain(strided, preparation), bind(operands, preparation)(strided))


@pytest.mark.parametrize("case", [USUAL, *AWKWARD[:3]], ids=str)
def test_nan_and_infinity_go_where_mlx_puts_them(case, bind):
    operands, preparation = make(*case)
    for x in operands.values():
        x[0, 0, 0], x[1, 0, -1], x[2, 0, 5] = mx.nan, mx.inf, -mx.inf
    for each in (preparation, replace(preparation, norms={})):
        found = bind(operands, each)(operands)
        for name, expected in plain(operands, each).items():
            assert all(mx.array_equal(test(found[name]), test(expected)) for test in (mx.isnan, mx.isinf))


@pytest.mark.parametrize("case", AWKWARD[:2], ids=str)
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0xFFFFFFFF], ids=hex)
def test_a_nan_of_any_bits_in_a_table_stays_one(case, bits):
    operands, preparation = make(*case)
    cos = mx.full(preparation.rope.cos.shape, bits, mx.uint32).view(mx.float32)
    preparation = replace(preparation, rope=replace(preparation.rope, cos=cos, angles=None))
    assert mx.isnan(cpu.fuse(operands, preparation)(operands)["q"][..., : preparation.rope.width]).all()


@pytest.mark.usefixtures("unfused")
def test_queued_calls_outlive_their_inputs_and_their_function():
    operands, preparation = make(*USUAL)
    fused, before = cpu.fuse(operands, preparation), mx.get_active_memory()
    queued = [fused({name: x * step for name, x in operands.items()})["k"] for step in range(1, 30)]
    assert mx.get_active_memory() <= before + 1024, "a call computed something"
    del fused
    gc.collect()
    for output in queued:
        mx.async_eval(output)
    for step, output in enumerate(queued, 1):
        assert_agree({"k": prepare("k", operands["k"] * step, preparation)}, {"k": output})


def test_under_compile(bind):
    operands, preparation = make(*USUAL)
    compiled = mx.compile(bind(operands, preparation))
    for given in (operands, {name: x[::-1] for name, x in operands.items()}):
        assert_agree(plain(given, preparation), compiled(given))


def test_other_operands_than_it_was_bound_to_are_refused():
    operands, preparation = make(*USUAL)
    fused = cpu.fuse(operands, preparation)
    for other in (
        operands["k"][..., :64],
        mx.tile(operands["k"], (2, 1, 1)),
        operands["k"].astype(mx.float32),
    ):
        with pytest.raises(ValueError, match="was bound to"):
            fused(operands | {"k": other})
    with pytest.raises(TypeError):
        fused(operands | {"k": np.zeros(3)})


def test_constants_that_it_would_read_past_are_refused():
    operands, preparation = make(*USUAL)
    rope = preparation.rope
    short = replace(preparation, rope=replace(rope, cos=rope.cos[:5], sin=rope.sin[:5]))
    assert "tables do not fit" in cpu.unsupported(operands, short)
    assert "norm's weight" in cpu.unsupported(operands, replace(preparation, norms={"q": mx.ones(3)}))


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("product(a, c) -", "product(a, c) +", probe.WRONG_VALUES),
        ("x.tokens - first;", "x.tokens - first - 1;", probe.UNWRITTEN),
        ("Angles angles;", "Angles angles = undeclared;", "could not be built"),
    ],
)
def test_the_probe_finds_a_planted_fault_and_the_fallback_says_so(
    tmp_path, monkeypatch, right, wrong, reason
):
    source = shutil.copytree(cpu.SOURCE.parent, tmp_path / "prepare") / cpu.SOURCE.name
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    monkeypatch.setattr(cpu, "SOURCE", source)
    choice = PREPARE.choose(*make(*USUAL))
    assert choice.implementation.startswith("mx.compile")
    assert reason in fallback_warning(choice)


def test_a_missing_compiler_is_no_failure_of_the_probe(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    refusal = PREPARE.find(*make(*USUAL))
    assert "no C++ compiler" in refusal.reason and not refusal.probe_failed


def test_the_cache_is_shared_by_processes_and_survives_damage(tmp_path):
    source, cache = tmp_path / "answer.cpp", tmp_path / "cache"
    code = (
        "import sys, pathlib, qsabench.kernels.native as n; print(n.load(pathlib.Path(sys.argv[1])).answer())"
    )

    def answers(count=1, folder=cache):
        environment = os.environ | {"XDG_CACHE_HOME": str(folder)}
        command = [sys.executable, "-c", code, source]
        started = [
            subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) for _ in range(count)
        ]
        return [int(each.communicate()[0]) for each in started]

    source.write_text('extern "C" int answer() { return 1; }')
    assert answers(3) == [1, 1, 1]
    for damaged in (
        lambda _: b"damaged",
        lambda whole: whole[:5000],
        lambda whole: whole[:999].ljust(len(whole)),
    ):
        for library in (cache / "qsabench" / "native").iterdir():
            library.write_bytes(damaged(library.read_bytes()))
        assert answers() == [1]
    assert answers(folder=source) == [1], "a cache that cannot be written"
    source.write_text('extern "C" int answer() { return 2; }')
    assert answers() == [2]


def other_builds():
    """A compiler's command, and what runs its programs, for those that this machine has."""
    builds = {}
    # Before version 12, GCC has no float16 on x86-64 without F16C.
    if shutil.which("c++") and b"__FLT16_MAX__" in subprocess.check_output(
        ["c++", "-dM", "-E", "-xc++", os.devnull]
    ):
        builds["no extensions"] = (["c++"], [])
    cpuinfo = Path("/proc/cpuinfo")
    if platform.machine() == "x86_64" and cpuinfo.exists():
        features = cpuinfo.read_text().split()
        if "avx2" in features:
            builds["AVX2"] = (["g++", "-mavx2", "-mf16c", "-fsanitize=address", "-O0"], [])
        if "avx512bw" in features:
            builds["AVX-512 without bfloat16"] = (["g++", "-mavx512bw", "-mavx512vl", "-mf16c"], [])
        builds["clang"] = (["clang++", "-march=native"], [])
        builds["arm64"] = (["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"])
        if shutil.which("aarch64-linux-gnu-g++"):
            builds["arm64, clang"] = (["clang++", "--target=aarch64-linux-gnu", "-static"], ["qemu-aarch64"])
    return [
        pytest.param(compiler, runner, id=name)
        for name, (compiler, runner) in builds.items()
        if all(map(shutil.which, [compiler[0], *runner]))
    ]


@pytest.mark.parametrize(("compiler", "runner"), other_builds())
@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_as_built_for_other_processors(tmp_path, compiler, runner, case):
    operands, preparation = make(*case)
    x, rope, program = operands["q"], preparation.rope, tmp_path / "driver"
    flags = [*native.FLAGS, *cpu.macros(x, rope), f"-DTOKENS={TOKENS}", f"-DHEADS={HEADS['q']}"]
    driver = Path(__file__).with_name("prepare_driver.cpp")
    subprocess.run(
        [compiler[0], *flags, *compiler[1:], f"-I{cpu.SOURCE.parent}", driver, "-o", program], check=True
    )
    given = b"".join(map(bytes, [x, preparation.norms["q"], *cpu.tables(rope, x.dtype)]))
    output = subprocess.run([*runner, program], input=given, stdout=subprocess.PIPE, check=True).stdout
    expected = prepare("q", x, preparation)
    found = mx.array(np.frombuffer(output, np.uint8)).view(x.dtype).reshape(expected.shape)
    assert_agree({"q": expected}, {"q": found})
    assert mx.array_equal(expected, found) or not cpu.norm_has_mlxs_bits()
