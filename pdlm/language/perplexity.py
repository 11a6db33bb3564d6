"""The perplexities and buckets of a text."""

from collections.abc import Sequence

import numpy as np

from pdlm import losses
from pdlm.data import Ids, split_streams
from pdlm.language.buckets import bucket_metrics
from pdlm.language.readout import Readout
from pdlm.system import parallel, progress_bar
from pdlm.training import Result, Weights


def measure(
    readout: Readout,
    weights: Weights,
    ids: Ids,
    name: str,
    temperature: float = 1.0,
    buckets: int | tuple[int, ...] | None = None,
) -> Result:
    """Returns a text's figures, as in `results.json`. Every token counts once."""
    config, vocabulary = readout.config, readout.vocabulary
    streams = split_streams(ids, config.eval.streams, vocabulary.eos)
    quiet = not parallel.is_primary()
    with progress_bar(
        name, len(ids), unit=" tokens", unit_scale=True, delay=1, disable=quiet
    ) as bar:
        scored = readout(weights, streams, temperature, bar.update)
    raw, calibrated, exact = (np.concatenate(column) for column in zip(*scored, strict=True))

    counterpart = losses.counterpart_perplexity(
        exact.mean(dtype=float), divergence=config.loss.divergence, power=weights.power
    )
    with np.errstate(over="ignore"):
        return {
            "perplexity": float(np.exp(-raw.mean(dtype=float))),
            "calibrated_perplexity": float(np.exp(-calibrated.mean(dtype=float))),
            "counterpart_perplexity": float(counterpart),
            "tokens": len(ids),
            **bucket_metrics(
                raw,
                ids,
                vocabulary.counts,
                buckets=buckets or config.eval.buckets,
                calibrated_log_probs=calibrated,
            ),
        }


def measure_tempered(
    readout: Readout, weights: Weights, ids: Ids, temperatures: Sequence[float]
) -> list[Result]:
    """Returns the raw perplexity and buckets at each temperature."""
    config, vocabulary = readout.config, readout.vocabulary
    streams = split_streams(ids, config.eval.streams, vocabulary.eos)
    columns = np.concatenate(readout.tempered(weights, streams, temperatures)).T
    with np.errstate(over="ignore"):
        return [
            {
                "temperature": temperature,
                "perplexity": float(np.exp(-column.mean(dtype=float))),
                **bucket_metrics(column, ids, vocabulary.counts, buckets=config.eval.buckets),
            }
            for temperature, column in zip(temperatures, columns, strict=True)
        ]
