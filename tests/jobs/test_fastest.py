"""A control that is the fastest of several options."""

import numpy as np
import pytest

from qsabench import Case, Deferred, Fastest, Result, Skip, measure
from qsabench.checks.failure import Failed
from qsabench.checks.inputs import GuardedInputs
from qsabench.result.merge import merge
from qsabench.result.settings import Settings
from qsabench.trial.race import rank_options
from qsabench.trial.setup import Setup
from tests.gate.repository import WIDE
from tests.jobs.helpers import cut_short, run
from tests.jobs.scripted import Machine, codes

X = np.arange(1.0, 9.0)
# The first process that builds the case finds `b` quicker by far, and every later one would find `a`.
FICKLE = """
    import os, time
    import numpy as np, qsabench

    def option(name):
        def build(x):
            if not os.path.exists("first"):
                with open("first", "w") as file:
                    file.write(str(os.getpid()))
            slow = (open("first").read() == str(os.getpid())) == (name == "a")
            return lambda x: (time.sleep(0.03 if slow else 0), np.abs(x))[1]
        return qsabench.Deferred(build)

    @qsabench.benchmark()
    def op():
        control = qsabench.Fastest({"a": option("a"), "b": option("b")})
        told = qsabench.Deferred(lambda x: qsabench.Candidate(np.abs, implementation=control.ranking[0]))
        crash = {"crash": lambda x: os.abort()} if "CRASH" in os.environ else {}
        candidates = {"x": told, **crash, "y": told}
        return qsabench.Case(inputs=(np.ones(4),), control=control, candidates=candidates)
"""


def ranked(machine, **options):
    control = Fastest(options)
    return rank_options(Setup(Case(control=control), GuardedInputs([X]), Settings(), machine.clock), control)


def unavailable(x):
    raise Skip("needs another chip")


def test_the_quickest_leads_and_the_first_given_wins_a_tie():
    machine = Machine()
    times = {"slow": 3.0, "near": 1.003, "middle": 2.0, "best": 1.0}
    options = {name: machine.taking(ms, np.sqrt) for name, ms in times.items()}
    assert ranked(machine, absent=Deferred(unavailable), **options) == ["near", "best", "middle", "slow"]


def test_an_option_that_is_wrong_is_no_control_and_is_not_hidden():
    with pytest.raises(Failed, match="The control's option 'wrong': output has"):
        ranked(Machine(), right=np.sqrt, wrong=np.cbrt)


def test_measure_takes_one():
    trial = measure(Fastest({"absent": Deferred(unavailable), "root": np.sqrt}), np.sqrt, X, blocks=1)
    assert (trial.status, trial.control_implementation) == ("ok", "root")
    assert measure(Fastest({"absent": Deferred(unavailable)}), np.sqrt, X).error == "needs another chip"


@pytest.mark.parametrize("options", [{}, [np.sqrt], {"called": np.sqrt(X)}])
def test_options_are_named_callables(options):
    with pytest.raises(TypeError):
        Fastest(options)


def test_the_choice_outlives_a_crash_and_an_interruption(here, monkeypatch):
    monkeypatch.setenv("CRASH", "1")
    here.write("bench.py", FICKLE)
    assert cut_short().control_rankings == {"op": ["b", "a"]}
    result = run(resume=True)
    assert result.control_rankings == {"op": ["b", "a"]}
    assert [(each.control_implementation, each.implementation) for each in result.trials[::2]] == [
        ("b", "b")
    ] * 2
    assert (result.trials[1].status, result.trials[1].error_origin) == ("error", "user")


def test_both_sides_of_a_gate_get_one_choice(cli):
    """Only `b` has the candidate's bits, so a side that chose `a` would show an error."""
    cli.write("bench.py", FICKLE.replace("np.abs(x))[1]", "np.abs(x) + 1e-15 * (name == 'a'))[1]"))
    found = cli.json("gate", "bench.py", "--head-env", "A=1", "--variant", "x", *WIDE, "--threshold", "1e9")
    assert found["control_rankings"] == {"op": ["b", "a"]}
    assert found["rows"][0]["head"]["max_abs"] == 0


def test_shards_that_chose_differently_are_warned_of(tmp_path):
    parts = {
        tmp_path / name: Result(planned=["op/x"], control_rankings={"op": list(name)})
        for name in ("ab", "ba")
    }
    assert codes(merge(parts)[0]) == ["other_control"]
