"""A contest's objectives in order of merit, and the differences between them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pdlm.study.report import groups
from pdlm.study.report.groups import Group, Setting, best
from pdlm.study.scores import OTHER, Metric, metric_name
from pdlm.study.statistics import Estimate, estimate, over_prompts_and_seeds

_SPLIT_NAMES = {"valid": "validation", "test": "test"}


class Ranking:
    """The groups of a contest that have finished or diverged, with the best kl and its rival.

    Attributes:
        title: The fields that tell its contest from the others.
        metric: What the groups are ranked by, on validation.
        untempered: That metric at temperature 1.
        learning: The metric that shows what a run has learned. It is never of the other text.
        forgetting: The metric of the other text, if the runs have one.
        split: Where the verdict is read.
        tuned: The fields of tuning that vary.
    """

    def __init__(self, title: str, ended: list[Group], asked: str | None) -> None:
        finished = [run for group in ended for run in group.finished]
        config = ended[0].config
        name = metric_name(config, asked)
        untrained_unk = any(run.untrained_unk for run in finished)
        self.title = title
        self.metric = groups.fair_metric(config, finished, name)
        self.untempered = Metric.untempered(config, untrained_unk, name)
        self.learning = groups.fair_metric(config, finished, None if name == OTHER else name)
        self.forgetting = Metric.fair(config, name=OTHER) if config.eval.other else None
        # The choices are made on validation, so only the test split is free of their luck.
        self.split = "test" if all(run.test for run in finished) else "valid"
        self.tuned = groups.tuned_fields(ended)
        self.baselines = [group for group in ended if group.objective.is_kl]
        self.challengers = [group for group in ended if not group.objective.is_kl]
        self.groups = self.baselines + self.challengers
        self.kl = best(self.baselines, self.metric)
        self.rival = best(self.challengers, self.metric)

    @property
    def chosen(self) -> list[Group]:
        """Each objective that has finished, at its best tuning. Kl comes first."""
        found = [best(tunings, self.metric) for tunings in groups.by_objective(self.groups)]
        return [group for group in found if group]

    @property
    def start(self) -> Group | None:
        """The model that the runs began with, if they are fine-tunings."""
        start = next((group.start for group in self.chosen), None)
        return start if start and self.metric.is_in(start.finished[0].valid or {}) else None

    @property
    def shown(self) -> list[Group]:
        """Each objective at its best tuning, with and without added terms. Then the start."""
        found = [best(tunings, self.metric) for tunings in groups.by_terms(self.groups)]
        return [group for group in [*found, self.start] if group]

    @property
    def split_name(self) -> str:
        return _SPLIT_NAMES[self.split]

    def name_of(self, metric: Metric) -> str:
        """Returns a metric's name with the split on which it is read. The other text has none."""
        return metric.name if metric == self.forgetting else f"{self.split_name} {metric.name}"

    def titled(self, heading: str) -> str:
        """Returns a heading that tells this contest from the others."""
        return f"{heading}: {self.title}" if self.title else heading

    def gap(self, group: Group, other: Group, metric: Metric | None = None) -> Estimate:
        """Returns a group's loss minus that of another, paired by seed. Below 0 is better.

        The interval of a figure of answers also covers the prompts. Where they cannot be paired,
        there is none.
        """
        return self.mean_gap([(group, other)], metric)

    def mean_gap(
        self, pairs: Sequence[tuple[Group, Group]], metric: Metric | None = None
    ) -> Estimate:
        """Returns the mean `gap` of some pairs, on the seeds that all of them have."""
        metric = metric or self.metric
        sides = [group for pair in pairs for group in pair]
        losses = {group: group.by_seed(metric.loss, self.split) for group in sides}
        seeds = [seed for seed in losses[sides[0]] if all(seed in own for own in losses.values())]

        def differences(of: Mapping[Group, Mapping[int, float | np.ndarray]]) -> np.ndarray:
            by_pair = [[of[own][seed] - of[other][seed] for seed in seeds] for own, other in pairs]
            return np.mean(by_pair, 0)

        over_seeds = estimate(differences(losses))
        if not metric.is_of_answers or not seeds:
            return over_seeds
        if not self.can_pair(*sides):
            return over_seeds._replace(margin=math.nan)
        by_prompt = {group: self._prompt_losses(group, metric) for group in sides}
        return over_prompts_and_seeds(differences(by_prompt))

    def can_pair(self, *sides: Group) -> bool:
        """Returns whether all the runs of these groups have answers, and to the same prompts."""
        answers = [run.answers.get(self.split) for group in sides for run in group.finished]
        checksums = {own.prompts_checksum if own else None for own in answers}
        return len(checksums) == 1 and None not in checksums

    def _prompt_losses(self, group: Group, metric: Metric) -> dict[int, np.ndarray]:
        return {
            run.config.seed: metric.prompt_losses(run.answers, self.split) for run in group.finished
        }

    def tunings(self, group: Group) -> list[Group]:
        """Returns the groups of a group's objective, itself among them."""
        return [other for other in self.groups if other.objective == group.objective]

    def tried(self, group: Group, field: str) -> set[float]:
        """Returns the values of a field that a group's objective has tried."""
        return {other.value(field) for other in self.tunings(group)}


def rank(settings: Iterable[Setting]) -> list[Ranking]:
    """Returns a ranking of each contest in which a run has ended, in the order of the plan."""

    def place(group: Group) -> int:
        return min(run.index for run in group.finished + group.diverged)

    contests = []
    for setting in settings:
        for contest in setting.contests:
            if ended := [group for group in contest.groups if group.finished or group.diverged]:
                contests.append((sorted(ended, key=place), setting.asked))
    contests.sort(key=lambda contest: place(contest[0][0]))
    titles = groups.titles([ended[0].runs[0].config for ended, _ in contests], groups.IN_CONTEST)
    return [Ranking(title, *contest) for title, contest in zip(titles, contests, strict=True)]
