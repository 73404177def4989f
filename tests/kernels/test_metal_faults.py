"""Faults planted in the real kernels, each of which the emulation must catch."""

from dataclasses import replace

import pytest

from qsabench.kernels.matmul import metal
from qsabench.kernels.matmul.config import TileConfig
from tests.metal_emulation import EmulationError, emulate
from tests.metal_emulation.cases import Prepared, Product

MPP = Product("mpp", TileConfig((16, 32, 32), 2, walk=2), (37, 45, 64))
PIECES = Product("mpp_pieces", TileConfig((64, 64, 32), 4), (69, 101, 64))
SIMDGROUP = Product("simdgroup", TileConfig((32, 32, 16), 4), (37, 45, 37))
QUANTISED = replace(MPP, bits=4)
PREPARED = Prepared("qk", tokens=3, width=64, rotated=32)
TINY = Prepared("q", tokens=1, width=4, rotated=4)

OUT_OF_BOUNDS = "heap-buffer-overflow"
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
STRIP_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"

# Each is a case, a text, its replacement, and what the error must say.
ERRORS = {
    "no edge test on the store": (MPP, "if (row < rows && column < columns) {", "{", OUT_OF_BOUNDS),
    "fixed slice of a cut tile": (MPP, "tile.rows == TILE_M && ", "", OUT_OF_BOUNDS),
    "fixed k over a remainder": (
        replace(MPP, shape=(37, 45, 40)),
        " && depth % TILE_K == 0",
        "",
        "outside its tensor",
    ),
    "fixed k on a cut tile": (MPP, "static_cast<int>(metal::dynamic_extent)", "TILE_K", "past the edge"),
    "k of zero": (MPP, "static_cast<int>(metal::dynamic_extent)", "0", "k must be dynamic"),
    "swapped extents": (MPP, "(depth, TILE_M)", "(TILE_M, depth)", "outside its tensor"),
    "invalid element": (MPP, "if (sums.is_valid_element(i)) sums[i]", "sums[i]", "invalid element"),
    "wrong scope": (MPP, "simdgroups<SIMDGROUPS>", "simdgroups<2 * SIMDGROUPS>", "exactly the simdgroups"),
    "no template keyword": (
        MPP,
        "product.template get",
        "product.get",
        "primary-expression|'template' keyword",
    ),
    "no cast from const": (MPP, "(device T*)x", "x", "invalid conversion from .const|cannot initialize"),
    "temporary operand": (MPP, "run(left,", "run(decltype(left)(left),", "lvalue"),
    "bare decltype": (MPP, "metal::remove_addrspace_t<decltype(w_first)>", "decltype(w_first)", "Metal 4.1"),
    "implicit bfloat": (
        MPP,
        "finished(epilogue, static_cast<float>(sums[i]), y, at, row, column)",
        "sums[i]",
        "no match for .operator=|no viable overloaded .=",
    ),
    "no address space": (MPP, "thread Sums& sums", "Sums& sums", "needs an address space"),
    "reserved word": (MPP, "span", "half", "qualified-id|not allowed inside a function"),
    "a piece outside the output": (
        PIECES,
        "if (piece.rows <= 0 || piece.columns <= 0) return;",
        "",
        "is empty",
    ),
    "a barrier among cut pieces": (PIECES, "if (SIMDGROUPS > 1) ", "", "diverged"),
    "no zero padding": (SIMDGROUP, "row < rows && k + 4 <= span", "row < rows", OUT_OF_BOUNDS),
    "too much threadgroup memory": (SIMDGROUP, ": STRIPS) / 4]", ": STRIPS) * 2]", "32 KiB"),
    "too little threadgroup memory": (SIMDGROUP, ": STRIPS) / 4]", ": STRIPS) / 5]", OUT_OF_BOUNDS),
    "return before a barrier": (
        SIMDGROUP,
        "const int part_row",
        "if (group) return; const int part_row",
        "diverged",
    ),
    "matrix address by lane": (SIMDGROUP, "PITCH + inner, PITCH", "PITCH + lane % 2, PITCH", "diverged"),
    "misaligned vector": (SIMDGROUP, "PITCH = TILE_K + 4", "PITCH = TILE_K + 1", "misaligned"),
    "constant pointer as device": (TINY, "const constant T* from", "const device T* from, int", "load_pack"),
    "no test of the head": (PREPARED, " || first_head + h >= HEADS", "", OUT_OF_BOUNDS),
}

WRONG_ANSWERS = {
    "multiply in a loop": (MPP, "mode::multiply_accumulate", "mode::multiply"),
    "sums not cleared": (MPP, "  clear_sums(sums);", ""),
    "row for column": (replace(MPP, shape=(32, 64, 64)), "position[1]", "position[0] % 16"),
    "walk repeats tiles": (MPP, "first + within % height", "first"),
    "pieces repeat": (PIECES, "group % (TILE_N / PIECE_N)", "group / (TILE_N / PIECE_N)"),
    "no barrier before staging": (SIMDGROUP, f"{BARRIER}  // The last", "//"),
    "no barrier after staging": (SIMDGROUP, f"{BARRIER}  // The new", "//"),
    "no barrier before the result": (SIMDGROUP, f"{BARRIER}  // The storage", "//"),
    "no barrier before the copy": (SIMDGROUP, f"{STRIP_BARRIER}  // The strip is", "//"),
    "no barrier after the copy": (SIMDGROUP, f"{STRIP_BARRIER}  // The strip has", "//"),
    "no transpose": (SIMDGROUP, "ulong2(0, 0), true", "ulong2(0, 0), false"),
    "high bits first": (QUANTISED, "(i % PER_WORD * BITS)", "((PER_WORD - 1 - i % PER_WORD) * BITS)"),
    "norm over half the lanes": (PREPARED, "mask = LANES / 2", "mask = LANES / 4"),
    "no epsilon": (PREPARED, "squares / WIDTH + eps", "squares / WIDTH"),
    "rotation backwards": (PREPARED, "a * c.at[i] - b", "a * c.at[i] + b"),
    "k with the norm of q": (PREPARED, "k, k_norm, cos_table", "k, q_norm, cos_table"),
}


@pytest.mark.parametrize("case", [MPP, PIECES, SIMDGROUP, QUANTISED, PREPARED, TINY])
def test_cases_pass_without_a_fault(case):
    case.verify(emulate(case))


@pytest.mark.parametrize("name", ERRORS)
def test_fault_is_an_error(name):
    case, text, replacement, message = ERRORS[name]
    with pytest.raises(EmulationError, match=message):
        emulate(case, (text, replacement))


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_fault_changes_the_answer(name):
    case, *fault = WRONG_ANSWERS[name]
    outputs = emulate(case, fault)
    with pytest.raises(AssertionError):
        case.verify(outputs)


def test_a_short_grid_leaves_nan(monkeypatch):
    monkeypatch.setattr(metal, "_tiles", lambda *_: 1)
    outputs = emulate(MPP)
    with pytest.raises(AssertionError, match="nan"):
        MPP.verify(outputs)
