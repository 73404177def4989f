"""`qsabench doctor`, on this machine and on a copy of the package with faults planted in it."""

import os
import shutil
import sys
import textwrap
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx.utils import tree_map

from qsabench.clocks import CLOCKS
from qsabench.kernels.probe import WRONG_VALUES, Defect
from qsabench.kernels.registry import OPERATORS
from qsabench.machine.backend import active_backend
from qsabench.report.of_checkup import lines_of_checkup
from qsabench.result.checkup import Checkup
from qsabench.suites.kernel_checks import check_kernel, kernel_names
from tests.conftest import PATIENCE, ROOT

# Only these kernels are left, so that a GPU compiles nothing.
PLANTED = """
    import os, time
    from qsabench.kernels.dispatch import Kernel
    from qsabench.machine.backend import active_backend

    def planted(label, function):
        parts = {"unsupported": lambda *_: None, "bind": lambda *_: function}
        return Kernel(backend=active_backend(), label=label, **parts)

    def refuse(*_):
        raise RuntimeError(f"cannot read {__file__}")

    for each in OPERATORS:
        each.kernels = ()
    qsa.OPERATORS["pool"].register(
        planted("wrong", lambda *args: -plain_qsa.pool(*args)),
        planted("crashes", lambda *_: os.abort()),
        planted("hangs", lambda *_: time.sleep(600)),
        planted("raises", refuse),
        planted("right", plain_qsa.pool),
    )
"""


def with_a_fault(cli, file, code):
    """The options that make `cli` run a copy of the package in which `file` ends with `code`."""
    copy = cli.folder.parent / f"{cli.folder.name}-copy"
    shutil.copytree(ROOT / "qsabench", copy / "qsabench", ignore=shutil.ignore_patterns("__pycache__"))
    with (copy / "qsabench" / file).open("a", encoding="utf-8") as source:
        source.write(textwrap.dedent(code))
    return {"env": {"PYTHONPATH": os.pathsep.join([str(copy), *sys.path])}, "code": 1}


def test_this_machine_passes(cli):
    if "Paravirtual" in mx.device_info()["device_name"]:
        pytest.skip("a virtual GPU may be unable to run MPP")
    found = Checkup.model_validate(cli.json("doctor"))
    assert [each.name for each in found.checks] == ["MLX", *CLOCKS, *kernel_names()]
    assert len(set(kernel_names())) == sum(len(operator.kernels) for operator in OPERATORS)
    assert {each.kind for each in found.checks if each.status == "ok"} == {"backend", "clock", "kernel"}
    assert all(each.detail for each in found.checks if each.status == "skipped")
    assert all(each.floor_ms > 0 for each in found.checks if (each.kind, each.status) == ("clock", "ok"))
    lines = lines_of_checkup(found, 80)
    assert max(map(len, lines)) <= 80
    assert sum("for Apple GPUs" in line for line in lines) <= 1
    assert not list(cli.folder.iterdir())


def test_each_planted_fault_costs_one_row_and_is_named(cli):
    limit = 5 * PATIENCE
    table = cli("doctor", "--timeout", limit, **with_a_fault(cli, "kernels/registry.py", PLANTED)).stdout
    rows = [line.split() for line in table.splitlines() if "qsa.pool:" in line]
    assert {row[2]: row[0] for row in rows} == {
        **dict.fromkeys(["wrong", "crashes", "hangs", "raises"], "FAILED"),
        "right": "ok",
    }
    assert (
        WRONG_VALUES in table
        and "SIGABRT" in table
        and "cannot read .../registry.py" in " ".join(table.split())
    )
    assert cli.folder.name not in table


@pytest.mark.parametrize(
    ("file", "code", "kind"),
    [
        ("kernels/registry.py", "import no_such_module", "kernel"),
        ("machine/backend.py", "def device_info(): raise RuntimeError('no_such_module')", "backend"),
    ],
)
def test_what_cannot_even_be_loaded_is_a_row_too(cli, file, code, kind):
    found = Checkup.model_validate(cli.json("doctor", **with_a_fault(cli, file, code)))
    assert [(each.kind, "no_such_module" in each.detail) for each in found.failures] == [(kind, True)]
    assert "1 failed" in lines_of_checkup(found, 80)[-1]


def checked(operator, monkeypatch, **parts):
    """The finding for a kernel like the operator's first, but for these parts."""
    parts = {
        "backend": active_backend(),
        "label": "planted",
        "unsupported": lambda *_: None,
        "probe": None,
    } | parts
    monkeypatch.setattr(operator, "kernels", (replace(operator.kernels[0], **parts),))
    return check_kernel(kernel_names().index(f"{operator.name}: planted"))


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
@pytest.mark.parametrize("status", ["ok", "failed"])
def test_every_operator_tells_its_fallback_from_one_with_a_row_missing(
    operator, status, monkeypatch, unfused
):
    def spoil(y):
        if status == "failed":
            getattr(y, "codes", y)[..., -1, :] = 0
        return y

    def bind(*example):
        return lambda *args: tree_map(spoil, operator.fallback(*example).function(*args))

    # On the CPU, because on a GPU the fallbacks use TF32, which the kernels may not.
    with mx.stream(mx.cpu):
        assert checked(operator, monkeypatch, bind=bind).status == status


@pytest.mark.parametrize(
    ("parts", "status"),
    [
        ({"unsupported": lambda *_: "the reason"}, "skipped"),
        ({"unsupported": lambda *_: Defect("the reason")}, "failed"),
        ({"probe": lambda *_: "the reason"}, "failed"),
    ],
)
def test_a_refusal_fails_only_if_the_kernel_should_work_here(monkeypatch, parts, status):
    found = checked(OPERATORS[0], monkeypatch, **parts)
    assert (found.status, found.detail) == (status, "the reason")
