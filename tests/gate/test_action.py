"""The GitHub Action, this repository's workflows and those of the CI guide."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.conftest import PYTHONPATH, ROOT
from tests.gate.repository import BENCHMARK, Repository, kernel

ACTION = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))
STEPS = ACTION["runs"]["steps"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on the PATH")
def test_actionlint_accepts_them_all(tmp_path):
    repository = Repository(tmp_path, {"action.yml": (ROOT / "action.yml").read_text(encoding="utf-8")})
    workflows = repository.folder / ".github/workflows"
    shutil.copytree(ROOT / ".github/workflows", workflows)
    guide = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/ci.md").read_text(encoding="utf-8"), re.DOTALL)
    assert guide
    for number, text in enumerate(guide):
        # As a local action, its inputs are checked too.
        (workflows / f"guide-{number}.yml").write_text(text.replace("OWNER/qsabench@main", "./"))
    # actionlint does not look into an action's steps, so they stand in a workflow with the same inputs.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    jobs = {"action": {"runs-on": "ubuntu-latest", "steps": STEPS}}
    (workflows / "steps.yml").write_text(
        yaml.safe_dump({"on": {"workflow_call": {"inputs": inputs}}, "jobs": jobs})
    )
    done = subprocess.run(["actionlint"], cwd=repository.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_input_is_pasted_into_a_script():
    assert not any("${{" in step["run"] for step in STEPS)


def run_action(folder, event=None, **inputs):
    """The steps as a runner runs them. Returns the last one that ran."""
    inputs = {name: each.get("default") for name, each in ACTION["inputs"].items()} | inputs
    context = {f"inputs.{name}": value for name, value in inputs.items()}
    context |= {f"github.event.{name}": value for name, value in (event or {}).items()}

    def evaluated(expression):
        return next(filter(None, map(context.get, expression.strip("${} ").split(" || "))), "")

    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for step in STEPS:
        variables = {key: evaluated(value) for key, value in step["env"].items()}
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", step["run"]],
            cwd=folder,
            env=os.environ | variables | {"PATH": path, "PYTHONPATH": PYTHONPATH},
            capture_output=True,
            encoding="utf-8",
        )
        if done.returncode:
            break
    return done


def test_it_fetches_the_base_into_a_shallow_clone_and_gates(tmp_path):
    origin = Repository(tmp_path, {"my bench.py": BENCHMARK, "project/kernel.py": kernel(2)})
    base = origin.git("rev-parse", "HEAD")
    origin.commit({"project/kernel.py": kernel(3)})
    clone = tmp_path / "clone"
    origin.git("clone", "-q", "--depth=1", origin.folder.as_uri(), str(clone))
    arguments = "--filter=work/*\n\n--head-env=NOTE=$(touch ran) a b\n"
    done = run_action(clone, target="my bench.py", base=base, args=arguments, setup="echo built")
    assert done.returncode == 1, done.stderr
    assert "21 in place of 14" in json.loads((clone / "qsabench-gate.json").read_bytes())["rows"][0]["reason"]
    assert done.stderr.splitlines().count("built") == 2 and not (clone / "ran").exists()


@pytest.mark.parametrize(
    ("checked_out", "given", "expected"),
    [("main", "older", "newer"), ("change", "older", "older"), ("main", "change", "change")],
)
def test_a_pull_request_s_merge_commit_is_held_against_its_first_parent(
    tmp_path, checked_out, given, expected
):
    origin = Repository(tmp_path, {"notes.txt": ""})
    origin.git("branch", "-M", "main")
    origin.git("tag", "older")
    origin.git("checkout", "-qb", "change")
    origin.commit({"kernel.py": ""})
    origin.git("checkout", "-q", "main")
    origin.commit({"notes.txt": "another change"})
    origin.git("tag", "newer")
    origin.git("merge", "-q", "--no-ff", "-m", "Merge\n\nparent of nothing", "change")
    commits = {name: origin.git("rev-parse", name) for name in ("older", "newer", "change")}
    origin.git("clone", "-q", "--depth=1", "-b", checked_out, origin.folder.as_uri(), str(tmp_path / "clone"))
    (tmp_path / "clone/bench.py").touch()
    event = {"pull_request.base.sha": commits["older"], "pull_request.head.sha": commits["change"]}
    done = run_action(tmp_path / "clone", event, target="bench.py", base=commits[given])
    assert f"bench.py does not exist at {commits[expected]}" in " ".join(done.stderr.split())


@pytest.mark.parametrize("base", ["", "0" * 40])
def test_an_event_without_a_base_is_refused(tmp_path, base):
    done = run_action(tmp_path, target="bench.py", base=base)
    assert done.returncode == 2 and "no base revision" in done.stderr
