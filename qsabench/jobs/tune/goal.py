"""The files of a tuning: the table to write, the table to audit, and the evidence."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.files import writing
from qsabench.result.read import read_result
from qsabench.result.tuning import contest_of, tuning_of
from qsabench.tables.platforms import platform_name
from qsabench.tables.read import read_table


@dataclass(frozen=True)
class Goal:
    """The table to write, the one to audit, or both. `platform` is by default this device's."""

    table: Path | None = None
    audit: Path | None = None
    platform: str | None = None
    total_budget: float | None = None

    def evidence_path(self, shard: tuple[int, int] | None) -> Path | None:
        if self.table is None or self.audit:
            return None
        part = f"-{shard[0]}of{shard[1]}" if shard else ""
        table = self.table.resolve() if self.table.name in ("", "..") else self.table
        return table.with_name(f"{table.name.removesuffix('.json')}.evidence{part}.json")

    def check_evidence(self, path: Path) -> None:
        for table in filter(None, (self.table, self.audit)):
            if table.resolve() in (path.resolve(), path.resolve().parent):
                raise InputError(f"--out {path} would replace the table, or a part of it. Choose another.")

    def platform_in(self, table: Path | None, device_name: str) -> str:
        """The section that a lookup would read, which may be that of this very variant of a chip."""
        name = self.platform or device_name
        if table and (table.stat().st_size if table.is_file() else any(table.glob("*.json"))):
            found = read_table(table).find(name)
            return found.platform if found else platform_name(name)
        return platform_name(name)


def set_aside(evidence: Path, platform: str, keys: Collection[str]) -> Path | None:
    """Rename earlier evidence for entries that the table keeps, and give its new path."""
    try:
        earlier = read_result(evidence)
        tuning, contests = tuning_of(earlier), [contest_of(trial) for trial in earlier.trials]
    except InputError:
        return None
    if tuning and tuning.platform == platform and all(each.key in keys for each in contests if each):
        return None
    with writing(evidence):
        saved = datetime.fromtimestamp(evidence.stat().st_mtime)
        return evidence.rename(evidence.with_suffix(f".{saved:%Y%m%d-%H%M%S-%f}.json"))
