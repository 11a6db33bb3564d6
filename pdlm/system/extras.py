"""The libraries of the `bert` extra."""

import importlib
from typing import Any

from pdlm.errors import UserError


def library(name: str) -> Any:
    """The module, or a message on how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"BERT needs the {name} library. Install pdlm with its bert extra: in a clone, "
            "pip install '.[bert]'."
        ) from error
