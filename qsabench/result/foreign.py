"""Recognising JSON that is not a result, so that the error can say what it is."""


def name_of(document: object) -> str | None:
    """What `document` is, if it is a known thing other than a qsabench result."""
    if isinstance(document, list):
        entries = [entry for entry in document[:1] if isinstance(entry, dict)]
        if entries and {"name", "unit", "value"} <= entries[0].keys():
            return "a list for github-action-benchmark"
        return None
    if not isinstance(document, dict) or "trials" in document:
        return None
    if "rows" in document and "paired" in document:
        return "the output of `qsabench compare` or `qsabench gate`"
    if "false_alarm_rate" in document:
        return "the output of `qsabench calibrate`"
    if "command" in _first(document.get("results")) or "measurements" in _first(document.get("results")):
        return "a hyperfine result"
    benchmark = _first(document.get("benchmarks"))
    if "machine_info" in document or "stats" in benchmark:
        return "a pytest-benchmark result"
    if "runs" in benchmark:
        return "a pyperf result"
    if "states" in benchmark:
        return "an nvbench result"
    if "benchmarks" in document and ("context" in document or "real_time" in benchmark):
        return "a Google Benchmark result"
    if "kernel" in document:
        return "a golden record, for `qsabench golden check`"
    return None


def _first(entries: object) -> dict[str, object]:
    return entries[0] if isinstance(entries, list) and entries and isinstance(entries[0], dict) else {}
