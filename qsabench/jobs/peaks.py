"""Remembering each device's peaks from its last calibration, in the user's cache folder."""

import hashlib
from pathlib import Path

from qsabench.base.cache import cache_folder
from qsabench.base.errors import InputError
from qsabench.base.files import read_bytes, replacing
from qsabench.result.sameness import device_of
from qsabench.result.schema import Environment, Peaks
from qsabench.result.trial import Caution
from qsabench.result.warnings import PeaksNotSaved

# The last is what `Path.home` raises for a user without a home.
_UNUSABLE = (InputError, ValueError, RuntimeError)


def remember_peaks(environment: Environment, peaks: Peaks) -> list[Caution]:
    try:
        with replacing(_path(environment)) as scratch:
            scratch.write_text(peaks.model_dump_json(indent=1) + "\n", encoding="utf-8")
    except _UNUSABLE:
        return [PeaksNotSaved()]
    return []


def remembered_peaks(environment: Environment) -> Peaks | None:
    """The device's peaks from its last calibration. A missing or damaged file never stops a run."""
    try:
        return Peaks.model_validate_json(read_bytes(_path(environment), limit_mib=1))
    except _UNUSABLE:
        return None


def _path(environment: Environment) -> Path:
    """The file for this kind of device. Several machines may share a home folder."""
    device = repr((*device_of(environment), (environment.cpu or {}).get("cores")))
    name = f"peaks-{environment.backend}-{hashlib.sha256(device.encode()).hexdigest()[:12]}.json"
    return cache_folder() / name
