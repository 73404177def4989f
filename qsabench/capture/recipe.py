"""The settings of a capture: what is needed besides its tensors to run its attention again."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qsabench.base.errors import InputError
from qsabench.base.validation import explaining

FORMAT = "qsabench-capture/1"
MOST_TOKENS = 2**24


class Recipe(BaseModel):
    """A capture's metadata. The defaults are those of a bare file, and `--set` changes any of them."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    # Numbers in a file may be random ones, so only what is known to be a model's own is called real.
    origin: Literal["real", "synthetic"] | None = None
    model: str | None = None
    layer: int | None = None
    scale: float | None = Field(None, ge=-1e6, le=1e6)
    causal: bool = False
    norm_eps: float = Field(1e-5, ge=0, le=1)
    norm_form: Literal["plain", "offset"] = "plain"
    rope_base: float | None = Field(None, gt=0)
    rope_width: int | None = Field(None, gt=0, multiple_of=2)
    rope_pairing: Literal["half", "interleaved"] = "half"
    rope_scale: float = 1.0
    rope_offset: int = Field(0, ge=0, lt=2**30)
    rope_precision: Literal["float32", "operands"] = "float32"
    qkv_layout: Literal["thirds", "interleaved"] = "thirds"
    # How the model held the weights of qkv, out, fc1 and fc2, which are saved decoded.
    weight_bits: int | None = Field(None, ge=0, le=8)
    weight_group_size: int | None = Field(None, ge=1)
    layout: Literal["tokens", "heads"] | None = None
    tokens: int | None = Field(None, ge=1, le=MOST_TOKENS)
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    # What the block does and the capture does not, which every result repeats: `gaps` change the work that
    # is timed and give a warning, and `remarks` are smaller and give a note.
    gaps: str | None = None
    remarks: str | None = None

    def changed(self, settings: Mapping[str, Any], where: str = "") -> "Recipe":
        with explaining(where, Recipe.model_fields):
            return Recipe.model_validate({**self.model_dump(), **settings})

    def to_metadata(self) -> dict[str, str]:
        """As safetensors metadata, whose values are strings."""
        fields = self.model_dump(exclude_none=True)
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in fields.items()}
        return {"format": FORMAT, **texts}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], where: str) -> "Recipe":
        """The recipe in a file's metadata. Another program's is ignored: its keys may mean other things."""
        version = metadata.get("format")
        if not isinstance(version, str) or not version.startswith("qsabench-capture/"):
            return cls()
        if version != FORMAT:
            raise InputError(
                f"{where}: format is {version!r}, and this version reads {FORMAT!r}. Upgrade it."
            )
        known = {key: value for key, value in metadata.items() if key in cls.model_fields}
        with explaining(where, prefix="metadata"):
            return cls.model_validate_strings(known, strict=False)
