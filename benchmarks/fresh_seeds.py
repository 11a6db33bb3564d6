"""A sweep's runs and answers on the seeds that did not tune, by objective."""

import collections
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pdlm.runs import AnswerScores, answers_file, read_answers
from pdlm.study.plan import JsonObject
from pdlm.study.points import RATE, Fields
from pdlm.study.statistics import Estimate, over_prompts_and_seeds

TUNING_SEED = 0
_NOT_OF_THE_OBJECTIVE = ("seed", RATE)


class Scores(NamedTuple):
    """An objective's scores in points, each `[seeds, prompts]`."""

    valid_greedy: np.ndarray  # The others are on the test split.
    greedy: np.ndarray
    at_one: np.ndarray  # pass@1 at temperature 1
    coverage: np.ndarray  # pass@k for the largest k, at the temperature that validation chose

    @classmethod
    def of(cls, runs: Iterable[Path], is_start: bool = False) -> "Scores":
        """Reads some runs' answers, or those of the model that they began with."""
        by_seed = [_per_prompt(run, is_start) for run in runs]
        return cls(*(100 * np.stack(figure) for figure in zip(*by_seed, strict=True)))

    @classmethod
    def mean_of(cls, objectives: Iterable["Scores"]) -> "Scores":
        """Averages some objectives, on each seed and prompt."""
        return cls(*(np.mean(figure, axis=0) for figure in zip(*objectives, strict=True)))

    def minus(self, other: "Scores", figure: str) -> Estimate:
        found = over_prompts_and_seeds((getattr(self, figure) - getattr(other, figure)) / 100)
        return Estimate(100 * found.mean, 100 * found.spread, 100 * found.margin, found.count)


class Objective(NamedTuple):
    """The fresh seeds of one objective."""

    rate: float | None  # if it is not the preset's
    runs: list[Path]


def _per_prompt(run: Path, is_start: bool) -> list[np.ndarray]:
    valid = AnswerScores.of(read_answers(answers_file(run, "valid", is_start)))
    test = AnswerScores.of(read_answers(answers_file(run, "test", is_start)))
    samples = test.scores[1.0].shape[1]
    return [
        valid.per_prompt(1, 0.0),
        test.per_prompt(1, 0.0),
        test.per_prompt(1, 1.0),
        test.per_prompt(samples, valid.best_temperature(samples)),
    ]


def fresh_objectives(workdir: Path, outcomes: Iterable[JsonObject]) -> dict[str, Objective]:
    """Groups what `pdlm.sweep` returns by objective, in the order of the seeds."""
    grouped = collections.defaultdict(list)
    for outcome in sorted(outcomes, key=_seed):
        if _seed(outcome) != TUNING_SEED:
            grouped[label(outcome["fields"])].append(outcome)
    objectives = {}
    for name, own in grouped.items():
        if any(outcome["status"] != "finished" for outcome in own):
            raise RuntimeError(f"A fresh seed of {name} has not finished, in {workdir}.")
        if len({outcome["fields"].get(RATE) for outcome in own}) > 1:
            raise RuntimeError(f"{workdir} has fresh seeds of {name} at several rates.")
        runs = [workdir / "runs" / outcome["name"] for outcome in own]
        objectives[name] = Objective(own[0]["fields"].get(RATE), runs)
    return objectives


def label(fields: Fields) -> str:
    """Returns the objective of a point, from the fields in which it differs from plain kl.

    >>> label({"loss.divergence": "gce", "loss.power": 0.0, "loss.anchor": 0.05, "seed": 3})
    'gce 0, anchor 0.05'
    >>> label({"loss.estimator": "blackout"})
    'kl, estimator blackout'
    """
    rest = {name: value for name, value in fields.items() if name not in _NOT_OF_THE_OBJECTIVE}
    family = rest.pop("loss.divergence", "kl")
    power = f" {_short(rest.pop('loss.power'))}" if "loss.power" in rest else ""
    others = [f"{name.partition('.')[2]} {_short(value)}" for name, value in sorted(rest.items())]
    return ", ".join([f"{family}{power}", *others])


def _short(value: object) -> str:
    return str(value).removesuffix(".0")


def challengers(scores: Mapping[str, Scores]) -> dict[str, Scores]:
    return {name: own for name, own in scores.items() if name not in ("kl", "start")}


def best_on_validation(scores: Mapping[str, Scores]) -> str:
    return max(scores, key=lambda name: scores[name].valid_greedy.mean())


def with_margin(difference: Estimate) -> str:
    """Returns a difference with its 95% interval, in bold if that leaves out 0."""
    text = f"{difference.mean:+.1f} ± {difference.margin:.1f}".replace("-", "−")
    return f"**{text}**" if difference.is_significant else text


def _seed(outcome: JsonObject) -> int:
    return outcome["fields"].get("seed", TUNING_SEED)
