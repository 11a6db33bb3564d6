"""The checksums of the models that a run takes its first weights or its targets from.

They let such a model move, and keep another from taking its place.
"""

import zlib
from pathlib import Path

import jax
import numpy as np

from pdlm.config import Config, find
from pdlm.errors import UserError
from pdlm.models import Params
from pdlm.training.kind import Kind

TEACHER = "distill.teacher"
_FIELDS = ("init_from", TEACHER)


def checksum_of(params: Params) -> int:
    """Returns the CRC-32 of a model's weights."""
    checksum = 0
    for array in jax.tree.leaves(params):
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def source_checksums(config: Config) -> dict[str, str]:
    """Returns the checksum of each model that a config names, by its field."""
    return {field: _checksum(config, field) for field in _FIELDS if find(config, field).value}


def check_sources(config: Config, stored: Config, checksums: dict[str, str], holder: str) -> None:
    """Refuses other models than those that `stored` named when they had these checksums.

    `holder` names what began with them, such as "the run in runs/tuned".
    """
    for field in _FIELDS:
        name = find(config, field).value
        stored_name = find(stored, field).value
        if name == stored_name:
            # A model that is gone is not needed, and one on the hub is not worth a download.
            is_at_hand = name is not None and Path(name).is_absolute() and Path(name).exists()
            if not (is_at_hand and field in checksums):
                continue
        elif name is None or field not in checksums:
            raise UserError(
                f"{field}={name} is not what {holder} began with, which is {stored_name}. Give "
                "that, or choose a new --workdir."
            )
        if _checksum(config, field) != checksums[field]:
            raise UserError(
                f"The weights of {field}={name} have changed, or are not those that {holder} began "
                "with. Restore them, or choose a new --workdir."
            )


def _checksum(config: Config, field: str) -> str:
    read_params = Kind.of(config).source_params
    assert read_params, "only a kind that can inherit may name a model"
    return str(checksum_of(read_params(find(config, field).value, field)))
