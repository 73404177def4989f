import json
import os
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import qsabench
from qsabench.base.errors import InputError
from qsabench.checks.inputs import GuardedInputs
from qsabench.result.compare import Rules, compare
from qsabench.result.runs import read_runs
from tests.conftest import PYTHONPATH
from tests.jobs.scripted import codes
from tests.result.made import ENVIRONMENT, result, save, trial, untimed

OTHER_DEVICE = ENVIRONMENT | {"cuda": {"device_name": "Card B"}}


@pytest.fixture
def compared(tmp_path):
    """Compares two results, or two lists of repeated ones, as --gate does."""

    def side(name, runs):
        if isinstance(runs, dict):
            return read_runs(save(tmp_path / f"{name}.json", runs))
        for number, run in enumerate(runs):
            save(tmp_path / name / f"{number}.json", run)
        return read_runs(tmp_path / name)

    return lambda base, head, **rules: compare(side("base", base), side("head", head), Rules(True, **rules))


@pytest.mark.parametrize(
    ("candidate", "verdict"),
    [(1.0, "same"), (1.05, "same"), (1.101, "inconclusive"), (1.25, "slower"), (0.8, "faster")],
)
def test_the_change_is_the_fall_of_the_speedup(compared, candidate, verdict):
    found = compared(result(trial()), result(trial(candidate=candidate)))
    (row,) = found.rows
    assert (row.verdict, found.passed, found.paired) == (verdict, verdict != "slower", False)
    assert row.change_pct == pytest.approx(100 * (candidate - 1), abs=0.01)
    assert row.absolute_change_pct == pytest.approx(100 * (candidate - 1), abs=0.01)


def test_a_fall_must_clear_both_intervals(compared):
    (row,) = compared(result(trial(noise=0.2)), result(trial(candidate=1.2, noise=0.2))).rows
    assert row.change_pct > 10 and (row.verdict, row.fails) == ("inconclusive", False)


def test_the_threshold_can_be_lowered(compared):
    assert not compared(result(trial()), result(trial(candidate=1.05)), threshold=2).passed


def test_sixty_identical_trials_raise_no_alarm(compared):
    base, head = (
        result(*(trial(f"v{n}", noise=0.1, seed=n + shift) for n in range(60))) for shift in (0, 100)
    )
    assert {row.verdict for row in compared(base, head).rows} <= {"same", "inconclusive"}


@pytest.mark.parametrize("blocks", [1, 3])
def test_few_blocks_fail_when_their_wide_intervals_are_apart(compared, blocks):
    base = result(trial(blocks=blocks, noise=0.02))
    found = compared(base, result(trial(candidate=150, blocks=blocks, noise=0.02)))
    assert found.rows[0].verdict == "slower" and not found.passed
    head = result(trial(candidate=1.3, blocks=blocks, noise=0.2))
    assert compared(base, head).passed and not compared(base, head, strict=True).passed
    assert not compared(base, result(trial(candidate=2, blocks=blocks, noise=0.2)), absolute=20).passed


@pytest.mark.parametrize(
    "stored", [{}, {"speedup": 2.0, "speedup_ci": [1.99, 2.01], "verdict": "inconclusive"}]
)
@pytest.mark.parametrize("every", [2, 5])
def test_a_head_that_stalls_fails_even_if_its_file_has_the_typical_speedup(compared, every, stored):
    head = trial(blocks=100, **stored)
    head["candidate"]["samples_ms"][::every] = [20.0] * (200 // every)
    (row,) = compared(result(trial()), result(head)).rows
    assert (row.verdict, row.fails) == ("slower", True)
    assert row.change_pct == pytest.approx(1900 / every, rel=0.01)


def test_absolute_counts_stalls_but_not_one_interruption(compared):
    for stalls, passed in ((1, True), (40, False)):
        head = trial("self", 1, 1, blocks=100)
        for side in ("control", "candidate"):
            head[side]["samples_ms"][:stalls] = [100.0] * stalls
        assert compared(result(trial("self", 1, 1)), result(head), absolute=10).passed == passed


@pytest.mark.parametrize("broken", [untimed("b"), untimed("*")])
def test_a_trial_that_failed_at_the_base_is_not_new(compared, broken):
    base, head = result(trial(group="other"), broken), result(trial(group="other"), trial("b"))
    found = compared(base, head)
    assert [row.verdict for row in found.rows] == ["same", "unchecked"] and not found.passed
    assert "TypeError: no" in found.rows[1].reason
    assert compared(base, head, allow_base_failure=True).passed


def test_changed_inputs_pass_only_by_the_flag(compared):
    base, head = result(trial("a"), trial("b")), result(trial("a"), trial("b", input_hash="b2"))
    found = compared(base, head)
    assert not found.passed and "seed" in found.rows[1].reason and "--allow-changed" in found.rows[1].reason
    assert not compared(base, head, allow_missing=True, allow_base_failure=True).passed
    found = compared(base, head, allow_changed=True)
    assert found.passed and codes(found) == ["inputs_changed"] and "op/b" in found.warnings[0].message


def test_the_input_that_differs_is_named_unless_its_key_is_free_text(compared):
    def side(x):
        guarded = GuardedInputs((X, {"scale": x, "/home/ada/x": x}))
        return result(trial(input_hash=guarded.hash, input_parts=guarded.parts))

    assert "differ in inputs[1].scale, so" in compared(side(X), side(-X)).rows[0].reason
    assert "ada" not in json.dumps(side(X))


def test_an_undecided_trial_far_past_the_threshold_fails(compared):
    base, head = (result(trial(candidate=ms, blocks=1, noise=0.2)) for ms in (1, 2))
    (row,) = compared(base, head).rows
    assert (row.verdict, row.fails) == ("inconclusive", True) and "far past" in row.reason


@dataclass
class Options:
    eps: float = 0.1
    verbose: bool = False


X = np.arange(4.0)


@pytest.mark.parametrize(
    ("inputs", "same"),
    [
        ((X, Options()), True),
        ((True, X, {"epsilon": 0.1}), True),
        (({"eps": 0.1}, [X]), True),
        ((X, object()), True),
        ((X, namedtuple("Named", "eps unused")(0.1, 3)), True),
        ((X, {"eps": 0.2}), False),
        ((X + 1, Options()), False),
        ((X.astype(np.float32), {"eps": 0.1}), False),
    ],
)
def test_inputs_change_only_with_their_values(compared, inputs, same):
    def side(values, ms):
        guarded = GuardedInputs(values)
        return result(trial(candidate=ms, input_hash=guarded.hash, input_parts=guarded.parts))

    (row,) = compared(side((X, {"eps": 0.1}), 1), side(inputs, 9)).rows
    assert row.verdict == ("slower" if same else "changed")


@pytest.mark.parametrize("allowed", [False, True])
def test_a_trial_that_the_base_skipped_passes_only_by_the_flag(compared, allowed):
    base = result(trial(), untimed("late", "skipped"))
    found = compared(base, result(trial(), trial("late"), trial("added")), allow_base_failure=allowed)
    assert [(row.verdict, row.fails) for row in found.rows[1:]] == [
        ("unchecked", not allowed),
        ("new", False),
    ]
    assert codes(found) == (["base_skipped"] if allowed else [])


def giving(factor, side="candidate", seed=0, **fields):
    """A result whose one trial has the outputs `X * factor` on that side."""
    measured = qsabench.measure(lambda x: x * factor, lambda x: x * factor, X, blocks=1, warmup=0)
    made = trial(**fields)
    made[side] |= getattr(measured, side).model_dump(include={"output_hash", "projections"})
    return result(made, settings={"seed": seed})


@pytest.mark.parametrize("side", ["control", "candidate"])
def test_other_outputs_fail_and_rounding_is_only_warned_of(compared, side):
    found = compared(giving(2, side), giving(3, side))
    assert (found.rows[0].verdict, found.passed, codes(found)) == ("failed", False, ["outputs_changed"])
    assert f"its {side} changed: output has a relative_rmse of about 0.5" in found.rows[0].reason
    found = compared(giving(2, side), giving(2 + 1e-15, side))
    assert found.passed and codes(found) == ["outputs_changed"]


def test_repeats_are_held_against_those_with_the_same_seed(compared):
    base = [giving(2), giving(3, seed=1)]
    assert compared(base, [giving(3, seed=1), giving(2)]).passed
    assert not compared(base, [giving(2), giving(4, seed=1)]).passed
    assert "--seed" in compared(base[0], base[1]).rows[0].reason


def test_other_bits_from_the_same_inputs_are_warned_of(compared):
    def side(factor):
        measured = qsabench.measure(lambda x: x * factor, lambda x: x * factor, X, blocks=1, warmup=0)
        made = trial()
        made["candidate"]["output_hash"] = measured.candidate.output_hash
        return result(made)

    assert (
        codes(compared(side(2), side(3))) == ["outputs_changed"] and not compared(side(2), side(2)).warnings
    )


def test_a_slowdown_of_both_arms_warns_and_fails_only_with_absolute(compared):
    base, head = result(trial()), result(trial(control=3, candidate=1.5))
    found = compared(base, head)
    assert found.passed and found.rows[0].absolute_change_pct == pytest.approx(50, abs=0.1)
    assert codes(found) == ["absolute_change"] and "qsabench gate" in found.warnings[0].message
    assert not compared(base, head, absolute=40).passed
    assert compared(base, head, absolute=60).passed


@pytest.mark.parametrize(
    ("fields", "clock", "field", "code"),
    [
        ({"environment": OTHER_DEVICE}, "wall", "cuda.device_name", "other_device"),
        ({"settings": {"cache": "cold"}}, "wall", "settings.cache", "other_mode"),
        ({}, "device", "clock", "other_clock"),
    ],
)
def test_unlike_runs_are_flagged_and_never_gated_on_time(compared, fields, clock, field, code):
    def head(variant):
        return result(trial(variant, 4, 2, clock=clock), **fields)

    found = compared(result(trial()), head("fused"), absolute=10)
    assert found.passed and codes(found) == [code]
    assert [change.field for change in found.environment_changes] == [field]
    assert "Add --absolute" in compared(result(trial("self")), head("self"), absolute=10).problem


def test_self_trials_alone_need_absolute(compared):
    base, head = result(trial("self", 1, 1)), result(trial("self", 1.2, 1.2))
    assert "Add --absolute" in compared(base, head).problem
    found = compared(base, head, absolute=10)
    assert (found.problem, found.passed) == (None, False)


@pytest.mark.parametrize(
    ("ms", "verdict"),
    [(1.05, "same"), (1.2, "inconclusive"), (0.8, "inconclusive"), (3, "slower"), (0.3, "faster")],
)
def test_a_trial_without_a_candidate_is_judged_by_its_time(compared, ms, verdict):
    base, head = (result(trial(), trial("self", each, each)) for each in (1, ms))
    found = compared(base, head)
    assert (found.rows[1].verdict, found.passed) == (verdict, verdict != "slower")
    assert found.rows[1].change_pct == pytest.approx(100 * (ms - 1), abs=0.1)
    assert compared(base, head, absolute=300).passed


def test_a_trial_without_a_candidate_is_unchecked_on_another_device(compared):
    trials = trial(), trial("self", 1, 1)
    base, head = result(*trials), result(*trials, environment=OTHER_DEVICE)
    assert [(row.verdict, row.fails) for row in compared(base, head).rows] == [
        ("same", False),
        ("unchecked", True),
    ]
    assert compared(base, head, allow_base_failure=True).passed


def test_an_unset_variable_differs_from_zero(compared):
    environment = ENVIRONMENT | {"precision_environment": {"MLX_ENABLE_TF32": "0"}, "git": {"commit": "b"}}
    (change,) = compared(result(trial()), result(trial(), environment=environment)).environment_changes
    assert str(change) == "precision_environment.MLX_ENABLE_TF32: unset -> 0"


def test_other_inputs_are_not_judged(compared):
    head = result(trial(candidate=5, input_hash="b2"), inputs={"sha256": "f"})
    found = compared(result(trial()), head, absolute=10, allow_changed=True)
    assert (found.rows[0].verdict, found.passed, codes(found)) == ("changed", True, ["nothing_timed"])
    assert [change.field for change in found.environment_changes] == ["inputs.sha256"]


def test_a_subset_compares_the_shared_trials_and_lists_the_rest(compared):
    full, subset = result(trial("a"), trial("b")), result(trial("a"))
    for base, head, rules, verdict, passed in [
        (full, subset, {}, "missing", False),
        (full, subset, {"allow_missing": True}, "missing", True),
        (subset, full, {}, "new", True),
    ]:
        found = compared(base, head, **rules)
        assert ([row.verdict for row in found.rows], found.passed) == (["same", verdict], passed)


def test_a_slower_trial_cannot_hide_behind_a_new_name(compared):
    assert not compared(result(trial("a"), trial("b")), result(trial("a"), trial("c", candidate=9))).passed
    found = compared(result(trial("b")), result(trial("c", candidate=9)), allow_missing=True)
    assert not found.passed and "nothing was compared" in found.problem


@pytest.mark.parametrize("status", ["error", "mismatch", "invalid", "skipped"])
def test_a_trial_that_stops_running_fails(compared, status):
    found = compared(result(trial("a"), trial("b")), result(trial("a"), untimed("b", status, "the cause")))
    assert not found.passed and "the cause" in found.rows[1].reason
    assert found.rows[1].verdict == ("missing" if status == "skipped" else "failed")


def test_a_trial_skipped_on_both_sides_is_only_listed(compared):
    both = result(trial("a"), untimed("b", "skipped"))
    found = compared(both, both)
    assert found.passed and found.skipped == ["op/b"]


def test_an_incomplete_result_fails_on_either_side(compared):
    whole, part = result(trial()), result(trial(), complete=False)
    found = compared(whole, part)
    assert not found.passed and "--resume" in found.failure
    found = compared(part, whole)
    assert not found.passed and codes(found) == ["incomplete"]


def repeats(*candidates, **fields):
    return [
        result(trial(candidate=ms, seed=n, input_hash=f"seed {n}"), **fields)
        for n, ms in enumerate(candidates)
    ]


def test_repeated_runs_that_agree_decide(compared):
    (row,) = compared(repeats(1, 1.01, 0.99), repeats(1.3, 1.31, 1.29)).rows
    assert row.verdict == "slower" and row.change_pct == pytest.approx(30, abs=0.5)


def test_repeated_runs_that_disagree_widen_the_interval(compared):
    assert compared(repeats(1, 1.3, 0.8), repeats(1.3, 1.6, 1)).rows[0].verdict == "inconclusive"


def test_repeats_with_other_seeds_have_the_same_inputs_whichever_is_least_exact(compared):
    head = repeats(2, 2, 2)
    head[2]["trials"][0]["relative_rmse"] = 1e-7
    (row,) = compared(repeats(1, 1, 1), head).rows
    assert (row.verdict, row.base.relative_rmse, row.head.relative_rmse) == ("slower", 0, 1e-7)


def test_one_failure_among_repeats_stands(compared):
    assert compared(repeats(1, 1), [*repeats(1, 1), result(untimed("fused"))]).rows[0].verdict == "failed"


@pytest.mark.parametrize(
    ("fields", "what"),
    [({"environment": OTHER_DEVICE}, "device"), ({"settings": {"cache": "cold"}}, "--cache")],
)
def test_unlike_runs_are_not_pooled(compared, fields, what):
    with pytest.raises(InputError, match=rf"0\.json and .*1\.json differ in their {what}"):
        compared(repeats(1) + repeats(1, **fields), repeats(1))


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"has no \.json results"):
        read_runs(tmp_path)


def test_the_command_needs_no_mlx_and_exits_as_the_gate_says(cli):
    cli.write("blocked/mlx/__init__.py", "raise SystemExit('MLX was imported')")
    cli.write("blocked/sitecustomize.py", "import sys, os\nsys.path.insert(0, os.path.dirname(__file__))")
    no_mlx = {"env": {"PYTHONPATH": os.pathsep.join([str(cli.folder / "blocked"), PYTHONPATH])}}
    base = save(cli.folder / "résultat de base.json", result(trial()))
    head = save(cli.folder / "head.json", result(trial(candidate=2)))
    shown = cli("compare", base, head, **no_mlx).stdout
    assert "unpaired" in shown and "slower" in shown and "gate FAILED" not in shown
    found = cli.json("compare", base, head, "--gate", "--out", "saved.json", code=1, **no_mlx)
    assert (found["passed"], found["paired"], found["environment_changes"]) == (False, False, [])
    assert found == json.loads((cli.folder / "saved.json").read_text(encoding="utf-8"))
    assert "The gate FAILED" in cli("report", "saved.json", code=1, **no_mlx).stdout


def test_the_command_refuses_what_it_cannot_do(cli):
    base = save(cli.folder / "runs/base.json", result(trial("self")))
    before = base.read_bytes()
    assert "Add --absolute" in cli.refusal("compare", base, base, "--gate")
    assert "--out" in cli.refusal("compare", "runs", "runs", "--out", base)
    assert "--threshold" in cli.refusal("compare", base, base, "--threshold", "nan")
    assert base.read_bytes() == before


def test_the_reference_result_compares_with_itself(cli, reference):
    file = reference / "m5pro_first_block.json"
    shown = cli("compare", file, file, "--gate", code=1).stdout
    assert shown.count("TypeError") == 1 and "failed: 60 trials" in shown
    assert "slower" not in shown and "attention/qkv" in shown
