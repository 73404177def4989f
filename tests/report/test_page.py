"""The HTML page, as a browser lays it out."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from qsabench.report import page
from qsabench.report.of_comparison import report_of_comparison
from qsabench.result.read import read_saved
from tests.report.awkward import NAMES
from tests.result.made import result, trial

BROWSER = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files"]
# The page runs no script, so one in an outer page measures it, in a frame of a desktop's or a phone's width.
OBSERVER = """<!doctype html><meta charset="utf-8"><output></output>
<iframe src="page.html" width="WIDTH" height="800" onload="
  const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
  const drawn = (query) => all(query + ' svg').filter((svg) => svg.getBoundingClientRect().height > 30);
  document.querySelector('output').textContent = JSON.stringify({
    title: page.title,
    names: all('.trials tbody td:first-child').map((cell) => cell.title),
    forests: drawn('.forest').map((svg) => svg.textContent),
    heat_maps: drawn('.heat-map').map((svg) => svg.textContent),
    samples: drawn('.samples').length,
    foreign: all('script, img, link, iframe, [src], [onerror], u, b, i').length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    text: page.body.innerText,
  })"></iframe>"""


@pytest.fixture
def browse(tmp_path):
    if not BROWSER:
        pytest.skip("needs Chromium on the PATH")

    def look(report, width=1100):
        (tmp_path / "page.html").write_text(page.render(report))
        (tmp_path / "observer.html").write_text(OBSERVER.replace("WIDTH", str(width)))
        flags = [*FLAGS, f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = [BROWSER, *flags, "--dump-dom", (tmp_path / "observer.html").as_uri()]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True)
        seen = json.loads(html.unescape(re.search("<output>(.*?)</output>", done.stdout, re.DOTALL)[1]))
        assert not seen["foreign"] and not seen["overflows"]
        return seen

    return look


def test_a_sweep_has_its_three_kinds_of_plot_and_the_environment(browse, report_of):
    def point(tile, walk):
        params = {"tile": tile, "walk": walk}
        own = {"id": f"op/t[tile={tile},walk={walk}]", "params": params, "candidate_params": list(params)}
        return trial("t", candidate=64 / tile + walk, noise=0, **own)

    seen = browse(report_of(result(*(point(tile, walk) for tile in (16, 128) for walk in (0, 8)))))
    assert (len(seen["names"]), seen["samples"]) == (4, 4)
    assert "t 128 0" in seen["forests"][0] and "4.00" in seen["heat_maps"][0]
    assert re.search(r"versions\.mlx\s+0\.32\.4", seen["text"])


def test_a_gate_shows_its_verdict_and_its_pairs(browse):
    seen = browse(
        report_of_comparison(read_saved(Path(__file__).parents[1] / "result/stored/comparison-1.json"))
    )
    assert "The gate FAILED" in seen["text"]
    assert (len(seen["names"]), len(seen["forests"]), seen["samples"]) == (5, 1, 1)


def test_users_text_stays_text_on_a_phone(browse, awkward):
    seen = browse(awkward, width=390)
    assert seen["title"].startswith("qsabench: ")
    assert seen["names"][:-1] == [f"=op/{name}" for name in NAMES]
    assert "<script>x</script>" in seen["text"] and "<script>" in seen["forests"][0]


def test_the_page_refers_to_nothing_outside_itself(report_of):
    assert not re.search(r'https?:|(href|src)="[^#]|url\([^#]', page.render(report_of(result(trial()))))
