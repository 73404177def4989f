"""The Metal QSA kernels against the plain operator, and attention against float64."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import probe
from qsabench.kernels.qsa import metal, plain
from qsabench.kernels.qsa.metal import probes, selection
from tests.metal_emulation import (
    EmulationError,
    emulate,
    emulated_and_on_device,
    exported,
    needs_apple_gpu,
    precompile,
)
from tests.metal_emulation.qsa_cases import SCORES, Attended, Rotated, Scored, Top

CASES = {
    "queries": Rotated(),
    "queries far on": Rotated(rows=2, pos=262_000),
    "queries promoted": Rotated(promoted=True, width=24, rotated=24, heads=3),
    "queries of odd width": Rotated(width=71, rotated=6, dtype=mx.float16),
    "queries in constant memory": Rotated(rows=1, heads=1, width=4, rotated=2, dtype=mx.float32),
    "pool": Rotated(ratio=4),
    "pool promoted": Rotated(ratio=4, promoted=True),
    "pool of three": Rotated(ratio=3, width=40, rotated=16, dtype=mx.float32),
    "tile": Scored(),
    "tile of the real model": Scored(rows=3, blocks=33, width=128),
    "several tiles": Scored(rows=17, blocks=67),
    "masked tiles": Scored(rows=9, blocks=70, pos=123),
    "tile of nine heads": Scored(rows=1, blocks=9, heads=9, width=8, ratio=3, dtype=mx.float16),
    "tile in tf32": Scored(rows=3, blocks=20, heads=2, width=40, dtype=mx.float32, tf32=True),
    "row of the real model": Scored(rows=1, blocks=131, width=128),
    "rows in float32": Scored(rows=2, heads=7, width=40, dtype=mx.float32),
    **{f"top of {kind}": Top(kind) for kind in SCORES},
    "top of fewer than k": Top(blocks=11),
    "top of exactly k": Top(blocks=16),
    "top in constant memory": Top(rows=1, blocks=5),
    "top with fillers": Top("distinct", rows=6, pos=58),
    "top with nothing visible": Top(pos=0),
    "top of a whole segment": Top(rows=1, blocks=1024),
    "top of a short last segment": Top(blocks=2051),
    "top in three passes": Top(rows=1, blocks=17 * 1024 + 9, topk=64, kind="distinct"),
    "top across simdgroups": Top(blocks=2000, topk=100),
    "top of the real model": Top(rows=1, blocks=8192 + 700, topk=512),
    "attention": Attended(),
    "attention split": Attended(rows=1, topk=24, pos=130),
    "attention split over fillers": Attended(rows=26, heads=(3, 1), topk=15, pos=37, width=8),
    "attention from the first token": Attended(rows=5, pos=0),
    "attention before a block is complete": Attended(pos=0),
    "attention sharp": Attended(rows=1, topk=24, pos=130, sharpness=200.0),
    **{
        f"attention {layout}": Attended(rows=1, layout=layout)
        for layout in ("whole", "token-major", "transposed")
    },
    "attention of the real model": Attended(rows=1, heads=(24, 2), width=256, topk=5),
    "attention over the real budget": Attended(rows=1, heads=(12, 1), width=40, topk=512, pos=4002),
    "attention in teams": Attended(rows=1, heads=(19, 1), width=40, ratio=3, dtype=mx.float16),
    "attention in float32": Attended(rows=1, heads=(2, 2), width=136, topk=8, ratio=1, dtype=mx.float32),
}
QUERIES, TILE, ROW, TOP = Rotated(), Scored(), Scored(rows=1, blocks=40), CASES["top across simdgroups"]
SPLIT, TEAMS = CASES["attention split"], CASES["attention in teams"]


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    precompile(CASES.values())


@pytest.fixture(autouse=True)
def no_verdicts():
    """An emulated verdict must not stand in for a device's, nor a planted fault outlive its test."""
    probes.clear_cache()
    yield
    probes.clear_cache()


@emulated_and_on_device
@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(run, name):
    CASES[name].verify(run(CASES[name]))


@needs_apple_gpu
@pytest.mark.parametrize(
    "case",
    [
        Scored(rows=70, blocks=9001, width=128),
        Top(rows=40, blocks=65536, topk=512),
        Top(blocks=30000, topk=selection.MAX_TOPK),
        Attended(rows=1, heads=(24, 2), width=256, topk=512, pos=9001),
        Attended(rows=90, heads=(24, 2), width=256, topk=512, pos=2100),
    ],
)
def test_sizes_too_large_to_emulate(case):
    assert metal.probe(case.operation, *case.arguments()) is None
    case.verify(case())


@emulated_and_on_device
def test_select_in_chunks_equals_plain(run, monkeypatch):
    monkeypatch.setattr(selection, "CHUNK_BYTES", 1500)
    queries, pooled, pos, ratio, _ = replace(TILE, rows=7, pos=57).arguments()
    assert selection.chunk_rows(pooled.shape[0], 16) == 3
    # Whole numbers make every score exact, and many of them equal.
    queries, pooled = mx.round(queries), mx.round(pooled / 3)
    selected = run(lambda: metal.select(queries, pooled, 16, pos, ratio))
    expected = plain.top_blocks(plain.scores(queries, pooled, pos, ratio), 16, pos, ratio)
    assert [x.tolist() for x in selected] == [x.tolist() for x in expected]


@emulated_and_on_device
def test_select_differs_only_at_the_cut(run):
    case = Scored(rows=9, blocks=300)
    queries, pooled, pos, ratio, _ = case.arguments()
    ids, valid = run(lambda: metal.select(queries, pooled, 16, pos, ratio))
    assert mx.all(valid) and mx.all(ids[:, 1:] > ids[:, :-1])
    scores = np.array(case.expected())
    kept = np.sort(np.take_along_axis(scores, np.array(ids), axis=1))
    np.testing.assert_allclose(kept, np.sort(scores)[:, -16:], rtol=1e-6)


@pytest.mark.parametrize("topk", [1, 512, selection.MAX_TOPK])
@pytest.mark.parametrize("blocks", [100, 2**15, 2**16 + 1, 2**22])
def test_three_chunks_stay_under_256_mib(monkeypatch, blocks, topk):
    sizes = []

    def measure(name, inputs, outputs, *_, **__):
        arrays = [mx.zeros(*output) for output in outputs.values()]
        return lambda *_: sizes.extend(x.nbytes for x in arrays) or arrays

    monkeypatch.setattr(selection, "launcher", measure)
    rows = selection.chunk_rows(blocks, topk)
    metal.select(mx.zeros((rows, 4, 128)), mx.zeros((blocks, 128)), topk, 0, 4)
    assert 0 < 3 * sum(sizes) < 256 * 2**20


@needs_apple_gpu
def test_select_stays_under_256_mib():
    queries, pooled, pos, ratio, _ = Scored(rows=2048, blocks=65536, width=128).arguments()
    mx.eval(queries, pooled)
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(metal.select(queries, pooled, 512, pos, ratio))
    assert mx.get_peak_memory() - before < 256 * 2**20


@pytest.mark.parametrize(
    "cases",
    [
        [replace(QUERIES, rows=rows, pos=rows) for rows in (1, 9)],
        [Rotated(ratio=4, rows=rows, pos=rows) for rows in (1, 9)],
        [replace(ROW, blocks=blocks) for blocks in (9, 700)],
        [Top(rows=1, blocks=blocks) for blocks in (9, 700, 70_000)],
        [replace(SPLIT, pos=pos) for pos in (130, 131, 900)],
    ],
)
def test_decoding_compiles_nothing_new(cases):
    assert len({frozenset(exported(case)) for case in cases}) == 1


@emulated_and_on_device
@pytest.mark.parametrize("case", [QUERIES, TILE, Top()])
def test_position_may_be_an_array(run, case):
    arguments = list(case.arguments())
    place = 3 if case is QUERIES else 2
    arguments[place] = mx.array(arguments[place])
    case.verify(run(lambda: getattr(metal, case.operation)(*arguments)))


@emulated_and_on_device
def test_attention_ignores_ids_outside_the_cache(run):
    case = Attended()
    q, keys, values, ids, valid, *rest = case.arguments()
    strays = mx.array([[-1, 2**31 - 1, 99]] * case.rows)
    ids, valid = mx.concatenate([ids, strays], axis=1), mx.concatenate([valid, strays != 0], axis=1)
    case.verify(run(lambda: metal.attend(q, keys, values, ids, valid, *rest)))


@emulated_and_on_device
def test_attention_counts_the_tail_once_if_an_id_names_it(run):
    case = Attended(pos=60)
    q, keys, values, ids, valid, *rest = case.arguments()
    tails = mx.full((case.rows, 1), case.pos // case.ratio)
    ids, valid = mx.concatenate([ids, tails], axis=1), mx.concatenate([valid, tails != 0], axis=1)
    case.verify(run(lambda: metal.attend(q, keys, values, ids, valid, *rest)))


def test_empty_inputs_launch_nothing():
    assert Rotated(rows=0, ratio=4)().shape == (0, 128)
    queries, pooled, *_ = Scored(blocks=0).arguments()
    assert [x.shape for x in metal.select(queries, pooled, 16, 0, 4)] == [(11, 0), (11, 0)]


@emulated_and_on_device
@pytest.mark.parametrize("case", [QUERIES, CASES["pool promoted"], TILE, Top(), Attended()])
def test_probe_passes_and_is_remembered(run, case):
    assert run(lambda: metal.probe(case.operation, *case.arguments())) is None
    # Outside `run`, a launch would fail on a machine without Metal.
    assert metal.probe(case.operation, *replace(case, rows=1).arguments()) is None


def test_probe_notices_another_matrix_layout():
    queries, pooled, pos, ratio, _ = TILE.arguments()
    fault = ("(lane >> 2 & 4) | (lane >> 1 & 3)", "(lane >> 2 & 4) | (~lane >> 1 & 3)")
    assert (
        emulate(lambda: metal.probe("select", queries, pooled, 16, pos, ratio), fault) == probe.WRONG_VALUES
    )


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        (replace(QUERIES, rotated=130), {}, "frequencies"),
        (replace(QUERIES, width=1026), {}, "up to 1024"),
        (QUERIES, {1: mx.ones(3)}, "weight"),
        (Rotated(ratio=4), {3: 5}, "blocks \\* ratio"),
        (replace(TILE, width=12), {}, "multiple of 8"),
        (replace(TILE, dtype=mx.int32), {}, "do not take"),
        (TILE, {1: mx.ones((4, 32))}, "differ in dtype"),
        (TILE, {3: 0}, "ratio"),
        (Top(topk=0), {}, "1 to 4096"),
        (Top(topk=4097), {}, "1 to 4096"),
        (Top(), {0: mx.ones((2, 9), mx.float16)}, "float32"),
        (Attended(width=264), {}, "up to 256"),
        (Attended(heads=(5, 2)), {}, "do not divide"),
        (Attended(), {3: mx.zeros((2, 9), mx.uint32)}, "int32"),
        (Attended(), {4: mx.ones((2, 8), mx.bool_)}, "not both"),
    ],
)
def test_refuses_with_a_reason(case, changes, reason):
    arguments = [changes.get(place, x) for place, x in enumerate(case.arguments())]
    with pytest.raises(ValueError, match=reason) as raised:
        getattr(metal, case.operation)(*arguments)
    assert metal.unsupported(case.operation, *arguments) == str(raised.value)
    assert metal.probe(case.operation, *arguments) == str(raised.value)


def test_unknown_operation():
    with pytest.raises(ValueError, match="one of norm_rotate"):
        metal.unsupported("sort")


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
# Each is a case, a text and its replacement.
FAULTS = {
    "one rounding in the norm": (QUERIES, "qsabench::rounded<U>(held", "(held"),
    "mask a tile too early": (CASES["masked tiles"], "first_row + 8) / RATIO", "first_row + 1) / RATIO - 1"),
    "no tie term": (TILE, "* 1e-12f", "* 0.0f"),
    "keys past the end": (ROW, "metal::min(8 * j + down, blocks - 1 - first_block)", "8 * j + down"),
    "minus zero below zero": (Top("zeros"), "0x80000000u - magnitude", "0x7fffffffu - magnitude"),
    "one row of tallies": (TOP, "bit % 2", "0"),
    "no barrier after the choice": (TOP, f"{BARRIER}  // The choice", "//"),
    "keys taken as contiguous": (Attended(), "kv_head * keys_strides[0]", "kv_head * tokens * WIDTH"),
    "no barrier after the weights": (TEAMS, f"{BARRIER}  // The weights", "//"),
    "splits weighted alike": (SPLIT, "qsabench::weight_of(moments[2 * (first + s)], peak)", "1.0f"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught(name):
    case, *fault = FAULTS[name]
    try:
        outputs = emulate(case, fault)
    except EmulationError as error:
        assert "Sanitizer" in str(error) or "runtime error" in str(error) or "diverged" in str(error)
    else:
        with pytest.raises(AssertionError):
            case.verify(outputs)
