import pytest

from qsabench import read_result
from qsabench.jobs.peaks import remember_peaks, remembered_peaks
from qsabench.report.of_result import report_of_result
from qsabench.report.terminal import render
from qsabench.result.schema import Environment, Peaks
from tests.result import made

PEAKS = Peaks(copy_gb_per_s=2000.0, matmul_tflop_per_s=800.0, matmul_dtype="bfloat16")
CARD = Environment(cuda={"device_name": "Card A"})


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_each_device_has_its_own_peaks():
    assert remembered_peaks(CARD) is None and not remember_peaks(CARD, PEAKS)
    assert remembered_peaks(CARD) == PEAKS
    for other in (Environment(cuda={"device_name": "Card B"}), Environment(cpu={"device_name": "Card A"})):
        assert remembered_peaks(other) is None


@pytest.mark.parametrize("text", ["", "{", "[]", PEAKS.model_dump_json().replace("2000.0", "0.0")])
def test_a_damaged_file_is_passed_over(cache, text):
    remember_peaks(CARD, PEAKS)
    (file,) = (cache / "qsabench").iterdir()
    file.write_text(text)
    assert remembered_peaks(CARD) is None


def test_a_cache_that_cannot_be_written_is_a_warning(cache):
    cache.touch()
    assert [each.code for each in remember_peaks(CARD, PEAKS)] == ["peaks_not_saved"]
    assert remembered_peaks(CARD) is None


@pytest.mark.parametrize(
    ("work", "shown"),
    [({"bytes": 3e9}, "3000 150%"), ({"flops": 4e11, "bytes": 3e9}, "400 50%"), ({"flops": 1e7}, "10.0 <1%")],
)
def test_a_rate_is_shown_beside_its_share(tmp_path, work, shown):
    def printed(**fields):
        path = made.save(tmp_path / "result.json", made.result(made.trial(noise=0, **work), **fields))
        lines = render(report_of_result(read_result(path))).plain.splitlines()
        assert max(map(len, lines)) <= 80
        return " ".join(" ".join(lines).split())

    with_peaks = printed(peaks=PEAKS.model_dump())
    assert shown in with_peaks and "can exceed 100%" in with_peaks
    assert "peak" not in printed()
