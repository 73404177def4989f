"""The table and the page of a lossy comparison."""

import base64
import io
import re

import numpy as np
import pytest

from qsabench import InputError
from qsabench.lossy.pictures import picture_of
from qsabench.report import page
from qsabench.report.of_saved import report_of_saved
from qsabench.result.quality import Quality, with_quality
from qsabench.result.schema import Result
from qsabench.result.trial import Trial


def trial(name, speedup, error, **more):
    blank = Trial(id=f"loop/{name}", group="loop", variant=name, status="ok", speedup=speedup)
    curves = {"by_step": [0.0, error], "floor_by_step": [0.0, 0.0]}
    return with_quality(
        blank, Quality(seeds=1, relative_rmse=error, within_floor=not error, **curves, **more)
    )


def test_only_the_settings_that_no_other_beats_are_marked():
    points = {
        "exact": (1.0, 0.0),
        "near": (1.5, 0.01),
        "tied": (1.505, 0.1),
        "slow": (1.2, 0.02),
        "fast": (3.0, 0.5),
    }
    report = report_of_saved(Result(trials=[trial(name, *point) for name, point in points.items()]))
    assert [row.label for row in report.rows() if row.cells["best"]] == ["exact", "near", "fast"]
    assert "exact is within the floor. near is beyond the floor" in report.conclusion
    assert "exact: no error" in page.render(report)


def test_the_page_shows_the_very_pixels_and_keeps_names_as_text():
    image = pytest.importorskip("PIL.Image")
    control = np.random.default_rng(0).integers(0, 200, (9, 12, 3), np.uint8)
    candidate = control.copy()
    candidate[2, 3, 1] += 40
    picture = picture_of({"output": control}, {"output": candidate}, seed=0)
    shown = page.render(report_of_saved(Result(trials=[trial("<b>", 2.0, 0.1, picture=picture)])))
    files = re.findall(r'src="data:image/png;base64,([^"]+)"', shown)
    ours, theirs, gap = (np.array(image.open(io.BytesIO(base64.b64decode(each)))) for each in files)
    assert (ours == control).all() and (theirs == candidate).all()
    assert np.argwhere(gap).tolist() == [[2, 3]] and "<b>" not in shown


def test_a_damaged_quality_is_refused_by_its_field():
    damaged = trial("a", 2.0, 0.1).model_copy(update={"quality": {"seeds": "many"}})
    with pytest.raises(InputError, match=r"loop/a: quality\.seeds should be a valid integer"):
        report_of_saved(Result(trials=[damaged]))
