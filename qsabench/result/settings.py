"""How a trial is measured."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """The measuring flags. They are also a scenario's [measure] table and the options of `measure`."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    blocks: int | None = Field(None, ge=1, le=1_000_000)
    order: Literal["mirrored", "abba"] = "mirrored"
    warmup: int | None = Field(None, ge=0)
    repeats: int | None = Field(None, ge=1, le=1_000_000)
    budget: float = Field(3.0, gt=0, le=100_000)
    threshold: float = Field(1.0, ge=0)
    clock: str = "auto"
    timeout: float = Field(300.0, gt=0, le=1_000_000)
    seed: int = Field(0, ge=0, lt=2**32)
    cache: Literal["warm", "cold"] = "warm"
    one_core: bool = False
    kernels: bool = False
    sustain: float | None = Field(None, gt=0)
