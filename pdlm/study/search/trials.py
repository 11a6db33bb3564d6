"""The runs of a search. None of them scores the test split."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pdlm.config import Config, EvalConfig
from pdlm.data import Corpus
from pdlm.errors import Diverged, UserError
from pdlm.kinds import fit, has_perplexity
from pdlm.language import bucket_metrics
from pdlm.study import agreement, scores, temperature
from pdlm.study.company import Company, gather
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import JsonObject, Plan
from pdlm.study.points import RATE, Point
from pdlm.study.scores import Result
from pdlm.study.search.tuning import Tuning
from pdlm.system import parallel, say
from pdlm.training import Kind, Results, corpus_for, monitored, task_for

_PAUSES = (1 / 3, 2 / 3)  # as shares of a run's steps
_NEAR = 0.1  # A pause moves to an epoch's end that is within this share of the steps.


class Trials:
    """Trains a point as far as it is asked to, unless the folder already has that result.

    Attributes:
        seed: The seed of the trials.
        tuning: The config's own.
        loss: The config's section.
        has_teacher: Whether the targets are a teacher's.
        steps: The steps of a whole run.
        pauses: The steps at which a trial is judged before its end.
        bucket_tokens: The number of validation tokens in each bucket.
        have_company: Whether runs train together.
    """

    def __init__(self, folder: StudyFolder, plan: Plan, company: Company) -> None:
        self._folder, self._plan, self._company = folder, plan, company
        config = Kind.of(plan.base).completed(plan.base, None)
        self.have_company = company.most(config) > 1
        corpus = corpus_for(config)
        task = task_for(config, corpus)
        epoch_ends, step = [], 0
        for epoch in range(config.epochs):
            step += task.steps(config.seed, epoch)
            epoch_ends.append(step)
            if config.max_steps and step >= config.max_steps:
                break
        self.seed, self.loss = config.seed, config.loss
        self.has_teacher = config.distill.teacher is not None
        self.tuning = Tuning(config.optimizer.learning_rate, config.model.output_scale)
        self.steps = min(epoch_ends[-1], config.max_steps or epoch_ends[-1])
        self.pauses = _pauses(self.steps, epoch_ends)
        self.bucket_tokens = _bucket_tokens(corpus, config.eval) if has_perplexity(config) else []

    def point(self, family: str, power: float, seed: int, tuning: Tuning | None = None) -> Point:
        """Returns the point of a run, and adds it to the stored plan if it is new."""
        fields: JsonObject = {"loss.divergence": family, "loss.power": power, "seed": seed}
        if tuning:
            fields |= {RATE: tuning.rate, "model.output_scale": tuning.scale}
        with self._folder.editing_plan(self._plan) as plan:
            known = list(plan.points)
            (point,) = plan.add([fields])
            if point not in known:
                agreement.check_corpora(self._folder, plan, [point])
                agreement.check_settings(self._folder, plan, point)
        return point

    def result(self, point: Point, pause: int | None = None) -> Result | None:
        """Returns the best validation up to the step `pause`, or up to the run's end.

        Returns `None` if the run diverged before that, or has no finite loss.
        """
        if not self._has_reached(point, pause) and not self._train(point, pause):
            return None
        rows = self._folder.run(point).metrics()
        so_far = [row for row in rows if pause is None or row["step"] <= pause]
        best = scores.best_validation(self._plan.config(point), so_far or rows[:1])
        if pause is None:  # Only the final result is tempered.
            best = (self._folder.run(point).find_results(["valid"]) or {}).get("valid", best)
        return best if math.isfinite(monitored(self._plan.base, dict(best))) else None

    def train_together(self, points: Sequence[Point], pause: int | None = None) -> None:
        """Trains those points that can share a population. `result` trains any other alone."""
        left = [point for point in points if self._is_due(point, pause)]

        def end(group: list[Point], index: int, outcome: Results | UserError) -> None:
            if isinstance(outcome, UserError) and not isinstance(outcome, Diverged):
                raise outcome
            left.remove(group[index])
            self._end(group[index], outcome if isinstance(outcome, Diverged) else None)

        while left:
            most = self._company.most(self._plan.config(left[0]))
            group = gather(self._plan, left, most)
            if len(group) == 1:
                del left[0]
                continue
            runs = [self._announced(point, pause) for point in group]
            self._company.train(runs, _splits(pause), functools.partial(end, group))

    def curve(self, point: Point, result: Result) -> temperature.Curve:
        """Returns the results of a finished run at other temperatures."""
        return temperature.measure_curve(self._folder.run(point), result["step"])

    def _has_reached(self, point: Point, pause: int | None) -> bool:
        run = self._folder.run(point)
        if pause is None:
            return run.find_results(["valid"]) is not None
        return any(row["step"] >= pause for row in run.metrics())

    def _is_due(self, point: Point, pause: int | None) -> bool:
        return not self._has_reached(point, pause) and not self._folder.failure(point)

    def _train(self, point: Point, pause: int | None) -> bool:
        """Trains a run up to the step `pause`, or to its end. Returns false if it diverged."""
        if self._folder.failure(point):
            return False
        diverged = None
        try:
            fit(*self._announced(point, pause), _splits(pause))
        except Diverged as error:
            diverged = Diverged(str(error))  # without the traceback, which holds device memory
        self._end(point, diverged)
        return diverged is None

    def _announced(self, point: Point, pause: int | None) -> tuple[Config, Path]:
        """Says that a run is about to train, and returns its config and its folder."""
        parallel.require_time()
        self._plan.check_source(point, f"the search in {self._folder.path}")
        config = self._plan.config(point)
        if pause:
            config.max_steps = pause
        goal = f"step {pause}" if pause else "its end"
        say(f"Training {point.name} to {goal}.")
        return config, self._folder.run(point).path

    def _end(self, point: Point, diverged: Diverged | None) -> None:
        # The text may have changed as the run began.
        agreement.check_corpora(self._folder, self._plan, [point])
        if diverged:
            say(f"The run {point.name} diverged: {diverged}")
            self._folder.record_failure(point, diverged)


def _splits(pause: int | None) -> list[str]:
    return [] if pause else ["valid"]


def _pauses(steps: int, epoch_ends: list[int]) -> list[int]:
    """Returns the steps at which trials are judged.

    An epoch's end is preferred if one is near, since a run is validated there anyway.
    """
    pauses = set()
    for share in _PAUSES:
        nearest = epoch_ends[np.abs(np.array(epoch_ends) - share * steps).argmin()]
        is_near = abs(nearest / steps - share) < _NEAR
        pauses.add(nearest if is_near else round(share * steps))
    return sorted(pause for pause in pauses if 0 < pause < steps)


def _bucket_tokens(corpus: Corpus, evaluation: EvalConfig) -> list[int]:
    valid = corpus.examples("valid").targets
    any_losses = np.zeros(len(valid))  # Only the buckets' sizes are used.
    counts = corpus.vocabulary.counts
    metrics = bucket_metrics(any_losses, valid, counts, buckets=evaluation.buckets)
    return [bucket["tokens"] for bucket in metrics["buckets"]]
