"""The figure by which objectives are compared: tempered, where a kind of model has that."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from pdlm.config import Config
from pdlm.study.scores import Result
from pdlm.study.statistics import Estimate
from pdlm.training import Figure, Kind, monitored_key

SHARE_LEFT = 1 / 3  # A gain is explained if less than this share of it remains.
NEGLIGIBLE = 1e-4  # of a loss; two fits of a temperature can differ by a part of that
# What a user would tune for any objective. A baseline should get as much of it as its rivals.
TUNING = (
    "optimizer.learning_rate",
    "model.output_scale",
    "optimizer.moment_floor",
    "loss.label_smoothing",
)


class Yardstick(NamedTuple):
    """One figure of a result."""

    figure: Figure
    key: str

    @classmethod
    def monitored(cls, config: Config) -> "Yardstick":
        """Returns the figure that picks a run's best checkpoint."""
        figure = Kind.of(config).figure
        assert figure, "only a run that holds text out has results to compare"
        return cls(figure, monitored_key(config))

    @classmethod
    def fair(cls, config: Config, results: Iterable[Result] = ()) -> "Yardstick":
        """Returns the tempered figure if the kind and all these results have it."""
        monitored = cls.monitored(config)
        key = f"tempered_{monitored.figure.name}"
        is_known = monitored.figure.can_temper and all(key in result for result in results)
        return monitored._replace(key=key) if is_known else monitored

    @property
    def name(self) -> str:
        is_raw = self.figure.can_calibrate and self.key == self.figure.name
        words = self.key.replace("cross_entropy", "cross-entropy").replace("_", " ")
        return f"raw {words}" if is_raw else words

    def value(self, result: Result) -> float:
        """Returns the figure. JSON has `null` for infinity."""
        return math.inf if result[self.key] is None else result[self.key]

    def loss(self, result: Result) -> float:
        """Returns the figure as a number of which less is better."""
        return math.inf if result[self.key] is None else self.figure.to_loss(result[self.key])

    def amount(self, difference: Estimate) -> str:
        """Returns a difference of losses as a change of the figure, with any interval."""
        describe, mean = self.figure.describe_change, difference.mean
        if not math.isfinite(difference.margin):
            return describe(mean)
        ends = [mean - difference.margin, mean + difference.margin]
        low, high = reversed(ends) if self.figure.to_loss(1) < self.figure.to_loss(0.5) else ends
        return f"{describe(mean)} (95% interval {describe(low)} to {describe(high)})"
