"""PyTorch's process-wide settings."""

import sys
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import torch

from qsabench.arrays.library import Setting

# Attributes of `torch.backends`. The older flags for TF32 go first, because they overwrite the newer.
_FLAGS = (
    "opt_einsum.enabled mkldnn.deterministic "
    "cudnn.enabled cudnn.benchmark cudnn.deterministic cudnn.allow_tf32 mkldnn.enabled "
    "cuda.matmul.allow_fp16_reduced_precision_reduction cuda.matmul.allow_bf16_reduced_precision_reduction "
    "fp32_precision cudnn.fp32_precision mkldnn.fp32_precision cuda.matmul.fp32_precision "
    "cudnn.conv.fp32_precision cudnn.rnn.fp32_precision mkldnn.matmul.fp32_precision"
)
# The options of `torch.compile`. Importing these takes a second, so they are read only once torch has.
_CONFIGS = ("torch._dynamo.config", "torch._inductor.config")


def settings() -> dict[str, Setting]:
    cuda, mha = torch.backends.cuda, torch.backends.mha
    found: dict[str, Setting] = {
        "set_num_threads": (torch.get_num_threads, torch.set_num_threads),
        "set_default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "set_default_device": (torch.get_default_device, _set_default_device),
        "set_grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
        "set_anomaly_enabled": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "use_deterministic_algorithms": (
            torch.are_deterministic_algorithms_enabled,
            torch.use_deterministic_algorithms,
        ),
        "set_float32_matmul_precision": (
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
        ),
        "set_flush_denormal": (lambda: not sys.float_info.min / 2, torch.set_flush_denormal),
        "backends.mha.set_fastpath_enabled": (mha.get_fastpath_enabled, mha.set_fastpath_enabled),
        "compiler.set_stance": (_stance, torch.compiler.set_stance),
    }
    for device in ("cpu", "cuda"):
        for name, read in (("enabled", torch.is_autocast_enabled), ("dtype", torch.get_autocast_dtype)):
            write = getattr(torch, f"set_autocast_{name}")
            found[f"set_autocast_{name} ({device})"] = partial(read, device), partial(write, device)
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        name = f"enable_{kernel}_sdp"
        found[f"backends.cuda.{name}"] = getattr(cuda, f"{kernel}_sdp_enabled"), getattr(cuda, name)
    for flag in _FLAGS.split():
        found[f"backends.{flag}"] = partial(attrgetter(flag), torch.backends), partial(_set_flag, flag)
    for module in _CONFIGS:
        found[module.removeprefix("torch.")] = partial(_overrides, module), partial(_set_overrides, module)
    return {f"torch.{name}": setting for name, setting in found.items()}


def _set_default_device(device: Any) -> None:
    # Naming even the CPU would slow every later call.
    torch.set_default_device(None if device.type == "cpu" else device)


def _set_flag(flag: str, value: object) -> None:
    *owners, name = flag.split(".")
    setattr(reduce(getattr, owners, torch.backends), name, value)


def _stance() -> object:
    module = sys.modules.get("torch._dynamo.eval_frame")
    return module._stance.stance if module else "default"


def _overrides(module: str) -> dict[str, object]:
    """The options that were given another plain value than their default."""
    config = sys.modules.get(module)
    if not config:
        return {}
    return {
        name: value
        for name, value in config.get_config_copy().items()
        if isinstance(value, int | float | str | None) and value != config._config[name].default
    }


def _set_overrides(module: str, overrides: dict[str, object]) -> None:
    config = sys.modules[module]
    for name in _overrides(module) | overrides:
        setattr(config, name, overrides.get(name, config._config[name].default))
