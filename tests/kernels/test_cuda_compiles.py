"""Every CUDA kernel compiles for Hopper, cleanly, from what its launcher would hand to the compiler.

A new kernel joins with an entry in LAUNCHES: a function that calls it once on small arrays.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import mlx.core as mx
import pytest

import qsabench.kernels
from qsabench.capture.preparation import Preparation, Rope
from qsabench.kernels import cuda_device
from qsabench.kernels.attention import cuda as int8_attention
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import cuda as matmul
from qsabench.kernels.matmul import cuda_cost
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import NO_EXTRAS, Epilogue, Extras, QuantizedWeight
from qsabench.kernels.norm import cuda as norm
from qsabench.kernels.norm import launch as norm_launch
from qsabench.kernels.prepare import cuda as prepare
from qsabench.kernels.qsa import cuda as qsa
from qsabench.kernels.qsa.cuda import attention, launch, selection
from qsabench.kernels.qsa.plain import Rotation
from qsabench.kernels.silu_mul_fp8 import cuda as silu
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, SiluConfig
from tests.kernels.cuda_sources import complaints, sources_of

needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc, the GPU compiler")


def launch_matmul(
    kernel: str,
    config: TileConfig,
    dtype: mx.Dtype,
    bits: int | None,
    group: int,
    epilogue: Epilogue = Epilogue.NONE,
    extras: Extras = NO_EXTRAS,
) -> None:
    dense = mx.zeros((16, 128), dtype)
    gate = dense[: extras.gates, :16] if extras.gates else dense[0, :16]
    operands = (gate, dense[:, :16]) if epilogue is Epilogue.RESIDUAL else ()
    options = {"bias": dense[0, :16]} if extras.bias else {}
    if extras.gates:
        options["index"] = mx.zeros(16, mx.int32)
    x, weight = dense, QuantizedWeight.of(dense, bits, group) if bits else dense
    if kernel == matmul.INT8:
        x, weight = Int8Activation.of(dense), Int8Weight.of(dense)
    with (
        mock.patch.object(cuda_device, "hopper_unavailable", lambda: None),
        mock.patch.object(cuda_device, "multiprocessors", lambda: 132),
    ):
        matmul.bind(kernel, x, weight, config, epilogue, extras)(x, weight, *operands, **options)


def matmul_launches() -> Iterator[tuple[str, Callable[[], None]]]:
    """Every tile in the usual formats, and each kernel's first tile in the others."""
    usual = [(mx.bfloat16, None, 0), (mx.bfloat16, 8, 64)]
    others = [(mx.float16, None, 0), (mx.float16, 8, 128), (mx.bfloat16, 4, 32)]
    for dtype, bits, group in usual + others:
        for kernel, configs in matmul.configurations(bits).items():
            for config in configs if (dtype, bits, group) in usual else configs[:1]:
                name = f"{kernel}-{config.tile[0]}x{config.tile[1]}-{str(dtype).split('.')[-1]}-{bits or 16}"
                yield name, partial(launch_matmul, kernel, config, dtype, bits, group)


def epilogue_launches() -> Iterator[tuple[str, Callable[[], None]]]:
    """The tiles of the calls for a model. The largest also get all the extras, which cost registers."""
    for epilogue, (kernel, bits) in product(
        Epilogue, ((matmul.DENSE, None), (matmul.FUSED, 8), (matmul.FEW_ROWS, 4), (matmul.INT8, None))
    ):
        call = partial(launch_matmul, kernel, dtype=mx.bfloat16, bits=bits, group=64, epilogue=epilogue)
        configs = cuda_cost.configurations(kernel, epilogue)
        # The bare tiles of the other kernels differ from those of their sweeps only in height.
        for config in (
            configs if epilogue is not Epilogue.NONE or kernel in (matmul.INT8, matmul.FEW_ROWS) else ()
        ):
            yield f"{epilogue.value}-{kernel}-{config.tile[0]}x{config.tile[1]}", partial(call, config)
        extras = Extras(True, epilogue is Epilogue.SWIGLU, 2 if epilogue is Epilogue.RESIDUAL else 0)
        yield f"{epilogue.value}-{kernel}-extras", partial(call, configs[0], extras=extras)


def launch_norm(dtype: mx.Dtype, width: int, int8: bool = False) -> None:
    x, index = mx.zeros((2, width), dtype), mx.array([0, 1])
    # Past the cache, which must neither supply a real kernel nor keep the stand-in.
    kernel = norm._kernel.__wrapped__()
    norm_launch.bind_norm(kernel, x, x[0], x, x, 1e-5, index, int8)(x, x[0], x, x, index)
    if int8:
        norm_launch.bind_quantize(kernel, x, 256)(x)


def launch_prepare(names: str, dtype: mx.Dtype, width: int, rotated: int, interleaved: bool) -> None:
    operands = {name: mx.zeros((4, 3, width), dtype) for name in names}
    table = mx.zeros((4, rotated // 2))
    rope = Rope(table, table, interleaved=interleaved) if rotated else None
    norms = {name: mx.ones(width, dtype) for name in names if name != "v"}
    # Past the cache, which must neither supply a real kernel nor keep the stand-in.
    with mock.patch.object(prepare, "_kernel", prepare._kernel.__wrapped__):
        prepare.fuse(operands, Preparation(norms, 1e-5, rope))(operands)


def launch_int8_attention(dtype: mx.Dtype, width: int, rotated: int, causal: bool) -> None:
    q, k, table = (
        mx.zeros((1, 4, 6, width), dtype),
        mx.zeros((1, 4, 3, width), dtype),
        mx.zeros((4, rotated // 2)),
    )
    preparation = Preparation({name: mx.ones(width, dtype) for name in "qk"}, rope=Rope(table, table))
    with mock.patch.object(int8_attention, "_kernel", int8_attention._kernel.__wrapped__):
        int8_attention.bind(q, k, k, preparation, 0.1, causal)(q, k, k, preparation)


def launch_silu(config: SiluConfig, dtype: mx.Dtype) -> None:
    x = mx.zeros((4, 64), dtype)
    with mock.patch.object(silu, "_capability", lambda: (9, 0)):
        silu.bind(x, config)(x, 1.0)


# Every vector length, order and cache hint, and the most threads with the most work.
SILU_HINTS = ("first", "last", "first")
SILU_CONFIGS = {
    "default": DEFAULT,
    "bands": SiluConfig((32, 1024), l2_groupings=(4,), num_warps=32, load_eviction_policies=SILU_HINTS),
    "pairs": SiluConfig((16, 4), loop_orders=((1, 0),), num_warps=1, load_eviction_policies=SILU_HINTS),
    "quads": SiluConfig((32, 4), num_warps=1, load_eviction_policies=SILU_HINTS),
    "columns": SiluConfig((2, 8), (True,), ((1, 0),), load_eviction_policies=SILU_HINTS),
}


def launch_qsa(dtype: mx.Dtype) -> None:
    queries, keys, weight = mx.zeros((2, 4, 128), dtype), mx.zeros((8, 128), dtype), mx.ones(128, dtype)
    cache, rotation = mx.zeros((2, 64, 256), dtype), Rotation.from_base(1e7, 64)
    with (
        mock.patch.object(qsa, "unsupported_device", lambda _: None),
        mock.patch.object(launch, "architecture", lambda: "sm_90a"),
        mock.patch.object(attention, "architecture", lambda: "sm_90a"),
        mock.patch.object(selection, "multiprocessors", lambda: 132),
        mock.patch.object(attention, "multiprocessors", lambda: 132),
    ):
        qsa.norm_rotate(queries, weight, rotation, 0)
        qsa.pool(keys, weight, rotation, 4, 0)
        qsa.top_blocks(qsa.scores(queries, keys, 0, 4), 4, 0, 4)
        with mock.patch.object(selection, "chunk_rows", lambda _: selection.BLOCK_ROWS):
            qsa.select(mx.zeros((selection.BLOCK_ROWS + 1, 4, 128), dtype), keys, 4, 0, 4)
        # Only a selection of more than one tile is split.
        for rows, kept in product((2, attention.FEW_ROWS + 1), (4, 64)):
            q, ids = mx.zeros((rows, 24, 256), dtype), mx.zeros((rows, kept), mx.int32)
            qsa.attend(q, cache, cache, ids, ids > 0, 0, 4, 1.0)


LAUNCHES: dict[str, Callable[[], None]] = {
    **dict(matmul_launches()),
    **dict(epilogue_launches()),
    "norm-bfloat16": partial(launch_norm, mx.bfloat16, 5376),
    "norm-int8": partial(launch_norm, mx.bfloat16, 5376, int8=True),
    "norm-float32": partial(launch_norm, mx.float32, 301),
    **{f"silu-{name}": partial(launch_silu, config, mx.bfloat16) for name, config in SILU_CONFIGS.items()},
    "silu-float16": partial(launch_silu, DEFAULT, mx.float16),
    "qsa-bfloat16": partial(launch_qsa, mx.bfloat16),
    "qsa-float16": partial(launch_qsa, mx.float16),
    "int8-attention-128": partial(launch_int8_attention, mx.bfloat16, 128, 96, False),
    "int8-attention-128-causal": partial(launch_int8_attention, mx.bfloat16, 128, 96, True),
    "int8-attention-64-causal": partial(launch_int8_attention, mx.float16, 64, 20, True),
    "prepare-qkv-bfloat16": partial(launch_prepare, "qkv", mx.bfloat16, 128, 96, False),
    "prepare-qk-float16": partial(launch_prepare, "qk", mx.float16, 64, 64, True),
    "prepare-kv-float32": partial(launch_prepare, "kv", mx.float32, 80, 0, False),
}


@pytest.fixture(scope="module")
def sources() -> dict[str, list[str]]:
    return {name: sources_of(call) for name, call in LAUNCHES.items()}


@pytest.fixture(scope="module")
def reports(
    sources: dict[str, list[str]], tmp_path_factory: pytest.TempPathFactory
) -> Iterator[dict[str, Future[str]]]:
    """Each distinct source's complaints, compiled on all cores."""
    distinct = dict.fromkeys(source for group in sources.values() for source in group)
    pool = ThreadPoolExecutor(os.cpu_count())
    yield {source: pool.submit(complaints, source, tmp_path_factory.mktemp("nvcc")) for source in distinct}
    pool.shutdown(cancel_futures=True)


@needs_nvcc
@pytest.mark.parametrize("name", LAUNCHES)
def test_compiles(name: str, sources: dict[str, list[str]], reports: dict[str, Future[str]]) -> None:
    assert sources[name], "the launch called no kernel"
    for source in sources[name]:
        report = reports[source].result()
        assert not report, report


def test_every_cuda_file_has_a_launch(sources: dict[str, list[str]]) -> None:
    everything = "".join(source for group in sources.values() for source in group)
    files = [*Path(qsabench.kernels.__file__).parent.rglob("*.cu*")]
    assert files
    # MLX's signature interrupts a file, but never its opening comment.
    openings = {path.name: path.read_text(encoding="utf-8").partition("\n\n")[0] for path in files}
    assert [name for name, opening in openings.items() if opening not in everything] == []


@needs_nvcc
def test_the_preparation_stores_whole_vectors(sources: dict[str, list[str]], tmp_path: Path) -> None:
    (tmp_path / "kernel.cu").write_text(sources["prepare-qkv-bfloat16"][0], encoding="utf-8")
    subprocess.run(["nvcc", "-std=c++20", "-ptx", "-arch=sm_90", "kernel.cu"], cwd=tmp_path, check=True)
    assert set(re.findall(r"st\.global\S*", (tmp_path / "kernel.ptx").read_text())) == {"st.global.v4.b32"}


@needs_nvcc
def test_a_fault_is_reported(sources: dict[str, list[str]], tmp_path: Path) -> None:
    (source,) = next(iter(sources.values()))
    assert "no_such_barrier" in complaints(source.replace("mbarrier.init", "no_such_barrier"), tmp_path)
