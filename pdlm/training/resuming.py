"""Settling what a config leaves open, and whether it may continue a stored run."""

import copy
import math
from pathlib import Path

from pdlm import parallel
from pdlm.commands import group_of, require_kind
from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.fields import settings
from pdlm.runs.folder import Record

# These cannot change the result. The corpus is compared by its checksum instead.
_FREE = (
    *("checkpoint_minutes", "data.source", "data.encoding", "data.text_field"),
    *("tagger.train", "tagger.valid", "tagger.test", "tagger.encoder"),
)
_EXTENDING = ("epochs", "max_steps")


def settle(config: Config, stored: Config | None) -> Config:
    """`config` with `dtype` and the horizon decided: once, at the run's first launch."""
    config = copy.deepcopy(config)
    if config.dtype == "auto":
        config.dtype = stored.dtype if stored else parallel.native_dtype()
    if config.optimizer.horizon is None:
        config.optimizer.horizon = stored.optimizer.horizon if stored else config.epochs
    return config


def check_continues(config: Config, checksum: str, record: Record, workdir: Path) -> None:
    """Refuses a config that does anything but repeat or extend the stored one."""
    require_kind(record.config, group_of(config), workdir)
    changes = []
    for new, old in zip(settings(config), settings(record.config), strict=True):
        extends = new.name in _EXTENDING and (new.value or math.inf) >= (old.value or math.inf)
        if new.value != old.value and new.name not in _FREE and not extends:
            changes.append(f"{new.name}={new.value} (was {old.value})")
    if changes:
        raise UserError(
            f"{workdir} holds a run with other settings: {', '.join(changes)}. Choose a new "
            f"--workdir, or continue with --config={workdir / 'config.json'}; only epochs and "
            "max_steps may grow."
        )
    if checksum != record.corpus_checksum and config.model.kind == "tagger":
        if (new_encoder := config.tagger.encoder) != (encoder := record.config.tagger.encoder):
            raise UserError(
                f"The run in {workdir} has tagger.encoder={encoder}, not {new_encoder}. Restore "
                "that, or choose a new --workdir."
            )
        raise UserError(
            f"The run in {workdir} was trained on other sentences than those of data.source="
            f"{config.data.source}, or on another tagger.encoder or model.vectors. Restore them, "
            "or choose a new --workdir."
        )
    if checksum != record.corpus_checksum:
        raise UserError(
            f"The text of data.source={config.data.source} is not the text that the run in "
            f"{workdir} was trained on, from {record.config.data.source}. Restore that text, or "
            "choose a new --workdir."
        )
