"""A block's tensors, as a benchmark sees them."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.base.errors import InputError
from qsabench.capture import layout, rope
from qsabench.capture.preparation import Preparation, Rope
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor
from qsabench.machine.backend import active_backend
from qsabench.result.trial import Caution
from qsabench.result.warnings import Layout, NonFiniteInput, PartialCapture, SlowBackend

SAMPLE = "sample"
# MLX's CPU back end does a few GFLOP/s, while a GPU needs thousands of tokens to be busy.
CPU_TOKENS = 61
GPU_TOKENS = 2048
_SLOW_ON_CPU_TOKENS = 1024


@dataclass
class Usage:
    """Ranges, notes and warnings gathered for the result. A capture shares them with its resized copies."""

    ranges: dict[str, tuple[list[int], float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: dict[str, Caution] = field(default_factory=dict)

    def warn(self, warning: Caution) -> None:
        """Keep the first warning of each kind."""
        self.warnings.setdefault(warning.code, warning)


class Capture:
    """Tensors by name, each read on first use: `capture["q"]` is [tokens, heads, head width]."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, LazyTensor],
        recipe: Recipe,
        digest: Callable[[], str] | None = None,
        usage: Usage | None = None,
    ) -> None:
        self.name = name
        self.recipe = recipe
        self.digest = digest
        self.usage = usage or Usage()
        self._stored = dict(tensors)
        self._loaded: dict[str, mx.array] = {}
        self._resized: dict[int, Capture] = {}
        if recipe.gaps:
            self.usage.warn(PartialCapture(gaps=recipe.gaps))
        if recipe.remarks:
            self.note(recipe.remarks)

    def __contains__(self, name: object) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def keys(self) -> list[str]:
        return list(self._stored)

    def __getitem__(self, name: str) -> mx.array:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        # A fresh handle on the same buffer, so that `x *= 2` in one benchmark does not reach the next.
        return copy.copy(self._loaded[name])

    def require(self, *names: str) -> None:
        """Raise an error that names those of `names` which the capture lacks."""
        if missing := [name for name in names if name not in self]:
            held = ", ".join(key[:80] for key in self.keys()[:12])
            if len(self._stored) > 12:
                held += " and more"
            noun = "tensors" if len(missing) > 1 else "tensor"
            raise InputError(
                f"{self.name} lacks the {noun} {', '.join(map(repr, missing))}. "
                f"It has: {held or 'none'}. Use another capture, or give the name that it has there with "
                f"--map {missing[0]}=NAME."
            )

    def shape(self, name: str) -> tuple[int, ...]:
        """A tensor's shape, without reading it."""
        stored = self._checked(name)
        return tuple(self._shaped(name, mx.zeros(stored.shape)).shape)

    def dtype(self, name: str) -> str:
        """The name of a tensor's dtype, without reading it."""
        stored = self._checked(name).dtype.replace("float64", "float32")
        return self.recipe.dtype if self.recipe.dtype and name in layout.CASTABLE else stored

    def weight_shape(self, linear: str) -> tuple[int, ...]:
        """[outputs, inputs] of the weight of "qkv", "out", "fc1" or "fc2"."""
        inputs = self.shape(linear)[1]
        if f"{linear}.weight" not in self:
            return self._usual_outputs(linear), inputs
        shape = self.shape(f"{linear}.weight")
        if shape[1] != inputs:
            raise InputError(
                f"{self.name}: {linear}.weight has the shape {list(shape)}, and should be "
                f"[outputs, {inputs}] to fit {linear}. Is it transposed?"
            )
        return shape

    def weight(self, linear: str) -> mx.array:
        """A linear layer's weight in its input's dtype, or a seeded random stand-in if there is none."""
        name, shape, dtype = f"{linear}.weight", self.weight_shape(linear), self[linear].dtype
        if name in self:
            return self[name].astype(dtype)
        self.note(f"Seeded random weights stand in for {name}.")
        key = mx.random.key(zlib.crc32(name.encode()))
        return mx.random.normal(shape, scale=shape[1] ** -0.5, key=key).astype(dtype)

    @property
    def scale(self) -> float:
        """The factor on the attention scores."""
        return self.recipe.scale if self.recipe.scale is not None else float(self.shape("q")[2] ** -0.5)

    def preparation(self) -> Preparation:
        """The norms and RoPE that the block applies to q and k before its attention."""
        self.check_attention()
        norms = {name: self._norm(name) for name in ("q", "k") if f"{name}_norm" in self}
        found = Preparation(norms, self.recipe.norm_eps, self._rope())
        mx.eval(found.arrays())
        return found

    def check_attention(self) -> None:
        """Raise an error unless q, k and v fit together. It reads none of them."""
        self.require(*layout.OPERANDS)
        layout.check_operands(self.shape("q"), self.shape("k"), self.shape("v"), self.name)

    def sized_for(self, backend: str) -> "Capture":
        """`sample`, cut or repeated to suit the back end. Other captures stay whole."""
        lead = next((name for name in layout.PER_TOKEN if name in self), None)
        if lead is None or self.recipe.tokens is not None:
            return self
        tokens = self.shape(lead)[0]
        if self.name != SAMPLE:
            if backend == "cpu" and tokens > _SLOW_ON_CPU_TOKENS:
                self.usage.warn(SlowBackend(tokens=tokens, fewer=CPU_TOKENS))
            return self
        if backend == "cpu":
            wanted = CPU_TOKENS
            self.note(f"Sized for MLX's slow CPU back end: the first {wanted} of {tokens} tokens.")
        else:
            wanted = ceil_div(GPU_TOKENS, tokens) * tokens
            self.note(f"Sized for a GPU: {tokens} tokens repeated to {wanted:,}.")
        if wanted not in self._resized:
            self._resized[wanted] = self.changed(tokens=wanted)
        return self._resized[wanted]

    def changed(self, **settings: Any) -> "Capture":
        """The same tensors under other settings, such as `tokens=512` or `dtype="float16"`."""
        return Capture(self.name, self._stored, self.recipe.changed(settings), self.digest, self.usage)

    def note(self, text: str) -> None:
        """Add a remark on the inputs to the result."""
        if text not in self.usage.notes:
            self.usage.notes.append(text)

    def _norm(self, operand: str) -> mx.array:
        weight, width = self[f"{operand}_norm"], self.shape("q")[2]
        if weight.size != width:
            raise InputError(f"{self.name}: {operand}_norm has {weight.size} values, and a head {width}.")
        weight = 1 + weight if self.recipe.norm_form == "offset" else weight
        return weight.astype(getattr(mx, self.dtype(operand)))

    def _rope(self) -> Rope | None:
        recipe, shape = self.recipe, self.shape("q")
        if recipe.rope_width and recipe.rope_width > shape[2]:
            raise InputError(f"{self.name}: rope_width is {recipe.rope_width}, and a head only {shape[2]}.")
        if recipe.rope_base is not None or "rope_freqs" in self:
            freqs = self["rope_freqs"].astype(mx.float32) if recipe.rope_base is None else None
            return rope.from_frequencies(freqs, recipe, shape, self.name)
        if not any(name in self for name in layout.TABLES):
            return None
        self.require(*layout.TABLES)
        dtype = getattr(mx, self.dtype("q")) if recipe.rope_precision == "operands" else mx.float32
        cos, sin = (self[name].astype(dtype) for name in layout.TABLES)
        return rope.from_tables(cos, sin, recipe, shape, self.name)

    def _checked(self, name: str) -> LazyTensor:
        self.require(name)
        stored = self._stored[name]
        if stored.dtype == "unreadable":
            stored.load()  # This raises the error that says why.
        if name in layout.STANDARD and "float" not in stored.dtype:
            raise InputError(
                f"{self.name}: {name} has the dtype {stored.dtype}. Save it as bfloat16, float16 or float32."
            )
        return stored

    def _shaped(self, name: str, x: mx.array) -> mx.array:
        x = layout.standard_form(name, x, self.recipe, self.name)
        # More heads than tokens suggests swapped axes, unless the layout was set or qsabench recorded it.
        if (
            name in layout.OPERANDS
            and x.shape[1] > x.shape[0]
            and not (self.recipe.layout or self.recipe.model)
        ):
            self.usage.warn(Layout(tensor=name, shape=list(x.shape), advice=layout.ADVICE))
        if self.recipe.tokens is not None and name in layout.PER_TOKEN:
            x = layout.with_tokens(x, self.recipe.tokens)
        return x

    def _load(self, name: str) -> mx.array:
        stored = self._checked(name)
        x = self._shaped(name, stored.load())
        if self.recipe.dtype and name in layout.CASTABLE:
            x = x.astype(getattr(mx, self.recipe.dtype))
        elif stored.dtype == "float64":
            self.note("float64 tensors were read as float32.")
        x = mx.contiguous(x)
        mx.eval(x)
        if active_backend() == "cuda" and "float" in stored.dtype:
            # Arrays read from a file are in CUDA's managed memory, unlike a model's activations.
            # Multiplying by one copies them to plain device memory. As integers, NaNs keep their bits.
            original, x = x, (x.view(mx.uint16 if x.itemsize == 2 else mx.uint32) * 1).view(x.dtype)
            mx.eval(x, original)
        if x.size and name not in (*layout.TABLES, *layout.VECTORS) and not name.endswith(".weight"):
            peak = float(mx.abs(x if "float" in stored.dtype else x.astype(mx.float32)).max())
            self.usage.ranges[name] = (list(x.shape), peak)
            if name in layout.STANDARD and not math.isfinite(peak):
                self.usage.warn(NonFiniteInput(tensor=name))
        return x

    def _usual_outputs(self, linear: str) -> int:
        """Infer the output width of a layer that has no saved weight, from the other layers' inputs."""
        widths = {name: self.shape(name)[1] for name in layout.LINEARS if name in self}
        if linear == "qkv":
            if all(name in self for name in layout.OPERANDS):
                return sum(self.shape(name)[1] * self.shape(name)[2] for name in layout.OPERANDS)
            return 3 * widths.get("out", widths["qkv"])
        if linear == "fc1":
            return 2 * widths["fc2"] if "fc2" in widths else 4 * widths["fc1"]
        return widths.get("qkv") or widths.get("fc1") or widths.get("out") or widths["fc2"]
