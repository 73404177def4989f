"""Holding what a replay gave against its record."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qsabench.jobs.golden.records import GoldenRecord, Produced, TrialOutputs

_ABSENT = object()


@dataclass(frozen=True)
class FieldDifference:
    """A field, such as `report.modes.blocks`, with both values as JSON text."""

    field: str
    recorded: str
    found: str


@dataclass(frozen=True)
class RecordVerdict:
    """How one record fared. `names`, `kinds` and `hashes_match` have one entry for each recorded hash."""

    kernel: str
    line: int
    names: list[str]
    kinds: list[str]
    hashes_match: list[bool]
    differences: list[FieldDifference]
    error: str | None

    @property
    def fields_match(self) -> bool:
        return not self.differences and self.error is None

    @property
    def passed(self) -> bool:
        return self.fields_match and all(self.hashes_match)


@dataclass(frozen=True)
class Checked:
    """A file's verdicts, in its order. `other_devices` are those of its records that are not `device`.

    `unrecorded` are the trials that its benchmarks have here, and that it has no record of.
    """

    verdicts: list[RecordVerdict]
    stray_lines: int
    device: str
    other_devices: list[str]
    unrecorded: list[str]

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    def by_kind(self) -> dict[str, tuple[int, int]]:
        """For each kind of array, how many hashes match, and of how many."""
        counts = Counter(
            pair for each in self.verdicts for pair in zip(each.kinds, each.hashes_match, strict=True)
        )
        return {kind: (counts[kind, True], counts[kind, True] + counts[kind, False]) for kind, _ in counts}


def judge(record: GoldenRecord, produced: Produced) -> RecordVerdict:
    expected, found, count = record.expected, produced.outputs, len(record.expected.sha256)
    names, kinds = list(produced.kinds), list(produced.kinds)
    if isinstance(expected, TrialOutputs):
        names, kinds = expected.names, expected.dtypes
    differences: list[FieldDifference] = []
    if found is not None:
        recorded, actual = (
            dict(each) | {"sha256": f"{len(each.sha256)} hashes"} for each in (expected, found)
        )
        # Null stands for a control that varied from call to call when it was recorded.
        if recorded.get("control", _ABSENT) is None:
            actual["control"] = None
        differences = list(_differences(recorded, actual, ""))
    hashes = _fitted(found.sha256 if found else [], count)
    return RecordVerdict(
        kernel=record.kernel,
        line=record.line,
        names=_fitted(names, count),
        kinds=_fitted(kinds, count),
        hashes_match=[a == b for a, b in zip(expected.sha256, hashes, strict=True)],
        differences=differences,
        error=produced.error,
    )


def _fitted(items: list[str], count: int) -> list[str]:
    return [*items[:count], *["unknown"] * (count - len(items))]


def _differences(recorded: Any, found: Any, path: str) -> Iterator[FieldDifference]:
    if isinstance(recorded, dict) and isinstance(found, dict):
        for key in recorded | found:
            inner = f"{path}.{key}" if path else key
            yield from _differences(recorded.get(key, _ABSENT), found.get(key, _ABSENT), inner)
    elif isinstance(recorded, list) and isinstance(found, list) and len(recorded) == len(found):
        for index, pair in enumerate(zip(recorded, found, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    # Python holds true equal to 1, and JSON does not.
    elif recorded != found or isinstance(recorded, bool) != isinstance(found, bool):
        yield FieldDifference(path, _text(recorded), _text(found))


def _text(value: Any) -> str:
    return "nothing" if value is _ABSENT else json.dumps(value, ensure_ascii=False)
