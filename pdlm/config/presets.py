"""Loading a config: from a preset, a Python file, or the JSON that a run or a study stores."""

import contextlib
import dataclasses
import importlib
import json
import os
import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pdlm import registry
from pdlm.config.checks import checked_copy
from pdlm.config.fields import NotGiven, find
from pdlm.config.sections import Config, Origin
from pdlm.errors import UserError, did_you_mean

PRESETS = (
    *("tiny", "small", "quick", "hour", "ptb", "wt2", "lbl", "skipgram", "cbow", "ppmi_svd"),
    *("elmo", "bert", "words", "characters", "tagger_elmo", "tagger_bert"),
    *("paper_ptb", "paper_wt2", "transformer", "finetune", "lora", "paths"),
)
_LORA_RATE_FACTOR = 10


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
    for dotted_name, value in overrides.items():
        field = find(config, dotted_name)
        if dotted_name == "loss.divergence" and value != field.value:
            for power in ("loss.power", "loss.second_power"):
                if power not in overrides:  # One family's powers say nothing of another's.
                    find(config, power).assign(find(config, power).default)
        field.assign(value)
    if "window" in overrides and "fit_window" not in overrides:
        config.fit_window = False
    config.origin = Origin(config.origin.preset, config.origin.given.union(overrides))
    raise_rate_for_lora(config)
    return checked_copy(config)


def raise_rate_for_lora(config: Config) -> None:
    """Raises a rate that a preset meant for all weights, since an adapter barely moves at it."""
    optimizer = config.optimizer
    if config.lora.rank and isinstance(optimizer.learning_rate, NotGiven):
        optimizer.learning_rate *= _LORA_RATE_FACTOR


@contextlib.contextmanager
def user_file(path: Path, kind: str) -> Iterator[Callable[[], dict[str, Any]]]:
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
    with user_file(path, "config") as run_file:
        if path.suffix == ".json":
            return _from_run(json.loads(path.read_bytes()))
        get_config = run_file().get("get_config")
        config = get_config() if get_config else None
    if not isinstance(config, Config):
        raise UserError(
            f"The config file {path} must define get_config(), returning a pdlm.Config."
        )
    return config


def _from_run(stored: Mapping[str, Any]) -> Config:
    """Returns the config of a run's `config.json`, to continue that run or to start another."""
    if "format_version" not in stored or "data" not in stored:
        raise UserError("it is no run folder's config.json. Write a .py config instead.")
    require_registered(by_dotted_name(stored).items(), "it")
    config = from_dict(stored)
    for name in stored.get("decided", ()):  # Another text or family may need another value.
        find(config, name).assign(None)
    config.origin = Origin(given=frozenset(by_dotted_name(stored)))
    return config


def from_dict(stored: Mapping[str, Any]) -> Config:
    """Returns the config that `dataclasses.asdict` gave. Other top-level keys are ignored."""
    config = Config()
    for name, value in by_dotted_name(stored).items():
        find(config, name).assign(value)
    return config


def by_dotted_name(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of a stored config by their fields' dotted names."""
    values: dict[str, Any] = {}
    for top in dataclasses.fields(Config):
        value = stored.get(top.name)
        if isinstance(value, Mapping):
            values |= {f"{top.name}.{name}": inner for name, inner in value.items()}
        elif top.name in stored:
            values[top.name] = value
    return values


def require_registered(fields: Iterable[tuple[str, object]], holder: object) -> None:
    """Refuses stored fields that name a part which only a plug-in can register.

    Args:
        fields: Pairs of a dotted name and a value.
        holder: The folder or file that stores them.
    """
    missing = {
        f"{name}={value}": None
        for name, value in fields
        if name in registry.FIELDS and value not in (None, *registry.names(name))
    }
    if missing:
        raise UserError(
            f"{holder} needs {' and '.join(missing)}, which this pdlm does not have built in. Add "
            "--plugin=FILE with the file that registers it; in Python, import that file first."
        )
