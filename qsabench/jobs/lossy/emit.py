"""The patch that `--emit` writes: another patch, with some modules left stock."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsabench.result.quality import quality_of
from qsabench.result.schema import Result
from qsabench.result.trial import Trial

_TEMPLATE = '''"""A patch that leaves its most sensitive modules stock, and so meets a tolerance."""

{imports}import qsabench

# Chosen for {limits}. The worst comes first.
SPARED = [
{spared}]
PATCH = {patch}
KEYWORDS = {keywords!r}


def patch(model):
    return qsabench.patch_except(model, PATCH, SPARED, **KEYWORDS)
'''


@dataclass(frozen=True)
class SparingChoice:
    """A setting, with the modules that any of its trials has to spare, out of the `patched` ones."""

    variant: str
    keywords: dict[str, Any]
    spared: list[str]
    patched: int
    saved_ms: float
    is_lossy: bool


def best_choice(result: Result) -> SparingChoice | None:
    """Of the settings that can meet the tolerance, the one whose remaining modules save the most time."""
    by_setting: dict[str, list[Trial]] = {}
    for trial in result.trials:
        by_setting.setdefault(repr((trial.variant, _keywords(trial))), []).append(trial)
    choices = [choice for trials in by_setting.values() if (choice := _choice(trials))]
    # Sparing every module meets any tolerance, and gains nothing.
    return max(choices, key=lambda each: (len(each.spared) < each.patched, each.saved_ms), default=None)


def is_mended(result: Result) -> bool:
    """Whether `--emit` found a patch for the result's mismatches that still changes something."""
    choice = best_choice(result)
    only_mismatches = all(trial.status == "mismatch" for trial in result.trials if trial.failed)
    return choice is not None and len(choice.spared) < choice.patched and only_mismatches


def patch_text(choice: SparingChoice, patches: list[str], limits: dict[str, Any], file: Path) -> str:
    """`patches` are as the user named them. The new `file` finds its own by a relative path."""
    named = next(each for each in patches if Path(each).stem == choice.variant)
    is_file = named != choice.variant
    relative = os.path.relpath(Path(named).resolve(), file.resolve().parent)
    return _TEMPLATE.format(
        imports="from pathlib import Path\n\n" if is_file else "",
        limits=", ".join(f"{key}={value}" for key, value in limits.items()),
        spared="".join(f"    {path!r},\n" for path in choice.spared),
        patch=f"Path(__file__).parent / {relative!r}" if is_file else repr(named),
        keywords=choice.keywords,
    )


def _choice(trials: list[Trial]) -> SparingChoice | None:
    qualities = [quality for trial in trials if (quality := quality_of(trial)) and quality.spared is not None]
    if len(qualities) < len(trials):
        return None
    spared = list(dict.fromkeys(path for each in qualities for path in each.spared or ()))
    effects = [effect for each in qualities for effect in each.by_module or ()]
    saved_ms = sum(effect.saved_ms or 0 for effect in effects if effect.path not in spared)
    patched = len({effect.path for effect in effects})
    is_lossy = any(effect.error for effect in effects if effect.path not in spared)
    return SparingChoice(trials[0].variant, _keywords(trials[0]), spared, patched, saved_ms, is_lossy)


def _keywords(trial: Trial) -> dict[str, Any]:
    return {key: trial.params[key] for key in trial.candidate_params}
