"""What a lossy change does to a model's results, as a trial stores it under `quality`."""

import base64
from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from qsabench.result.trial import Amount, Record, Trial

# Two runs that differ by rounding alone stray by unequal amounts, so a patch gets this many times the floor.
FLOOR_MARGIN = 2
_Side = Annotated[int, Field(ge=1, le=2048)]


class Likeness(Record):
    """How near a result is to the control's. Equal ones have no `psnr_db`, and only logits have a `kl`."""

    relative_rmse: Amount = 0.0
    psnr_db: float | None = None
    cosine: float | None = None
    kl: Amount | None = None
    top1: Amount | None = None

    @property
    def loss(self) -> float:
        """The one figure by which settings are ranked."""
        return self.relative_rmse if self.kl is None else self.kl


class SeedQuality(Likeness):
    seed: int
    by_step: list[Amount]


class ArrayQuality(Likeness):
    """One of the arrays that a loop yields. A step that lacks it has None."""

    by_step: list[Amount | None]
    floor_by_step: list[Amount | None] = []
    data_range: Amount | None = None


class ModuleEffect(Record):
    """What a patch costs and saves when it changes this module alone."""

    path: str
    error: Amount
    saved_ms: float | None = None


class Picture(Record):
    """A result's frames side by side, as bytes in base64: RGB for each side, and grey for the difference.

    White in the difference is `largest`, as a share of the range from black to white.
    """

    name: str
    seed: int
    height: _Side
    width: _Side
    control: str
    candidate: str
    difference: str
    largest: Amount

    @model_validator(mode="after")
    def _has_its_size(self) -> Self:
        sizes = [len(base64.b64decode(each)) for each in (self.control, self.candidate, self.difference)]
        if sizes != [self.height * self.width * channels for channels in (3, 3, 1)]:
            raise ValueError("its bytes do not fit its height and width")
        return self


class Quality(Likeness):
    """A patch's errors over all seeds, beside those of rounding alone. docs/lossy.md has the fields."""

    seeds: int
    worst_seed: dict[str, int] = {}
    by_step: list[Amount]
    floor_by_step: list[Amount]
    floor: Likeness | None = None
    times_floor: Amount | None = None
    within_floor: bool
    by_seed: list[SeedQuality] = []
    by_array: dict[str, ArrayQuality] = {}
    picture: Picture | None = None
    by_module: list[ModuleEffect] | None = None
    spared: list[str] | None = None

    @property
    def against_floor(self) -> str:
        """How the error stands to the floor, in words that can follow "is"."""
        if self.within_floor:
            return "within the floor"
        if self.times_floor is None:
            return "beyond the floor, which is zero"
        return f"{self.times_floor:,.{0 if self.times_floor >= 9.95 else 1}f} times the floor"


def worst_of(found: Sequence[Likeness]) -> Likeness:
    """The worst of each figure, which need not all come from one of them."""

    def known(name: str) -> list[float]:
        return [value for each in found if (value := getattr(each, name)) is not None]

    return Likeness(
        relative_rmse=max(known("relative_rmse")),
        psnr_db=min(known("psnr_db"), default=None),
        cosine=min(known("cosine"), default=None),
        kl=max(known("kl"), default=None),
        top1=min(known("top1"), default=None),
    )


def quality_of(trial: Trial) -> Quality | None:
    return trial.part("quality", Quality, trial.id)


def with_quality(trial: Trial, quality: Quality) -> Trial:
    return trial.model_copy(update={"quality": quality.model_dump()})
