"""The perplexities and buckets of a text."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pdlm import losses
from pdlm.data import Examples, Ids, Vocabulary
from pdlm.language import tempering
from pdlm.language.buckets import bucket_metrics
from pdlm.language.readout import Readout
from pdlm.language.scorer import TokenScores
from pdlm.objective import as_read
from pdlm.system import parallel, progress_bar
from pdlm.training import Result, Weights


class Measured(NamedTuple):
    """What one pass over a text gives."""

    result: Result  # as in `results.json`, but for the tempered figures
    reading: tempering.Reading


def token_scores(
    readout: Readout, weights: Weights, text: Examples, name: str, temperature: float = 1.0
) -> TokenScores:
    """Returns the scores of a text's targets, in order. `name` labels the progress bar."""
    quiet = not parallel.is_primary()
    with progress_bar(
        name, len(text.ids), unit=" tokens", unit_scale=True, delay=1, disable=quiet
    ) as bar:
        scored = readout(weights, readout.streams_of(text), temperature, bar.update)
    return TokenScores(*(np.concatenate(column)[text.mask] for column in zip(*scored, strict=True)))


def measure(
    readout: Readout,
    weights: Weights,
    text: Examples,
    name: str,
    temperature: float = 1.0,
    buckets: int | tuple[int, ...] | None = None,
) -> Measured:
    """Returns a text's figures. Every token counts once."""
    config, vocabulary = readout.config, readout.vocabulary
    scored = token_scores(readout, weights, text, name, temperature)
    ids = text.targets
    reading = _reading(readout, scored, ids, temperature)
    counterpart = losses.counterpart_perplexity(
        scored.exact_loss.mean(dtype=float),
        divergence=as_read(config).divergence,
        power=weights.power,
    )
    result = {
        "perplexity": _perplexity(-scored.log_prob.mean(dtype=float)),
        "calibrated_perplexity": _perplexity(reading.of_all),
        "known_perplexity": _perplexity(reading.of_known),
        "counterpart_perplexity": float(counterpart),
        "accuracy": float(scored.is_top.mean(dtype=float)),
        "bits_per_byte": _bits_per_byte(reading.of_all, text, vocabulary),
        "tokens": len(ids),
        **bucket_metrics(
            scored.log_prob,
            ids,
            # A published model's training text is not known, so this text stands in for it.
            vocabulary.counts if vocabulary.counts.any() else np.bincount(ids),
            buckets=buckets or config.eval.buckets,
            calibrated_log_probs=scored.calibrated_log_prob,
        ),
    }
    return Measured(result, reading)


def figures_of(
    log_probs: np.ndarray, text: Examples, vocabulary: Vocabulary, buckets: int | tuple[int, ...]
) -> Result:
    """Returns the figures of a model that has one reading, from its targets' scores alone."""
    ids = text.targets
    cross_entropy = -log_probs.mean(dtype=float)
    readings = ("perplexity", "calibrated_perplexity", "tempered_perplexity")
    of_known = _mean(-log_probs, ~vocabulary.is_unknown(ids))
    return {
        **dict.fromkeys(readings, _perplexity(cross_entropy)),
        **dict.fromkeys(("known_perplexity", "tempered_known_perplexity"), _perplexity(of_known)),
        "counterpart_perplexity": None,
        "accuracy": None,
        "bits_per_byte": _bits_per_byte(cross_entropy, text, vocabulary),
        "tokens": len(ids),
        **bucket_metrics(
            log_probs, ids, vocabulary.counts, buckets=buckets, calibrated_log_probs=log_probs
        ),
    }


def fit_temperature(
    readout: Readout, weights: Weights, valid: Examples, first: tempering.Reading | None = None
) -> tempering.Reading | None:
    """Returns the reading of the validation text at its best temperature, from a `first` one."""
    read = functools.partial(read_at, readout, weights, valid)
    return tempering.fit(first or read(1.0), read)


def read_at(
    readout: Readout, weights: Weights, text: Examples, temperature: float
) -> tempering.Reading:
    """Returns a text's calibrated loss at a temperature."""
    name = f"at temperature {temperature:.3f}"
    scored = token_scores(readout, weights, text, name, temperature)
    return _reading(readout, scored, text.targets, temperature)


def with_tempered(result: Result, reading: tempering.Reading | None) -> Result:
    """Returns a result with the figures of its text at the fitted temperature, if there is one."""
    return result | {
        "temperature": reading.temperature if reading else None,
        "tempered_perplexity": _perplexity(reading.of_all) if reading else None,
        "tempered_known_perplexity": _perplexity(reading.of_known) if reading else None,
    }


def _reading(
    readout: Readout, scored: TokenScores, targets: Ids, temperature: float
) -> tempering.Reading:
    is_known = ~readout.vocabulary.is_unknown(targets)
    # An untrained `<unk>` costs so much that it would decide the temperature.
    is_fitted = is_known | (readout.config.monitor != "known")
    loss = -scored.calibrated_log_prob
    return tempering.Reading(
        temperature,
        cross_entropy=_mean(loss, is_fitted),
        slope=_mean(scored.slope, is_fitted),
        curvature=_mean(scored.curvature, is_fitted),
        of_all=float(loss.mean(dtype=float)),
        of_known=_mean(loss, is_known),
        is_ever_wrong=not scored.is_top[is_fitted].all(),
    )


def _mean(values: np.ndarray, where: np.ndarray) -> float:
    return float(values[where].mean(dtype=float)) if where.any() else math.nan


def _perplexity(cross_entropy: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(cross_entropy))


def _bits_per_byte(cross_entropy: float, text: Examples, vocabulary: Vocabulary) -> float | None:
    size = vocabulary.size_in_bytes(text)
    return float(cross_entropy * text.mask.sum() / math.log(2) / size) if size else None


def measure_tempered(
    readout: Readout, weights: Weights, text: Examples, temperatures: Sequence[float]
) -> list[Result]:
    """Returns the raw perplexity and buckets at each temperature."""
    config, vocabulary = readout.config, readout.vocabulary
    values = np.concatenate(readout.tempered(weights, readout.streams_of(text), temperatures))
    columns = values[text.mask].T
    return [
        {
            "temperature": temperature,
            "perplexity": _perplexity(-column.mean(dtype=float)),
            **bucket_metrics(column, text.targets, vocabulary.counts, buckets=config.eval.buckets),
        }
        for temperature, column in zip(temperatures, columns, strict=True)
    ]
