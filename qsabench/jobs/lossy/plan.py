"""What the flags of a lossy comparison ask for."""

from dataclasses import dataclass

from qsabench.result.settings import Settings
from qsabench.result.trial import Side

DEFAULT_SEEDS, MOST_SEEDS = 3, 1000


@dataclass(frozen=True)
class QualityPlan:
    """The fields of a job's parameter `quality`. Unless `lossy`, a patch must be within the floor."""

    lossy: bool = False
    seeds: int = DEFAULT_SEEDS
    by_module: bool = False
    spare: bool = False

    @property
    def fewest_pairs(self) -> int:
        """Whole blocks, in which the first seed comes round again to show that a run repeats."""
        return 2 * (self.seeds // 2 + 1)

    def seed_of(self, pair: int, settings: Settings) -> int:
        return (settings.seed + pair % self.seeds) % 2**32


def order_of(pair: int, settings: Settings) -> list[Side]:
    """Two pairs make a block. The blocks are ABBA and BAAB in turn, so the control runs before any patch."""
    is_mirrored = settings.order == "mirrored" and pair // 2 % 2 == 1
    return ["candidate", "control"] if (pair % 2 == 1) != is_mirrored else ["control", "candidate"]
