"""Reading figures from a stored result. There JSON's `null` stands for infinity or no tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pdlm.config import Config
from pdlm.training import monitored

Result = Mapping[str, Any]  # one split's figures, as in `results.json`
MetricsRow = Mapping[str, Any]  # a line of `metrics.jsonl`

# The keys of a result's three perplexities.
RAW = "perplexity"
CALIBRATED = "calibrated_perplexity"
COUNTERPART = "counterpart_perplexity"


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
    return min(map(validation, rows), key=lambda result: monitored(config, dict(result)))
