"""No Metal kernel mixes up device, threadgroup, constant and thread pointers."""

import re

import pytest

from tests.kernels.test_metal_faults import MPP, QUANTISED, SIMDGROUP, TINY
from tests.metal_emulation import address_spaces, exported, sources

pytestmark = pytest.mark.skipif(not address_spaces.clang(), reason="needs clang: pip install ziglang")

FAULTS = {
    "an output as threadgroup memory": (MPP, "device T* y_tile", "threadgroup T* y_tile"),
    "registers as device memory": (MPP, "clear_sums(thread Sums&", "clear_sums(device Sums&"),
    "a cast between spaces": (QUANTISED, "reinterpret_cast<device", "reinterpret_cast<thread"),
    "threadgroup memory as device memory": (SIMDGROUP, "threadgroup float*", "device float*"),
    "a small input as registers": (TINY, "const constant T* from", "const thread T* from"),
}


def errors(found):
    by_header = {}
    for source in dict.fromkeys(found):
        by_header.setdefault(source.header, []).append(source)
    return "".join(map(address_spaces.errors, by_header.values()))


def test_every_kernel_keeps_its_address_spaces():
    report = errors(sources.everything())
    assert not report, report


def test_every_metal_file_is_exported(pytestconfig):
    exported_text = "".join(source.header + source.kernel for source in sources.everything())
    for path in (pytestconfig.rootpath / "qsabench").rglob("*.metal"):
        assert path.read_text(encoding="utf-8").partition("\n")[0] in exported_text, path.name


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_an_error(name):
    case, *fault = FAULTS[name]
    report = errors(exported(case, fault))
    assert re.search(r"error: .*__(global|local|private|constant)|address space", report, re.DOTALL), report
    assert not errors(exported(case))
