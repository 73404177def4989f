"""The adapter for PyTorch."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import ml_dtypes
import numpy as np
import torch
from numpy.typing import NDArray

from qsabench.arrays import torch_gradients, torch_settings
from qsabench.arrays.library import (
    GPU_CACHE_BYTES,
    POISON,
    Array,
    Gradient,
    Library,
    OnOutputs,
    Setting,
    Unopened,
)
from qsabench.arrays.mapped import may_lie_in_file

_WORD = 2**32 - 1
# A larger buffer is a table or a weight.
_MOST_STATISTICS = 2**16
_IS_FILE = WeakKeyDictionary[Any, bool]()


class TorchArrays(Library):
    xp = torch
    array_type = torch.Tensor

    def is_dtype(self, value: object) -> bool:
        return isinstance(value, torch.dtype)

    def constant_name(self, value: object) -> str | None:
        return str(value).rpartition(".")[2] if type(value).__module__ == "torch" else None

    def is_on_gpu(self, array: Array) -> bool:
        return bool(array.device.type != "cpu")

    def waiter(self, example: Sequence[Array]) -> OnOutputs | None:
        # There is one MPS device, and its `synchronize` takes no argument.
        waits = [
            module.synchronize if device.type == "mps" else partial(module.synchronize, device)
            for device, module in _gpus(example).items()
        ]
        return (lambda _: [wait() for wait in waits]) if waits else None

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def generator_state(self) -> Callable[[], object]:
        restores = [partial(torch.set_rng_state, torch.get_rng_state())]
        if torch.cuda.is_initialized():
            restores.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        return lambda: [restore() for restore in restores]

    def generator_mark(self) -> object:
        on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]

    def asserts_on(self, array: Array) -> bool:
        return bool(array.is_cuda)

    def tiny_call(self, example: Array) -> Callable[[], Array]:
        return partial(torch.abs, torch.ones(16, device=example.device))

    def settings(self) -> dict[str, Setting]:
        return torch_settings.settings()

    def forget_compiled(self) -> None:
        # From the second shape on, torch compiles a function for any shape, and from the ninth not at all.
        # Resetting takes seconds the first time, and packages import dynamo that never compile.
        if "torch._dynamo" in sys.modules and any(torch._dynamo.utils.counters.values()):
            torch.compiler.reset()

    def compiling_nothing(self) -> AbstractContextManager[object]:
        # Other strides would have a function compiled again, in a more general and slower form.
        is_used = "torch._dynamo" in sys.modules
        return torch.compiler.set_stance("eager_on_recompile") if is_used else nullcontext()

    def read(self, array: Array) -> NDArray[Any]:
        tensor = array.detach().cpu().resolve_conj()
        if dtype := getattr(ml_dtypes, self.dtype_name(tensor), None):
            return np.asarray(tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).numpy().view(dtype))
        return np.asarray(tensor.numpy())

    def like(self, array: Array, values: NDArray[Any]) -> Array:
        return array.new_tensor(values)

    def copy(self, array: Array) -> Array:
        return array.detach().clone()

    def plain(self, array: Array) -> Array | None:
        if type(array) in (torch.Tensor, torch.nn.Parameter):
            return array
        with torch._C.DisableTorchFunctionSubclass():
            if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return array if array.is_nested else None
            return torch.Tensor.as_subclass(array, torch.Tensor)

    def can_lay_out(self, array: Array) -> bool:
        return not self.asks_for_gradient(array)

    def asks_for_gradient(self, array: Array) -> bool:
        return bool(array.requires_grad)

    def has_history(self, array: Array) -> bool:
        return array.grad_fn is not None

    def watching_gradients(self, inputs: Sequence[Array]) -> AbstractContextManager[Mapping[int, Gradient]]:
        return torch_gradients.watching([each for each in inputs if each.requires_grad and each.is_leaf])

    def statistics_saved(self, value: object) -> Callable[[], object] | None:
        if not issubclass(type(value), torch.nn.Module):
            return None
        buffers = cast(Any, value).buffers(recurse=False)
        saved = [
            (x, self.copy(x)) for x in buffers if type(x) is torch.Tensor and x.numel() <= _MOST_STATISTICS
        ]
        return partial(self._put_back, saved)

    def _put_back(self, saved: Sequence[tuple[Array, Array]]) -> None:
        for buffer, values in saved:
            with suppress(RuntimeError, ValueError):
                if buffer.shape == values.shape and not torch.equal(buffer, values):
                    self.overwrite(buffer, values)

    def pulled_back(
        self, fn: Callable[..., list[Array]], arrays: Sequence[Array], upstream: Callable[[Array], Array]
    ) -> Sequence[Array]:
        tensors = [each.detach().clone().requires_grad_() for each in arrays]
        with torch.enable_grad():
            outputs = fn(*tensors)
        return list(
            torch.autograd.grad(outputs, tensors, list(map(upstream, outputs)), materialize_grads=True)
        )

    def gradient(self, array: Array) -> Array | None:
        return array.grad if array.is_leaf else None

    def overwrite(self, array: Array, values: Array) -> None:
        if _is_file(array.untyped_storage()):
            raise ValueError("The tensor's memory is a file.")
        # Autograd does not count a write through `data`, so a retained graph that saved `array` still runs.
        with torch.inference_mode(array.is_inference()):
            array.data[...] = values

    def share_memory(self, first: Array, second: Array) -> bool:
        return bool(first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr())

    def unpacked(self, array: Array) -> Any:
        if array.is_meta:
            return Unopened("MetaTensor")
        if array.is_nested:
            return array.detach().unbind()
        if array.is_quantized:
            return array.dequantize()
        if array.layout == torch.strided:
            return None
        if array.is_mkldnn:
            return array.to_dense()
        entries = array.detach().to_sparse_coo().coalesce()
        # The checks change integer inputs, which must not reach the indices that a kernel trusts.
        return {
            "shape": str(list(array.shape)),
            "indices": entries.indices().clone(),
            "values": entries.values(),
        }

    def bytes_of(self, array: Array) -> int:
        if "sparse" in str(array.layout):
            array = array._values() if array.is_sparse else array.values()
        return int(array.nbytes)

    def contents(self, value: object) -> Mapping[Any, Any] | None:
        # Buffers are left out: a batch norm changes its own in training, and still does the same work.
        if not isinstance(value, torch.nn.Module):
            return None
        named = value.named_parameters()
        return {name: each for name, each in named if not torch.nn.parameter.is_lazy(each)} or None

    def without_traces(self, fn: Callable[..., Any], inputs: Sequence[Array]) -> Callable[..., Any]:
        tensors = [each for each in inputs if each.requires_grad and (each.is_leaf or each.retains_grad)]
        return torch_gradients.FreshGradients(fn, tensors) if tensors else fn

    def poisoned_like(self, array: Array) -> Array:
        return torch.full((array.nbytes,), POISON, dtype=torch.uint8, device=array.device)

    def peak_memory(self, call: Callable[[], object], example: Sequence[Array]) -> int | None:
        gpus = _gpus(example).items()
        if not gpus or not all(hasattr(module, "max_memory_allocated") for _, module in gpus):
            return None
        for device, module in gpus:
            module.reset_peak_memory_stats(device)
        before = sum(module.memory_allocated(device) for device, module in gpus)
        call()
        return int(sum(module.max_memory_allocated(device) for device, module in gpus) - before)

    def evict(self, example: Array) -> None:
        _large_buffer(example.device).max().item()

    def check_device(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def computes_on(self, arrays: Sequence[Array]) -> bool:
        # torch has too little unsigned arithmetic to compare integers.
        floats = (torch.float32, torch.float16, torch.bfloat16)
        together = len({tensor.device for tensor in arrays}) == 1
        return together and all(tensor.is_cuda and tensor.dtype in floats for tensor in arrays)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.detach().to(dtype)

    def sort(self, array: Array) -> Array:
        return array.sort(-1).values

    def take(self, array: Array, places: Array | NDArray[Any]) -> Array:
        return array.detach().gather(-1, torch.as_tensor(places, device=array.device))

    def words(self, piece: Array, first: int) -> tuple[Array, Array]:
        # Without unsigned arithmetic, the words are held in 64 bits and each product is cut down.
        words = self.wrapped(self.cast(piece.view(torch.int32), torch.int64))
        return words, torch.arange(len(words), device=piece.device) + first

    def wrapped(self, words: Array) -> Array:
        return words & _WORD


def _is_file(storage: Any) -> bool:
    if storage.device.type != "cpu" or storage.resizable():
        return False
    if storage not in _IS_FILE:
        _IS_FILE[storage] = may_lie_in_file(storage.data_ptr())
    return _IS_FILE[storage]


def _gpus(tensors: Sequence[Array]) -> dict[Any, Any]:
    """The devices of `tensors` other than the CPU, each with its module, such as `torch.cuda`."""
    return {each.device: getattr(torch, each.device.type) for each in tensors if each.device.type != "cpu"}


@cache
def _large_buffer(device: Any) -> Any:
    return torch.arange(GPU_CACHE_BYTES // 4, dtype=torch.int32, device=device)
