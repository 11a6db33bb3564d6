"""The perplexities and buckets of a text."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdlm import losses
from pdlm.data import Ids, Vocabulary, split_streams
from pdlm.language import tempering
from pdlm.language.buckets import bucket_metrics
from pdlm.language.readout import Readout
from pdlm.language.scorer import TokenScores
from pdlm.system import parallel, progress_bar
from pdlm.training import Result, Weights


class Measured(NamedTuple):
    """What one pass over a text gives."""

    result: Result  # as in `results.json`, but for the tempered figures
    reading: tempering.Reading


def token_scores(
    readout: Readout, weights: Weights, ids: Ids, name: str, temperature: float = 1.0
) -> TokenScores:
    """Returns the scores of a text's tokens, in order. `name` labels the progress bar."""
    streams = split_streams(ids, readout.config.eval.streams, readout.vocabulary.eos)
    quiet = not parallel.is_primary()
    with progress_bar(
        name, len(ids), unit=" tokens", unit_scale=True, delay=1, disable=quiet
    ) as bar:
        scored = readout(weights, streams, temperature, bar.update)
    return TokenScores(*(np.concatenate(column) for column in zip(*scored, strict=True)))


def measure(
    readout: Readout,
    weights: Weights,
    ids: Ids,
    name: str,
    temperature: float = 1.0,
    buckets: int | tuple[int, ...] | None = None,
) -> Measured:
    """Returns a text's figures. Every token counts once."""
    config, vocabulary = readout.config, readout.vocabulary
    scored = token_scores(readout, weights, ids, name, temperature)
    reading = _reading(scored, temperature)
    counterpart = losses.counterpart_perplexity(
        scored.exact_loss.mean(dtype=float), divergence=config.loss.divergence, power=weights.power
    )
    result = {
        "perplexity": _perplexity(-scored.log_prob.mean(dtype=float)),
        "calibrated_perplexity": _perplexity(reading.cross_entropy),
        "counterpart_perplexity": float(counterpart),
        "accuracy": float(scored.is_top.mean(dtype=float)),
        "bits_per_byte": _bits_per_byte(reading.cross_entropy, ids, vocabulary),
        "tokens": len(ids),
        **bucket_metrics(
            scored.log_prob,
            ids,
            vocabulary.counts,
            buckets=buckets or config.eval.buckets,
            calibrated_log_probs=scored.calibrated_log_prob,
        ),
    }
    return Measured(result, reading)


def figures_of(
    log_probs: np.ndarray, ids: Ids, vocabulary: Vocabulary, buckets: int | tuple[int, ...]
) -> Result:
    """Returns the figures of a model that has one reading, of which only the targets are known."""
    cross_entropy = -log_probs.mean(dtype=float)
    readings = ("perplexity", "calibrated_perplexity", "tempered_perplexity")
    return {
        **dict.fromkeys(readings, _perplexity(cross_entropy)),
        "counterpart_perplexity": None,
        "accuracy": None,
        "bits_per_byte": _bits_per_byte(cross_entropy, ids, vocabulary),
        "tokens": len(ids),
        **bucket_metrics(
            log_probs, ids, vocabulary.counts, buckets=buckets, calibrated_log_probs=log_probs
        ),
    }


def fit_temperature(
    readout: Readout, weights: Weights, valid: Ids, first: tempering.Reading | None = None
) -> tempering.Reading | None:
    """Returns the reading of the validation text at its best temperature, from a `first` one."""
    read = functools.partial(read_at, readout, weights, valid)
    return tempering.fit(first or read(1.0), read)


def read_at(readout: Readout, weights: Weights, ids: Ids, temperature: float) -> tempering.Reading:
    """Returns a text's calibrated loss at a temperature."""
    name = f"at temperature {temperature:.3f}"
    return _reading(token_scores(readout, weights, ids, name, temperature), temperature)


def with_tempered(result: Result, reading: tempering.Reading | None) -> Result:
    """Returns a result with the figures of its text at the fitted temperature, if there is one."""
    return result | {
        "temperature": reading.temperature if reading else None,
        "tempered_perplexity": _perplexity(reading.cross_entropy) if reading else None,
    }


def _reading(scored: TokenScores, temperature: float) -> tempering.Reading:
    columns = (-scored.calibrated_log_prob, scored.slope, scored.curvature)
    return tempering.Reading(temperature, *(float(x.mean(dtype=float)) for x in columns))


def _perplexity(cross_entropy: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(cross_entropy))


def _bits_per_byte(cross_entropy: float, ids: Ids, vocabulary: Vocabulary) -> float | None:
    size = size_in_bytes(ids, vocabulary)
    return float(cross_entropy * len(ids) / math.log(2) / size) if size else None


def size_in_bytes(ids: Ids, vocabulary: Vocabulary) -> int | None:
    """Returns a text's size in UTF-8 with single spaces, or `None` if it has an unknown word."""
    counts = np.bincount(ids, minlength=len(vocabulary))
    if len(counts) > len(vocabulary):
        return None
    counts[vocabulary.eos] = 0
    # A space or a line end follows each word. Only a blank line's end is a byte of its own.
    words = sum(counts[i] * (len(vocabulary.words[i].encode()) + 1) for i in np.flatnonzero(counts))
    ends = ids == vocabulary.eos
    return int(words + ends[0] + np.sum(ends[1:] & ends[:-1]))


def measure_tempered(
    readout: Readout, weights: Weights, ids: Ids, temperatures: Sequence[float]
) -> list[Result]:
    """Returns the raw perplexity and buckets at each temperature."""
    config, vocabulary = readout.config, readout.vocabulary
    streams = split_streams(ids, config.eval.streams, vocabulary.eos)
    columns = np.concatenate(readout.tempered(weights, streams, temperatures)).T
    return [
        {
            "temperature": temperature,
            "perplexity": _perplexity(-column.mean(dtype=float)),
            **bucket_metrics(column, ids, vocabulary.counts, buckets=config.eval.buckets),
        }
        for temperature, column in zip(temperatures, columns, strict=True)
    ]
