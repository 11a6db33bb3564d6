"""The runs of a search. None of them scores the test split."""

import copy
import itertools

import numpy as np

from pdlm.errors import Diverged
from pdlm.language import bucket_metrics, fit
from pdlm.study import scores, temperature
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.points import Point
from pdlm.study.scores import Result
from pdlm.system import say
from pdlm.training import corpus_for, task_for

_PAUSES = (1 / 3, 2 / 3)


class Trials:
    """Trains a point as far as it is asked to, unless the folder already has that result."""

    def __init__(self, folder: StudyFolder, plan: Plan) -> None:
        self._folder, self._plan = folder, plan
        config, corpus = plan.base, corpus_for(plan.base)
        task, valid = task_for(config, corpus), corpus.splits["valid"]
        ends = list(itertools.accumulate(task.steps(config.seed, e) for e in range(config.epochs)))
        self.seed, self.steps = config.seed, min(ends[-1], config.max_steps or ends[-1])
        self.pauses = _pauses(self.steps, ends)
        sorted_ = bucket_metrics(
            np.zeros(len(valid)), valid, corpus.vocabulary.counts, buckets=config.eval.buckets
        )
        self.bucket_tokens = [bucket["tokens"] for bucket in sorted_["buckets"]]

    def point(self, family: str, power: float, seed: int) -> Point:
        with self._folder.changing(self._plan) as plan:
            return plan.add([{"loss.divergence": family, "loss.power": power, "seed": seed}])[0]

    def result(self, point: Point, pause: int | None = None) -> Result | None:
        """The best validation up to that step, or to the end. `None` if the run diverged."""
        config, run = self._plan.config(point), self._folder.run(point)
        if pause is None:
            reached = run.find_results(["valid"]) is not None
        else:
            reached = any(row["step"] >= pause for row in run.metrics())
        if not reached:
            if self._folder.failure(point):
                return None
            say(f"Training {point.name} to {f'step {pause}' if pause else 'its end'}.")
            paused = copy.deepcopy(config)
            paused.max_steps = pause or config.max_steps
            try:
                fit(paused, run.path, [] if pause else ["valid"])
            except Diverged as error:
                say(f"The run {point.name} diverged: {error}")
                self._folder.record_failure(point, error)
                return None
        rows = run.metrics()
        so_far = [row for row in rows if pause is None or row["step"] <= pause]
        return scores.best_validation(config, so_far or rows[:1])

    def curve(self, point: Point, result: Result) -> temperature.Curve:
        return temperature.measure_curve(self._folder.run(point), result["step"])


def _pauses(steps: int, ends: list[int]) -> list[int]:
    """Where trials are judged: at an epoch's end if one is near, as it is validated anyway."""
    pauses = set()
    for share in _PAUSES:
        nearest = ends[np.abs(np.array(ends) - share * steps).argmin()]
        pauses.add(nearest if abs(nearest / steps - share) < 0.1 else round(share * steps))
    return sorted(pause for pause in pauses if 0 < pause < steps)
