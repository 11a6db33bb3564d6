"""Power divergences for language modelling, in JAX.

The public interface is the names below and the modules `pdlm.losses`, `pdlm.noise`,
`pdlm.optim`, `pdlm.vectors` and `pdlm.encoders`. They load on first use, so
`import pdlm.losses` stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pdlm import encoders, losses, noise, optim, vectors
    from pdlm.config import Config
    from pdlm.errors import UserError
    from pdlm.evaluation.buckets import bucket_metrics
    from pdlm.evaluation.trained import LanguageModel, evaluate, load
    from pdlm.kinds import prepare
    from pdlm.presets import load_config
    from pdlm.study.report.write import report
    from pdlm.study.search import search
    from pdlm.study.sweep import sweep
    from pdlm.training.run import train

__version__ = "0.1.0"

__all__ = [
    "Config",
    "LanguageModel",
    "UserError",
    "bucket_metrics",
    "encoders",
    "evaluate",
    "load",
    "load_config",
    "losses",
    "noise",
    "optim",
    "prepare",
    "report",
    "search",
    "sweep",
    "train",
    "vectors",
]

_HOMES = {
    "Config": "config",
    "LanguageModel": "evaluation.trained",
    "UserError": "errors",
    "bucket_metrics": "evaluation.buckets",
    "evaluate": "evaluation.trained",
    "load": "evaluation.trained",
    "load_config": "presets",
    "prepare": "kinds",
    "report": "study.report.write",
    "search": "study.search",
    "sweep": "study.sweep",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"pdlm.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"pdlm.{name}")
    raise AttributeError(f"module 'pdlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
