"""A whole run."""

from typing import Annotated, Any, Literal

from pydantic import Field

from qsabench.result.settings import Settings
from qsabench.result.trial import Amount, Caution, Ratio, Record, Trial, notebook_html

FORMAT = "qsabench/1"
BACKENDS = ("metal", "cuda", "cpu")
MOST_TRIALS = 100_000


class Environment(Record):
    """Where a run was measured. One of `metal`, `cuda` and `cpu` describes the device."""

    platform: str = ""
    machine: str = ""
    metal: dict[str, Any] | None = None
    cuda: dict[str, Any] | None = None
    cpu: dict[str, Any] | None = None
    versions: dict[str, str | None] = {}
    precision_environment: dict[str, str | None] = {}
    git: dict[str, Any] | None = None
    power: dict[str, Any] | None = None

    @property
    def backend(self) -> str | None:
        return next((name for name in BACKENDS if getattr(self, name) is not None), None)

    @property
    def device_name(self) -> str:
        device = getattr(self, self.backend) if self.backend else {}
        return str(device.get("device_name") or self.machine or "unknown device")


class Peaks(Record):
    """The highest rates that `calibrate` measured on a device. A copy's bytes are those read and written."""

    copy_gb_per_s: Ratio
    matmul_tflop_per_s: Ratio
    matmul_dtype: str


class ActivationRange(Record):
    shape: list[int]
    max_abs: Amount | None = None


class Inputs(Record):
    """The capture that a run used. `used_by` names the benchmarks that take it, unless all of them do."""

    origin: Literal["real", "synthetic"] | None = None
    capture: str | None = None
    model: str | None = None
    sha256: str | None = None
    used_by: list[str] | None = None
    notes: list[str] = []


class JobSelection(Record):
    """What was asked for, which a resumed or merged run must share."""

    target: str = ""
    params: dict[str, Any] = {}
    tolerance: dict[str, Any] | None = None
    tensor_names: dict[str, str] = {}


class Result(Record):
    """A run's trials, and what they were measured on. docs/results.md describes each field."""

    format: str = FORMAT
    complete: Annotated[bool, Field(strict=True)] = True
    timed: Annotated[bool, Field(strict=True)] = True
    created: str | None = None
    command: list[str] = []
    scope: str = ""
    selection: JobSelection = JobSelection()
    seed: int | None = None
    settings: Settings | None = None
    method: str | None = None
    shard: tuple[int, int] | None = None
    planned: list[str] = []
    environment: Environment = Environment()
    peaks: Peaks | None = None
    inputs: Inputs = Inputs()
    activation_ranges: dict[str, ActivationRange] = {}
    sources: dict[str, str] = {}
    control_rankings: dict[str, list[str]] = {}
    warnings: list[Caution] = []
    trials: list[Trial] = []

    @property
    def threshold(self) -> float:
        return (self.settings or Settings()).threshold

    @property
    def failed(self) -> bool:
        return any(trial.failed for trial in self.trials)

    def _repr_html_(self) -> str:
        return notebook_html(self)
