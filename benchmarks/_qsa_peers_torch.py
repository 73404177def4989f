"""Calling the QSA kernels of vLLM, SGLang and FlashInfer on copies of our operands, for one sequence."""

import ctypes
import gc
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import _qsa_peers_sources as sources
import mlx.core as mx
import numpy as np
import torch
import triton
import tvm_ffi
from cuda.bindings import driver

import qsabench
from qsabench.kernels.qsa import plain
from qsabench.suites.qsa_shapes import RATIO, Shape

VLLM, SGLANG = f"vLLM {sources.VERSIONS['vllm']}", f"SGLang {sources.VERSIONS['sglang']}"
FLASHINFER = f"FlashInfer {sources.VERSIONS['flashinfer-python']}"
# Up to this many rows, vLLM and SGLang take their decoding kernels.
DECODE_ROWS = 8
# Pages lie in order, which is vLLM's best case.
PAGE_TOKENS = 256
# vLLM and FlashInfer always multiply by the sigmoid of a gate. That of this one rounds to 1.
OPEN_GATE = 30


def _unused(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split())


# What the four files import, set as the engines set it on an H100 with a 16-bit cache.
_HOPPER = SimpleNamespace(get_device_capability=lambda: (9, 0), is_arch_support_pdl=lambda: True)
_STAND_INS: dict[str, dict[str, Any]] = {
    "vllm.envs": {"VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": 512},
    "vllm.platforms": {"current_platform": _HOPPER},
    "vllm.triton_utils": {"HAS_TRITON": True, "triton": triton, "tl": triton.language},
    "vllm.utils.flashinfer": {"has_flashinfer_topk_varlen_gvr2": lambda: False},
    "vllm.utils.math_utils": {"round_up": lambda count, step: triton.cdiv(count, step) * step},
    "vllm.model_executor.warmup.jit_warmup_triton_helper": {"TritonWarmupTensor": None},
    "vllm.models.qwen4_exp.nvidia.ops.qsa_fp8": {"use_fp8_decode_kernel": lambda *_: False},
    "sglang.kernels.ops.quantization.fp4_compressed_kv": {"dequant_compressed_kv_fp4": None},
    "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": lambda: False},
    "flashinfer.api_logging": {
        "flashinfer_api": lambda function=None, **_: function or (lambda function: function),
        **_unused("require_experimental_auto_backends warn_experimental_backend_once"),
    },
    "flashinfer.trace.templates.attention": _unused(
        "block_sparse_attention_run_trace variable_block_sparse_attention_run_trace"
    ),
    "flashinfer.trace.templates.qsa": _unused("qsa_sparse_paged_attention_trace"),
    "flashinfer.decode": _unused("get_batch_decode_module"),
    "flashinfer.prefill": _unused("_compute_page_mask_indptr get_batch_prefill_module"),
    "flashinfer.jit.qsa_sparse_paged": _unused("gen_qsa_sparse_paged_module"),
    "flashinfer.quantization": _unused("segment_packbits"),
    "flashinfer.utils": {
        "get_compute_capability": lambda _: (9, 0),
        **_unused(
            "MaskMode PosEncodingMode TensorLayout _check_pos_encoding_mode check_shape_dtype_device "
            "_get_cache_alibi_slopes_buf canonicalize_torch_dtype determine_attention_backend "
            "device_support_pdl is_float8"
        ),
    },
}


class Engines:
    """The peers' kernels, from the sources in a folder."""

    def __init__(self, folder: Path) -> None:
        sources.fetch(folder)
        load = partial(sources.load, folder, stand_ins=_STAND_INS)
        self._indexer, self._vllm = load(sources.VLLM_INDEXER), load(sources.VLLM_ATTENTION)
        self._sglang = load(sources.SGLANG_ATTENTION)
        self._flashinfer = load(sources.FLASHINFER_ATTENTION)
        built = tvm_ffi.load_module(str(folder.resolve() / sources.FLASHINFER_LIBRARY))
        self._flashinfer.get_qsa_sparse_paged_module = lambda: built
        self._radix_top_k = RadixTopK((folder / sources.TOP_K_CUBIN).read_bytes())
        # The harness collects garbage after every trial, and need not walk all of torch each time.
        gc.freeze()

    def selection(self, top_k: str, queries: mx.array, pooled: mx.array, shape: Shape) -> qsabench.Candidate:
        """vLLM's selection, with another top-k in place of its own, which is a compiled extension."""
        rows, indexer, q = shape.rows, self._indexer, to_torch(queries)
        pages = to_torch(pooled).view(-1, PAGE_TOKENS // RATIO, 1, pooled.shape[1])
        table, starts = _count(0, len(pages))[None], _ints([0, rows])
        visible, ids = _count(shape.pos + 1, shape.context + 1) // RATIO, _ints(np.zeros((rows, shape.kept)))
        seen_by_all = (shape.pos + 1) // RATIO
        hidden = _count(seen_by_all, shape.blocks) >= visible[:, None]

        def by_torch(scores: torch.Tensor) -> torch.Tensor:
            # vLLM does not write the scores that a row cannot see.
            if seen_by_all < shape.blocks:
                scores[:, seen_by_all:].masked_fill_(hidden, -torch.inf)
            return scores.topk(shape.kept, sorted=False).indices

        pick = by_torch if top_k == "torch.topk" else partial(self._radix_top_k, visible=visible, ids=ids)
        sizes = (shape.kept * RATIO, RATIO, rows, ids)
        if rows <= DECODE_ROWS:
            score = partial(indexer.qsa_select_paged_decode, q, pages, table, visible, *sizes)
        else:
            score = partial(
                indexer.qsa_select_paged_prefill, q, pages, table, starts, visible, *sizes, shape.context
            )

        def select(*_: mx.array) -> torch.Tensor:
            picked: list[torch.Tensor] = []
            indexer._topk = lambda scores, *_, **__: picked.append(pick(scores))
            score()
            (chosen,) = picked
            return chosen

        return qsabench.Candidate(select, implementation=f"{VLLM}'s scores and {top_k}")

    def attention(
        self,
        engine: str,
        q: mx.array,
        keys: mx.array,
        values: mx.array,
        ids: mx.array,
        valid: mx.array,
        shape: Shape,
    ) -> qsabench.Candidate:
        """Every slot of `ids` must be valid, so that only a row's last tokens are left out."""
        tokens, visible = plain.visible_tokens(ids, valid, shape.pos, RATIO)
        # The last of these slots is never visible.
        listed = _ints(np.array(mx.where(visible, tokens, -1)))[:, :-1].contiguous()
        build, label = {
            "vLLM": (partial(self._paged, self._vllm), VLLM),
            "SGLang": (self._by_sglang, SGLANG),
            "FlashInfer": (partial(self._paged, self._flashinfer), FLASHINFER),
        }[engine]
        run = build(*map(to_torch, (q, keys.swapaxes(0, 1), values.swapaxes(0, 1))), listed)
        return qsabench.Candidate(lambda *_: run(), implementation=label)

    @staticmethod
    def to_mlx(x: torch.Tensor) -> mx.array:
        return mx.array(x.view(torch.int16).cpu().numpy()).view(mx.bfloat16)

    @staticmethod
    def _paged(
        module: Any, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, tokens: torch.Tensor
    ) -> Callable[[], Any]:
        """The call that vLLM and FlashInfer share.

        Its cache is [pages, heads, tokens, key and value], and a row's tokens end with their count.
        """
        rows, (_, heads, width) = len(q), keys.shape
        both = torch.cat([keys, values], -1).view(-1, PAGE_TOKENS, heads, 2 * width)
        pages = both.transpose(1, 2).contiguous().transpose(1, 2)
        counted = torch.cat([tokens, (tokens >= 0).sum(1, keepdim=True, dtype=torch.int32)], 1)
        return partial(
            module.qsa_sparse_paged_attention,
            q,
            *pages.split(width, -1),
            counted,
            _count(0, len(pages))[None],
            _ints(np.zeros(rows)),
            rows > DECODE_ROWS,
            output_gate=torch.full_like(q, OPEN_GATE),
        )

    def _by_sglang(
        self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, tokens: torch.Tensor
    ) -> Callable[[], Any]:
        rows, context, scale = len(q), len(keys), q.shape[-1] ** -0.5
        if rows > DECODE_ROWS:
            bounds = map(_ints, ([0, rows], [0, context], [context]))
            prefill = self._sglang.sparse_gqa_fwd_interface_triton_ck
            return partial(prefill, q, keys, values, tokens, *bounds, scale, max_q=rows)
        slots, ends = _count(0, context)[None], _count(context - rows + 1, context + 1)
        decode = self._sglang.sparse_gqa_decode_splitk_triton
        return partial(decode, q, keys, values, slots, _ints(np.zeros(rows)), tokens, ends, scale)


class RadixTopK:
    """SGLang's top-512, launched as SGLang launches it."""

    THREADS, SHARED_BYTES = 1024, 32768

    def __init__(self, cubin: bytes) -> None:
        # The module is loaded into torch's context, which this creates.
        torch.cuda.synchronize()
        symbol = re.search(rb"\0(_ZN\w+fast_topk_kernel\w+)\0", cubin)
        assert symbol
        (module,) = _checked(driver.cuModuleLoadData(cubin))
        (self._kernel,) = _checked(driver.cuModuleGetFunction(module, symbol[1]))

    def __call__(self, scores: torch.Tensor, visible: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        # The one argument is a struct: scores, the rows' starts (none), ids, lengths, and the scores' stride.
        fields = (ctypes.c_int64 * 5)(
            scores.data_ptr(), 0, ids.data_ptr(), visible.data_ptr(), scores.stride(0)
        )
        arguments = ctypes.c_void_p(ctypes.addressof(fields))
        launch = (
            len(ids),
            1,
            1,
            self.THREADS,
            1,
            1,
            self.SHARED_BYTES,
            torch.cuda.current_stream().cuda_stream,
        )
        _checked(driver.cuLaunchKernel(self._kernel, *launch, ctypes.addressof(arguments), 0))
        return ids


def to_torch(x: mx.array) -> torch.Tensor:
    # The host reads a copy, since reading `x` itself would move it to slower memory.
    bits = np.array(mx.bitwise_or(x.view(mx.int16), 0))
    return torch.from_numpy(bits).cuda().contiguous().view(torch.bfloat16)


def _ints(values: Any) -> torch.Tensor:
    return torch.as_tensor(values).to("cuda", torch.int32)


def _count(start: int, stop: int) -> torch.Tensor:
    return _ints(np.arange(start, stop))


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise RuntimeError(f"SGLang's top-k failed with {returned[0].name}")
    return returned[1:]
