"""The log-probability of each of many lines."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pdlm.config import NOT_NEGATIVE, POSITIVE, require
from pdlm.data import Ids, Line, Stream
from pdlm.language.readout import Readout
from pdlm.system import say
from pdlm.training import Result, Weights

# Lines are sorted by length within groups of this many, to spare padding.
_SORTED_LINES = 1024


@dataclasses.dataclass(frozen=True)
class LineScorer:
    """A model, with the options of `LanguageModel.score`."""

    readout: Readout
    weights: Weights
    per_token: bool
    calibrated: bool
    context: Ids
    temperature: float
    unknown_penalty: float | None

    def __post_init__(self) -> None:
        require("temperature", self.temperature, POSITIVE)
        require("unknown_penalty", self.unknown_penalty or 0, NOT_NEGATIVE)

    def __call__(self, lines: Iterator[Line]) -> Iterator[Result]:
        """Yields each line's result. At the end it warns if unknown words decide their order."""
        totals, unknown = [], []
        while group := list(itertools.islice(lines, _SORTED_LINES)):
            for line, values in zip(group, self._log_probs([x.ids for x in group]), strict=True):
                row = self._row(line, values)
                totals.append(row["log_prob"])
                unknown.append(row["unknown_tokens"])
                yield row
        if self.unknown_penalty is None:
            _warn_of_unknown_words(
                np.array(totals), np.array(unknown), len(self.readout.vocabulary)
            )

    def _row(self, line: Line, log_probs: np.ndarray) -> Result:
        is_unknown = line.ids >= len(self.readout.vocabulary)
        log_probs = log_probs - (self.unknown_penalty or 0.0) * is_unknown
        row: Result = {
            "log_prob": float(log_probs.sum(dtype=float)),
            "tokens": len(line.ids),
            "unknown_tokens": int(is_unknown.sum()),
        }
        if self.per_token:
            row |= {"words": line.tokens, "log_probs": log_probs.tolist()}
            row["unknown"] = is_unknown.tolist()
        return row

    def _log_probs(self, lines: Sequence[Ids]) -> list[np.ndarray]:
        order = sorted(range(len(lines)), key=lambda index: len(lines[index]))
        width, eos, found = self.readout.config.eval.streams, self.readout.vocabulary.eos, {}
        for start in range(0, len(order), width):
            indices = order[start : start + width]
            streams = [Stream(eos, np.concatenate([self.context, lines[i]])) for i in indices]
            scored = self.readout(self.weights, streams, self.temperature)
            for index, values in zip(indices, scored, strict=True):
                chosen = values.calibrated_log_prob if self.calibrated else values.log_prob
                found[index] = chosen[len(self.context) :]
        return [found[index] for index in range(len(lines))]


def _warn_of_unknown_words(totals: np.ndarray, unknown: np.ndarray, words: int) -> None:
    """Names two lines that would change places if `<unk>` stood for as many words as are known."""
    penalty = math.log(words)
    order = np.argsort(-totals, kind="stable")
    rises = np.diff((totals - penalty * unknown)[order])
    if not (rises > 0).any():
        return
    higher, lower = order[rises.argmax() :][:2]
    say(
        f"Warning: unknown words decide the ranking. Line {higher + 1} scores above line "
        f"{lower + 1}, but has more of them ({unknown[higher]} against {unknown[lower]}), and each "
        f"gets the whole probability of <unk>. Try --unknown_penalty={penalty:.1f}."
    )
