"""Reading a config back from a run's or a study's folder."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from pdlm import registry
from pdlm.config.fields import find
from pdlm.config.sections import Config
from pdlm.errors import UserError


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
        if name in registry.FIELDS and value not in registry.names(name)
    }
    if missing:
        raise UserError(
            f"{holder} needs {' and '.join(missing)}, which this pdlm does not have built in. Add "
            "--plugin=FILE with the file that registers it; in Python, import that file first."
        )
