"""Reading figures from stored results, and choosing the metric by which runs are compared.

In a stored result, JSON's `null` stands for infinity, or for a bucket without tokens.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdlm.config import ANSWER_METRICS, PASS_AT, Config, require_answers
from pdlm.errors import UserError
from pdlm.objective import lacks_calibration
from pdlm.runs import GREEDY, AnswerScores, RunFolder, answer_figure
from pdlm.study.statistics import Estimate
from pdlm.training import Figure, Kind, monitored_loss, resuming

Result = Mapping[str, Any]  # one split's figures, as in `results.json`
MetricsRow = Mapping[str, Any]  # a line of `metrics.jsonl`

# The keys of a result's three perplexities.
RAW = "perplexity"
CALIBRATED = "calibrated_perplexity"
COUNTERPART = "counterpart_perplexity"
_TEMPERED_KNOWN = "tempered_known_perplexity"

# The values of `--metric`. The first stands for a kind's own figure, which may be an accuracy.
PERPLEXITY = "perplexity"
OTHER = "other"
METRICS = (PERPLEXITY, *ANSWER_METRICS, OTHER)
_OTHER_AS_READ = "other_perplexity"
_OTHER_TEMPERED = "other_tempered_perplexity"
_ANSWERS = Figure(
    "answers",
    lambda share: 1 - share,
    can_calibrate=False,
    describe_change=lambda wrong: f"{0 - 100 * wrong:+.1f} points",
    digits=3,
)

SHARE_LEFT = 1 / 3  # A gain is explained if less than this share of it remains.
NEGLIGIBLE = 1e-4  # of a loss; two fits of a temperature can differ by a part of that
# The weights of the terms that any objective may add to its loss.
TERMS = ("loss.label_smoothing", "loss.anchor")
# What a user would tune for any objective. A baseline should get as much of it as its rivals.
TUNING = ("optimizer.learning_rate", "model.output_scale", "optimizer.moment_floor", *TERMS)
UNTRAINED_UNK = "The held-out text has unknown words, and <unk> was not trained"


def perplexity(result: Result, kind: str = RAW) -> float:
    """Returns one of a result's three perplexities."""
    return math.inf if result[kind] is None else result[kind]


def overall(result: Result, kind: str = RAW) -> float:
    """Returns the cross-entropy of all tokens, in nats."""
    return math.log(perplexity(result, kind))


def bucket(result: Result, index: int, kind: str = RAW) -> float:
    """Returns a bucket's cross-entropy, or NaN if the bucket is empty."""
    row = result["buckets"][index]
    value = row["cross_entropy" if kind == RAW else "calibrated_cross_entropy"]
    if value is not None:
        return value
    return math.inf if row["tokens"] else math.nan


def known_perplexity(result: Result, kind: str = RAW) -> float:
    """Returns the raw or calibrated perplexity of the words that the vocabulary has."""
    filled = filled_buckets(result)
    losses = [bucket(result, index, kind) for index in filled]
    tokens = [result["buckets"][index]["tokens"] for index in filled]
    with np.errstate(over="ignore"):
        return float(np.exp(np.average(losses, weights=tokens)))


def filled_buckets(result: Result) -> list[int]:
    """Returns the indices of the buckets that have tokens, from frequent words to rare ones."""
    return [index for index, row in enumerate(result["buckets"]) if row["tokens"]]


def validation(row: MetricsRow) -> Result:
    """Returns the validation result that a row of `metrics.jsonl` holds."""
    valid = {
        key.removeprefix("valid_"): value for key, value in row.items() if key.startswith("valid_")
    }
    return valid | {"step": row["step"]}


def best_validation(config: Config, rows: Sequence[MetricsRow]) -> Result:
    """Returns the validation result of the checkpoint that a run keeps as its best."""
    if config.monitor == "last":
        return validation(rows[-1])
    return min(map(validation, rows), key=lambda result: monitored_loss(config, dict(result)))


def has_untrained_unk(run: RunFolder) -> bool:
    """Returns whether a run is scored on `<unk>`, though training hardly had that as a target.

    Its loss on unknown words then shows only how far the optimiser let an unused row drift.
    """
    record = run.find_record()
    if record is None or record.config.data.word_dropout or not _has_loss(record.config):
        return False
    has_unknown = any(record.corpus.get("unknown", {}).values())  # This spares reading the words.
    return has_unknown and resuming.lacks_unk(record.corpus, run.vocabulary())


def needs_temperature(config: Config) -> bool:
    """Returns whether a run's loss says nothing of it until a temperature is fitted."""
    return _has_loss(config) and lacks_calibration(config)


def _has_loss(config: Config) -> bool:
    """Returns whether a run's figure is a loss on the words of a text, and not an accuracy."""
    figure = Kind.of(config).figure
    return figure is not None and figure.can_calibrate


def comparison_key(config: Config, checksum: str) -> str:
    """Returns a key that runs share only if their figures can be compared.

    A loss is of one text in one vocabulary, which the corpus's `checksum` covers. An accuracy is
    of one treebank, however its words are read. Answers are of one way of asking and checking.
    """
    if not _has_loss(config):
        return config.data.source
    if not config.answers.checker and not config.eval.other:
        return checksum
    return hashlib.sha256(ascii([checksum, config.answers, config.eval.other]).encode()).hexdigest()


def metric_name(config: Config, asked: str | None = None) -> str:
    """Returns the metric that was asked for, or else the default. Refuses one that runs lack."""
    if asked is None:
        return "greedy" if config.answers.checker else PERPLEXITY
    if asked not in METRICS:
        raise UserError(f"--metric={asked} is unknown. Choose one of {', '.join(METRICS)}.")
    if asked == OTHER and config.eval.other is None:
        raise UserError(
            "--metric=other is the perplexity of eval.other, which is not set. Train with "
            "--config.eval.other=FILE, or choose another metric."
        )
    if asked in ANSWER_METRICS:
        require_answers(config.answers, asked, f"--metric={asked}")
    return asked


def is_only_temperature(at_one: Estimate, tuned: Estimate) -> bool:
    """Returns whether a lead at temperature 1 is gone once each side has its own temperature.

    Both are the leader's loss minus the other's. A lead that shrinks, but stays clear, is not gone.
    Nor is one that the interval of `tuned` is too wide to rule out.
    """

    def is_lead(difference: Estimate) -> bool:
        return difference.is_significant and difference.mean < -NEGLIGIBLE

    is_small = tuned.mean > SHARE_LEFT * at_one.mean
    has_shrunk = tuned.mean - tuned.margin > at_one.mean
    return is_lead(at_one) and not is_lead(tuned) and is_small and has_shrunk


class Metric(NamedTuple):
    """A figure by which runs are compared, such as the tempered perplexity of known words."""

    figure: Figure
    key: str  # in a result, where it is of all words
    known_only: bool = False  # whether unknown words are left out
    doubt: str = ""  # why it can name no winner, if it cannot
    at_one: bool = False  # whether a pass@k is read at temperature 1, and not at its best

    @classmethod
    def untempered(
        cls, config: Config, untrained_unk: bool = False, name: str = PERPLEXITY
    ) -> "Metric":
        """Returns a metric's figure at temperature 1. That of greedy is pass@1.

        Every validation has that of `PERPLEXITY`, and only a final result has the others.
        """
        if name in ANSWER_METRICS:
            return cls(_ANSWERS, f"pass@{PASS_AT.get(name, 1)}", at_one=True)
        figure = Kind.of(config).figure
        assert figure, "only a run that holds text out has results to compare"
        if name == OTHER:
            return cls(figure, _OTHER_AS_READ)
        key = figure.key("raw" if config.monitor == "raw" else "calibrated")
        if untrained_unk and not figure.can_skip_unknown:
            return cls(figure, key, doubt=f"{UNTRAINED_UNK}. Set data.word_dropout=true.")
        return cls(figure, key, known_only=untrained_unk)

    @classmethod
    def fair(
        cls,
        config: Config,
        results: Iterable[Result] = (),
        untrained_unk: bool = False,
        name: str = PERPLEXITY,
    ) -> "Metric":
        """Returns the figure of a verdict on these results.

        Args:
            config: That of any of the runs.
            results: Their results. The figure is tempered only if all of them have that.
            untrained_unk: Whether `has_untrained_unk` holds for any of the runs.
            name: One of `METRICS`, from `metric_name`.
        """
        if name in ANSWER_METRICS:
            return cls(_ANSWERS, name)
        untempered = cls.untempered(config, untrained_unk, name)
        if name == OTHER:
            return untempered._replace(key=_OTHER_TEMPERED)
        if not untempered.figure.can_temper:
            return untempered
        tempered = untempered._replace(key=f"tempered_{untempered.figure.name}")
        stored_key = _TEMPERED_KNOWN if untrained_unk else tempered.key
        if all(stored_key in result for result in results):
            return tempered
        return untempered._replace(
            doubt=f"Some runs have no {tempered.name}, so a temperature may explain a difference. "
            "Train them again in a new --workdir."
        )

    @property
    def is_tempered(self) -> bool:
        """Whether no choice of a temperature could improve it."""
        return not self.at_one if self.is_of_answers else "tempered_" in self.key

    @property
    def is_of_answers(self) -> bool:
        return self.key in ANSWER_METRICS

    @property
    def tries(self) -> int:
        """The k of a figure of answers, which is 1 for greedy."""
        return PASS_AT.get(self.key, 1)

    @property
    def name(self) -> str:
        if self.key == "greedy":
            return "greedy accuracy"
        if self.is_of_answers:
            return f"{self.key} at temperature 1" if self.at_one else f"tuned {self.key}"
        if self.key in (_OTHER_AS_READ, _OTHER_TEMPERED):
            return f"{self.key.removeprefix('other_').replace('_', ' ')} of the other text"
        words = self.key.replace("cross_entropy", "cross-entropy").replace("_", " ")
        if self.figure.can_calibrate and self.key == self.figure.name:
            words = f"raw {words}"
        return f"{words} of known words" if self.known_only else words

    def can_judge(self, config: Config) -> bool:
        """Returns whether this figure says how good such a run is."""
        return self.is_tempered or self.is_of_answers or not needs_temperature(config)

    def is_in(self, result: Result) -> bool:
        """Returns whether a result has this figure. A validation during training may not."""
        return self.key in (result.get("answers", {}) if self.is_of_answers else result)

    def value(self, result: Result) -> float:
        """Returns the figure. JSON has `null` for infinity."""
        if self.at_one:
            return result["answers"][self.key]["at_1"]
        if self.is_of_answers:
            return answer_figure(result["answers"], self.key)
        if self.known_only and not self.is_tempered:
            return known_perplexity(result, self.key)
        value = result[_TEMPERED_KNOWN if self.known_only else self.key]
        return math.inf if value is None else value

    def loss(self, result: Result) -> float:
        """Returns the figure as a number of which less is better."""
        value = self.value(result)
        return value if value == math.inf else self.figure.to_loss(value)

    def temperature(self, valid: AnswerScores) -> float:
        """Returns the temperature at which a model with these answers on validation is read."""
        if self.key == "greedy":
            return GREEDY
        return 1.0 if self.at_one else valid.best_temperature(self.tries)

    def prompt_losses(self, answers: Mapping[str, AnswerScores], split: str) -> np.ndarray:
        """Returns each prompt's `loss`, from a model's answers to `split` and to "valid"."""
        return 1 - answers[split].per_prompt(self.tries, self.temperature(answers["valid"]))

    def amount(self, difference: Estimate) -> str:
        """Returns a difference of losses as a change of the figure, with any interval."""
        describe = self.figure.describe_change
        mean = difference.mean
        if not math.isfinite(difference.margin):
            return describe(mean)
        ends = [mean - difference.margin, mean + difference.margin]
        if self.is_of_answers:  # Two shares differ by 1 at most.
            ends = np.clip(ends, -1, 1).tolist()
        more_is_better = self.figure.to_loss(1) < self.figure.to_loss(0.5)
        if more_is_better:
            ends.reverse()
        low, high = (describe(end).removesuffix(" points") for end in ends)
        return f"{describe(mean)} (95% interval {low} to {high})"
