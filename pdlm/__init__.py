"""Power divergences for language modelling, in JAX.

The public interface is the names below and the modules `pdlm.losses`, `pdlm.noise`,
`pdlm.optim`, `pdlm.testing`, `pdlm.vectors` and `pdlm.encoders`. They load on first use, so
`import pdlm.losses` stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdlm import encoders, losses, noise, optim, testing, vectors
    from pdlm.config import Config, load_config
    from pdlm.data import EncodedCorpus, Encoding, Tokenizer, read_corpus
    from pdlm.errors import UserError
    from pdlm.kinds import prepare
    from pdlm.language import LanguageModel, bucket_metrics, causal_kind, evaluate, load, train
    from pdlm.models import CausalModel, Tokens
    from pdlm.registry import register
    from pdlm.study.report import report
    from pdlm.study.search import search
    from pdlm.study.sweep import sweep
    from pdlm.training import Kind

__version__ = "0.1.0"

__all__ = [
    "CausalModel",
    "Config",
    "EncodedCorpus",
    "Encoding",
    "Kind",
    "LanguageModel",
    "Tokenizer",
    "Tokens",
    "UserError",
    "bucket_metrics",
    "causal_kind",
    "encoders",
    "evaluate",
    "load",
    "load_config",
    "losses",
    "noise",
    "optim",
    "prepare",
    "read_corpus",
    "register",
    "report",
    "search",
    "sweep",
    "testing",
    "train",
    "vectors",
]

_HOMES = {
    "CausalModel": "models",
    "Config": "config",
    "EncodedCorpus": "data",
    "Encoding": "data",
    "Kind": "training",
    "LanguageModel": "language",
    "Tokenizer": "data",
    "Tokens": "models",
    "UserError": "errors",
    "bucket_metrics": "language",
    "causal_kind": "language",
    "evaluate": "language",
    "load": "language",
    "load_config": "config",
    "prepare": "kinds",
    "read_corpus": "data",
    "register": "registry",
    "report": "study.report",
    "search": "study.search",
    "sweep": "study.sweep",
    "train": "language",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"pdlm.{_HOMES[name]}"), name)
    if name in (*__all__, "config", "presets"):
        return importlib.import_module(f"pdlm.{name}")
    raise AttributeError(f"module 'pdlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
