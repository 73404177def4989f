"""A table says in words when candidates run the control's own code."""

import pytest

BRIEF = ("--blocks", 1, "--warmup", 0)
BENCH = """
    import numpy as np
    import qsabench

    @qsabench.benchmark(size=[4, 8])
    def double(size):
        control = lambda x: x * 2
        return qsabench.Case(
            inputs=(np.arange(size) + 1.0,),
            control=control,
            candidates={
                "again": control,
                "small": qsabench.Candidate(lambda x: control(x), same_as_control=size == 8),
                "sum": lambda x: x + x,
                "wrong": lambda x: x + 1,
            },
        )
"""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            ("--variant", "again", "--variant", "small", "--variant", "sum"),
            "These run the control's own code, so expect no gain: again, double/small[size=8].",
        ),
        (("--variant", "again"), "Every candidate runs the control's own code"),
        (("--variant", "sum"), None),
    ],
)
def test_in_a_users_benchmark(cli, flags, words):
    shown = " ".join(cli("run", cli.write("bench.py", BENCH), *flags, *BRIEF).stdout.split())
    assert words in shown if words else "own code" not in shown


def test_a_candidate_that_failed_is_not_among_them(cli):
    flags = ("--variant", "again", "--variant", "wrong", *BRIEF)
    assert "expect no gain: again." in cli("run", cli.write("bench.py", BENCH), *flags, code=1).stdout


def test_the_fallback_of_a_cpu_without_a_compiler(cli):
    on_cpu = ("--set", "backend=cpu", "--set", "tokens=3", "--budget", 0.1)
    done = cli("run", "attention", "--variant", "qkv", *on_cpu, *BRIEF, env={"PATH": "", "CXX": ""})
    assert "Every candidate runs the control's own code" in done.stdout
    assert "Install g++" in " ".join(done.stderr.split())
