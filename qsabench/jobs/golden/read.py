"""Reading a file of records."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError
from qsabench.base.files import read_text
from qsabench.base.json_text import check_counts, parse_json
from qsabench.base.validation import explaining
from qsabench.jobs.golden import records as r
from qsabench.jobs.golden.reference import kinds as reference_kinds

LARGEST_FILE_MIB = 64
MOST_RECORDS = 100_000
# A field's name, a digest, a record's end, or the zeros that a crash leaves on a disk.
_PART_OF_A_RECORD = re.compile(r'"\w+"\s*:|\b[0-9a-f]{64}\b|^[^{]*\}$|\0')
_KINDS: list[tuple[set[str], type[r.Part], type[r.Outputs]]] = [
    ({"format", "source"}, r.TrialInputs, r.TrialOutputs),
    *reference_kinds.KINDS,
]


@dataclass(frozen=True)
class RecordFile:
    """A file's records. `stray_lines` counts the lines that are neither blank nor records."""

    records: list[r.GoldenRecord]
    stray_lines: int


def read_records(path: Path) -> RecordFile:
    """Read a file of records. A damaged one is an error: if it were skipped, it would pass unchecked."""
    records: list[r.GoldenRecord] = []
    stray = 0
    whole = read_text(path, LARGEST_FILE_MIB)
    if re.match(r'\{\s*"format":\s*"qsabench/', whole):
        raise InputError(f"{path} is a result, not golden records. Use `qsabench report`.")
    check_counts(whole, str(path))
    # `splitlines` would also break at characters that JSON allows inside a string.
    for number, text in enumerate(re.split(r"\r\n?|\n", whole), 1):
        # Joining files leaves their byte order marks at the starts of lines.
        line = text.lstrip("\ufeff").strip()
        if not line.startswith("{"):
            if _PART_OF_A_RECORD.search(line):
                raise InputError(
                    f"{r.place(path, number)} is a damaged record, or a part of one. "
                    "Restore the file or record it again. To drop the record, delete its line."
                )
            stray += bool(line)
            continue
        if len(records) == MOST_RECORDS:
            raise InputError(f"{path} has more than the limit of {MOST_RECORDS:,} records. Split it.")
        where = r.place(path, number)
        fields = parse_json(line, where, "Keep each record whole, on one line.")
        records.append(_record(fields, number, where))
    if not records:
        raise InputError(
            f"{path} has no records: no line begins with {{. "
            "Give a JSON Lines file, such as one from `qsabench golden record`."
        )
    return RecordFile(records, stray)


def _record(fields: dict[str, Any], line: int, where: str) -> r.GoldenRecord:
    if "format" in fields and fields["format"] != r.FORMAT:
        raise InputError(
            f"{where}: format is {fields['format']!r:.40}, and this qsabench reads {r.FORMAT!r}. "
            "If it is a later format of golden records, upgrade qsabench."
        )
    with explaining(where):
        kernel = r.Named.model_validate(fields).kernel
        for marks, inputs, outputs in _KINDS:
            if marks & fields.keys():
                return r.GoldenRecord(
                    line, kernel, inputs.model_validate(fields), outputs.model_validate(fields)
                )
    raise InputError(
        f"{where}: format is missing, and the record is none of the QSA reference kinds. "
        "`qsabench golden record` writes records that can be checked."
    )
