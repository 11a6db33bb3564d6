"""Finding a config: a preset by name, a Python file, or a run's `config.json`."""

import importlib
import json
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pdlm.config import Config, checked, from_dict
from pdlm.errors import UserError, did_you_mean
from pdlm.fields import find

PRESETS = ("tiny", "quick", "hour", "ptb", "wt2")


def load_config(
    name: str | os.PathLike[str] = "quick", overrides: Mapping[str, Any] | None = None
) -> Config:
    """A checked config, which can be changed further before training.

    >>> load_config("ptb", {"loss.divergence": "gamma", "loss.power": 1.1}).loss.power
    1.1

    Args:
        name: A preset (`tiny`, `quick`, `hour`, `ptb`, `wt2`), a Python file whose
            `get_config()` returns a `Config`, or a run folder's `config.json`.
        overrides: Values by dotted field name. Text is parsed as on the command line.
    """
    name = os.fspath(name)
    if name in PRESETS:
        config = importlib.import_module(f"pdlm._presets.{name}").get_config()
    elif name.endswith((".py", ".json")):
        config = _from_file(Path(name).expanduser())
    else:
        hint = did_you_mean(name, PRESETS, f"Use one of {', '.join(PRESETS)}, or a .py file.")
        raise UserError(f"There is no preset {name!r} for --config. {hint}")
    for field, value in (overrides or {}).items():
        find(config, field).assign(value)
    return checked(config)


def _from_file(path: Path) -> Config:
    if not path.is_file():
        raise UserError(f"The config file {path} does not exist. Check the path given to --config.")
    try:
        if path.suffix == ".json":
            stored = json.loads(path.read_bytes())
            if "format_version" not in stored:
                raise UserError("it is no run folder's config.json. Write a .py config instead.")
            return from_dict(stored)
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except UserError as error:
        raise UserError(f"In the config file {path}: {error}") from error
    except Exception as error:  # The file is the user's program: anything can go wrong in it.
        raise UserError(
            f"The config file {path} failed with {type(error).__name__}: {error}"
        ) from error
    if not isinstance(config, Config):
        raise UserError(
            f"The config file {path} must define get_config(), returning a pdlm.Config."
        )
    return config
