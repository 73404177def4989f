"""The shapes of a tuning, the configs of each, and what an audited table has for them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from qsabench.base.errors import InputError
from qsabench.base.privacy import public_path
from qsabench.case.space import Config, identity
from qsabench.checks.failure import Failed
from qsabench.jobs.select import check_names, distinct, is_selected
from qsabench.jobs.tune.requests import ShapeConfigs, list_configs
from qsabench.result.tuning import AuditedEntry, Contest, Tuning
from qsabench.tables.keys import decode_key
from qsabench.tables.lookup import lookup
from qsabench.tables.read import read_table
from qsabench.worker.client import Planned, WorkerClient


@dataclass
class TuningPlan:
    """`contests` and `numbers` are by trial id, and lack the cases that could not be built."""

    shapes: list[Planned] = field(default_factory=list)
    configs: list[Config] = field(default_factory=list)
    contests: dict[str, Contest] = field(default_factory=dict)
    numbers: dict[str, list[int]] = field(default_factory=dict)
    fields: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, client: WorkerClient) -> Self:
        plan, known, owners = cls(), dict[str, int](), dict[str, str]()
        listed, offers = _list_shapes(client)
        plan.shapes = _selected(client, listed, [name for offer in offers.values() for name in offer.fields])
        for each in plan.shapes:
            name, offer = each.trial.id, offers.get(each.case)
            if offer is None:
                continue
            plan.fields.update(offer.fields)
            if not offer.configs:
                raise InputError(f"No config of {name} has the values that --set or --variant names.")
            if owners.setdefault(offer.key, name) != name:
                raise InputError(
                    f"{owners[offer.key]} and {name} would both be {offer.key!r} in the table. "
                    "Choose one with --filter, or give their cases other shapes."
                )
            first_key, first = next(iter(owners.items()))
            if decode_key(offer.key).keys() != decode_key(first_key).keys():
                raise InputError(f"{first} and {name} have other axes, so no table holds both. Use --filter.")
            for config in offer.configs:
                if known.setdefault(identity(config), len(known)) == len(plan.configs):
                    plan.configs.append(config)
            plan.contests[name] = Contest(key=offer.key)
            plan.numbers[name] = [known[identity(config)] for config in offer.configs]
        return plan

    def keys(self) -> list[str]:
        return [contest.key for contest in self.contests.values()]

    def audited(self, path: Path, device_name: str, tuning: Tuning) -> Tuning:
        """Give each contest the entry that the table at `path` has for its shape."""
        table, unused = read_table(path), dict[str, None]()
        for name, contest in self.contests.items():
            pick = lookup(table, device_name, decode_key(contest.key), fields=self.fields)
            config = {key: value for key, value in pick.config.items() if key not in pick.unused}
            self.contests[name] = contest.model_copy(
                update={"entry": AuditedEntry(key=pick.key, config=config)}
            )
            unused |= dict.fromkeys(pick.unused)
        return tuning.model_copy(update={"audit": public_path(str(path)), "unused": list(unused)})


def _list_shapes(client: WorkerClient) -> tuple[list[Planned], dict[int, ShapeConfigs]]:
    """A trial for each case that has configs or cannot be built, and the configs by case."""
    planned, offers = [], {}
    for case, stand_in in enumerate(client.opened.cases):
        try:
            if offer := client.ask(list_configs, case):
                offers[case] = offer
                planned.append(Planned(case, offer.trial))
        except Failed as failed:
            planned.append(Planned(case, failed.failure.ending(stand_in)))
    return distinct(planned, client.job.target), offers


def _selected(client: WorkerClient, planned: list[Planned], fields: list[str]) -> list[Planned]:
    job = client.job
    if not planned:
        raise InputError(f"{job.target} has nothing to tune. Give its Case a `space` or `candidates`.")
    for pattern in job.filters:
        if not any(
            is_selected(job.model_copy(update={"filters": [pattern]}), each.trial, []) for each in planned
        ):
            raise InputError(
                f"--filter {pattern!r} matches no shape. Their ids are like {planned[0].trial.id!r}."
            )
    check_names(client, [each.trial for each in planned], fields)
    if chosen := [each for each in planned if is_selected(job, each.trial, [])]:
        return chosen
    raise InputError(f"No shape of {job.target} is selected.")
