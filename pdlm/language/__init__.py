"""Language models: their task, and perplexity, buckets, scoring and generation."""

from pdlm.language.buckets import between, bucket_metrics, buckets_of
from pdlm.language.encoded import EncodedCorpus, read_corpus
from pdlm.language.exporting import export
from pdlm.language.kind import LanguageKind
from pdlm.language.kinds import LOG_BILINEAR, LSTM, causal_kind
from pdlm.language.network import CausalNetwork
from pdlm.language.scorer import Scorer
from pdlm.language.trained import (
    LanguageModel,
    ScoredText,
    default_split,
    evaluate,
    load,
    require_causal,
    scored_split,
)
from pdlm.language.training import fit, fit_together, train
from pdlm.language.transformer import TRANSFORMER

__all__ = [
    "LOG_BILINEAR",
    "LSTM",
    "TRANSFORMER",
    "CausalNetwork",
    "EncodedCorpus",
    "LanguageKind",
    "LanguageModel",
    "ScoredText",
    "Scorer",
    "between",
    "bucket_metrics",
    "buckets_of",
    "causal_kind",
    "default_split",
    "evaluate",
    "export",
    "fit",
    "fit_together",
    "load",
    "read_corpus",
    "require_causal",
    "scored_split",
    "train",
]
