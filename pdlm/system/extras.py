"""The libraries of the `bert` extra."""

import importlib
from types import ModuleType

from pdlm.errors import UserError


def library(name: str) -> ModuleType:
    """Imports a module of the extra. If it is missing, the error says how to install it."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(
            f"BERT needs the {name} library. Install pdlm with its bert extra: in a clone, "
            "pip install '.[bert]'."
        ) from error
