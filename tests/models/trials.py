"""Running the model suite without a worker."""

from qsabench.case.case import resolve
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, users_code
from qsabench.checks.inputs import GuardedInputs
from qsabench.result.settings import Settings
from qsabench.result.trial import Trial
from qsabench.suites.model import model_benchmarks
from qsabench.trial.pipeline import run_trial
from qsabench.trial.setup import Setup


def trial_of(case):
    """The case's first trial, in this process, with as little timing as can be."""
    name, entry = next(case.entries())
    blank = Trial(id=name, group="group", variant=name, status="skipped")
    settings = Settings(blocks=1, warmup=1, repeats=1, budget=0.01)
    setup = Setup(case, GuardedInputs(case.make_inputs()), settings)
    try:
        with users_code("set-up"):
            sides = [resolve(each, setup.inputs.values) for each in (case.control, entry)]
    except Failed as failed:
        return failed.failure.ending(blank)
    return run_trial(blank, setup, *sides)


def remarks(trial):
    return [each.message for each in trial.warnings if each.code == "implementation"]


def trials(model, patch=None, tolerance=None, **settings):
    """The suite's trial of each phase, by name."""
    settings |= {"model": model} | ({"patch": patch} if patch else {})
    settings = settings if ":" in model else {"prefill": 12, "decode": 4} | settings
    found = {}
    for benchmark in model_benchmarks(settings, tolerance and Tolerance(**tolerance)):
        case = benchmark(**{key: settings[key] for key in benchmark.arguments if key in settings})
        found[benchmark.name] = trial_of(case)
    return found


def only(outputs):
    (array,) = outputs.values()
    return array
