"""Figures from a stored result, in which JSON's `null` stands for infinity or for no tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pdlm.config import Config
from pdlm.training import monitored_key

Result = Mapping[str, Any]

RAW, CALIBRATED, COUNTERPART = "perplexity", "calibrated_perplexity", "counterpart_perplexity"


def perplexity(result: Result, kind: str = RAW) -> float:
    return math.inf if result[kind] is None else result[kind]


def overall(result: Result, kind: str = RAW) -> float:
    """The cross-entropy of all tokens, in nats."""
    return math.log(perplexity(result, kind))


def bucket(result: Result, index: int, kind: str = RAW) -> float:
    """A bucket's cross-entropy; NaN if it is empty."""
    row = result["buckets"][index]
    value = row["cross_entropy" if kind == RAW else "calibrated_cross_entropy"]
    return value if value is not None else math.inf if row["tokens"] else math.nan


def filled(result: Result) -> list[int]:
    """The buckets that have tokens, the most frequent words' first."""
    return [index for index, row in enumerate(result["buckets"]) if row["tokens"]]


def validation(row: Mapping[str, Any]) -> Result:
    """The result within a row of `metrics.jsonl`."""
    valid = {key.removeprefix("valid_"): x for key, x in row.items() if key.startswith("valid_")}
    return valid | {"step": row["step"]}


def best_validation(config: Config, rows: Sequence[Mapping[str, Any]]) -> Result:
    """The result of the checkpoint that a run keeps as its best."""
    return min(map(validation, rows), key=lambda result: perplexity(result, monitored_key(config)))
