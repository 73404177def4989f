"""The commands of the README and the guide work, and print what the pages show, figures aside."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.commands import call
from tests.conftest import ON_GPU, ROOT
from tests.models.tiny import tiny_model

PAGES = ["README.md", *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/guide/*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Commands that take too long to repeat here, and the file that runs each.
RUN_ELSEWHERE = {
    "make run": ".ci/run",
    "make test": ".ci/run",
    "pip install": "tests/test_install.py",
    "qsabench doctor": "tests/doctor/test_doctor.py",
}
QUICK = {"run": "--budget 0.05", "check": "--budget 1", "profile": "--budget 0.05", "model": "--budget 0.05"}
# What depends on the machine: its name, a commit, figures with their units, the plot, and verdicts on speed.
VARYING = re.compile(
    r" · .*|\([0-9a-f]{9}\)|[-+±(]*\b\d[\d.,]*(e[-+]?\d+)?[x%]?\)?( to [-+\d.e]+\))?"
    r"|\b([nµm]?s|[kKMG]?B(/s)?|[MGT]FLOP/s|equal|faster|slower|same|inconclusive)\b|slow\|fast"
)


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.M | re.S)


def commands(language, text):
    """Each command of a block, with the lines that the page shows as its output."""
    if language == "sh":
        return [(line, []) for line in text.splitlines()]
    entries = [entry.splitlines() for entry in re.split(r"^\$ ", text, flags=re.M)[1:]]
    return [(entry[0], entry[1:]) for entry in entries]


def words_of(line):
    return re.findall(r"[^\W\d]+", VARYING.sub(" ", line))


def is_within(shown, printed):
    rest = iter(words_of(printed))
    return all(word in rest for word in words_of(shown))


def assert_shown(lines, printed):
    """Each line's words stand in that order in a printed line, which is wider and may have more columns."""
    for line in lines:
        assert any(is_within(line, each) for each in printed.splitlines()), f"{line!r} is not in:\n{printed}"


@pytest.fixture
def project(cli, monkeypatch):
    """A repository with the clone's files that the pages name."""
    shutil.copytree(ROOT / "examples", cli.folder / "examples")
    (cli.folder / "results").mkdir()
    shutil.copy(ROOT / "results/h100-attention.json", cli.folder / "results")
    for arguments in ("init -qb main", "config user.name t", "config user.email t@example.com"):
        subprocess.run(["git", *arguments.split()], cwd=cli.folder, check=True)
    monkeypatch.chdir(cli.folder)
    # At 80 columns, the widths of the figures would decide which columns are dropped.
    monkeypatch.setattr("qsabench.report.terminal.WIDTH", 400)
    return cli


@pytest.mark.skipif(ON_GPU, reason="the guide shows a CPU's output, and a GPU has other sizes and clocks")
@pytest.mark.parametrize("page", PAGES)
def test_a_page_is_true(project, capsys, page):
    if any(MODEL in text and "$ qsabench model" in text for _, text in blocks(page)):
        pytest.importorskip("mlx_lm")
        # A folder of that name is found before the download.
        os.renames(tiny_model(project.folder, "llama"), project.folder / MODEL)
    shown_any = False
    for language, text in blocks(page):
        if language == "python":
            is_edit, name = re.match(r"# (In )?(\S+)\n", text).groups()
            project.write(name, (project.folder / name).read_text() + text if is_edit else text)
            continue
        for line, shown in commands(language, text):
            program, *words = shlex.split(line, comments=True)
            if line.endswith("# needs a GPU") or f"{program} {words[0]}" in RUN_ELSEWHERE:
                continue
            if program == "git":
                subprocess.run([program, *words], cwd=project.folder, check=True)
                continue
            assert program == "qsabench"
            # `report` repeats the exit code of a failed gate.
            fails = "gate.json" in words or any(each.startswith("mismatch:") for each in shown)
            code = call(*words, *QUICK.get(words[0], "").split())
            printed = "".join(capsys.readouterr())
            assert (code or 0) == int(fails), printed
            assert_shown(shown, printed)
            shown_any |= bool(shown)
    assert shown_any


def test_a_changed_word_or_column_is_noticed():
    printed = "variant control candidate speedup\nq 1.2 ms 600 µs 2.0x ±1% faster"
    assert_shown(["variant  control  candidate  speedup", "q  9 µs  10 µs  0.9x ±20% slower"], printed)
    for line in ("variant candidate control", "variant baseline", "k 1.2 ms"):
        with pytest.raises(AssertionError):
            assert_shown([line], printed)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
