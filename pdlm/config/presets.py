"""Finding a config: a preset by name, a Python file, or a run's `config.json`."""

import contextlib
import importlib
import json
import os
import runpy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pdlm.config.checks import checked
from pdlm.config.fields import find
from pdlm.config.sections import Config, LossConfig, Origin
from pdlm.config.stored import by_dotted_name, from_dict, require_registered
from pdlm.errors import UserError, did_you_mean

PRESETS = (
    *("tiny", "small", "quick", "hour", "ptb", "wt2", "lbl", "skipgram", "cbow", "ppmi_svd"),
    *("elmo", "bert", "words", "characters", "tagger_elmo", "tagger_bert"),
    *("paper_ptb", "paper_wt2", "transformer", "finetune"),
)


def load_config(
    name: str | os.PathLike[str] = "quick", overrides: Mapping[str, object] | None = None
) -> Config:
    """Returns a checked config, which can be changed further before training.

    >>> load_config("ptb", {"loss.divergence": "gamma", "loss.power": 1.1}).loss.power
    1.1

    Args:
        name: A preset such as `quick`, `ptb` or `skipgram`, a Python file whose `get_config()`
            returns a `Config`, or a run folder's `config.json`.
        overrides: Values by dotted field name. Text is parsed as on the command line.
    """
    name = os.fspath(name)
    if name in PRESETS:
        config = importlib.import_module(f"pdlm._presets.{name}").get_config()
        config.origin = Origin(name)
    elif name.endswith((".py", ".json")):
        config = _from_file(Path(name).expanduser())
    else:
        hint = did_you_mean(name, PRESETS, f"Use one of {', '.join(PRESETS)}, or a .py file.")
        raise UserError(f"There is no preset {name!r} for --config. {hint}")
    overrides = overrides or {}
    for name, value in overrides.items():
        field = find(config, name)
        if name == "loss.divergence" and value != field.value and "loss.power" not in overrides:
            config.loss.power = LossConfig.power  # One family's power says nothing of another's.
        field.assign(value)
    if "window" in overrides and "fit_window" not in overrides:
        config.fit_window = False
    config.origin = Origin(config.origin.preset, config.origin.given.union(overrides))
    return checked(config)


@contextlib.contextmanager
def running(path: Path, kind: str) -> Iterator[Callable[[], dict[str, Any]]]:
    """Yields a function that runs a user's file. Any error in the block becomes a `UserError`."""
    if not path.is_file():
        raise UserError(f"The {kind} file {path} does not exist. Check the path given to --{kind}.")
    try:
        yield lambda: runpy.run_path(str(path))
    except UserError as error:
        raise UserError(f"In the {kind} file {path}: {error}") from error
    except Exception as error:  # The file is the user's program: anything can go wrong in it.
        raise UserError(
            f"The {kind} file {path} failed with {type(error).__name__}: {error}"
        ) from error


def _from_file(path: Path) -> Config:
    with running(path, "config") as defined:
        if path.suffix == ".json":
            stored = json.loads(path.read_bytes())
            if "format_version" not in stored or "data" not in stored:
                raise UserError("it is no run folder's config.json. Write a .py config instead.")
            require_registered(by_dotted_name(stored).items(), "it")
            config = from_dict(stored)
            for name in stored.get("decided", ()):  # Another text or family may need another value.
                find(config, name).assign(None)
            config.origin = Origin(given=frozenset(by_dotted_name(stored)))
            return config
        config = defined().get("get_config", lambda: None)()
    if not isinstance(config, Config):
        raise UserError(
            f"The config file {path} must define get_config(), returning a pdlm.Config."
        )
    return config
