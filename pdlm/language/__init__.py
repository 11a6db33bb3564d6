"""Language models: their task, and perplexity, buckets, scoring and generation."""

from pdlm.language.buckets import between, bucket_metrics
from pdlm.language.kind import LanguageKind
from pdlm.language.kinds import LOG_BILINEAR, LSTM, causal_kind
from pdlm.language.network import CausalNetwork
from pdlm.language.scorer import Scorer
from pdlm.language.trained import LanguageModel, evaluate, load
from pdlm.language.training import fit, fit_together, train

__all__ = [
    "LOG_BILINEAR",
    "LSTM",
    "CausalNetwork",
    "LanguageKind",
    "LanguageModel",
    "Scorer",
    "between",
    "bucket_metrics",
    "causal_kind",
    "evaluate",
    "fit",
    "fit_together",
    "load",
    "train",
]
