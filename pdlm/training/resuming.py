"""Settling what a config leaves open, and whether it may continue a stored run."""

import copy
import math
from pathlib import Path

from pdlm.config import Config, Setting, find, settings
from pdlm.errors import UserError
from pdlm.runs import Record
from pdlm.system import parallel
from pdlm.training.kind import Kind


def settle(config: Config, stored: Config | None) -> Config:
    """Returns `config` with `dtype` and the horizon decided. The first launch decides them."""
    config = copy.deepcopy(config)
    if config.dtype == "auto":
        config.dtype = stored.dtype if stored else parallel.native_dtype()
    if config.optimizer.horizon is None:
        config.optimizer.horizon = stored.optimizer.horizon if stored else config.epochs
    return config


def check_continues(config: Config, checksum: str, record: Record, workdir: Path) -> None:
    """Refuses a config that does anything but repeat or extend the stored one."""
    kind = Kind.of(config)
    type(kind).of(record.config, workdir)  # A run of another command has a message of its own.
    changes = [
        f"{new.name}={new.value} (was {old.value})"
        for new, old in zip(settings(config), settings(record.config), strict=True)
        if not _may_follow(new, old)
    ]
    if changes:
        raise UserError(
            f"{workdir} holds a run with other settings: {', '.join(changes)}. Choose a new "
            f"--workdir, or continue with --config={workdir / 'config.json'}; only epochs, "
            "max_steps and early_stopping may grow."
        )
    if checksum == record.corpus_checksum:
        return
    pairs = [(find(config, name), find(record.config, name)) for name in kind.inputs]
    moved = [
        f"{old.name}={old.value}, not {new.value}" for new, old in pairs if new.value != old.value
    ]
    cause = f"it has {'; '.join(moved)}" if moved else f"{kind.describe_inputs(config)} has changed"
    raise UserError(
        f"The run in {workdir} was trained on other data: {cause}. Restore that data, or choose a "
        "new --workdir."
    )


def raises_a_limit(config: Config, stored: Config) -> bool:
    """Returns whether a config that continues the stored one lets the run go on for longer."""
    pairs = zip(settings(config), settings(stored), strict=True)
    return any(new.facts.on_resume == "grow" and new.value != old.value for new, old in pairs)


def _may_follow(new: Setting, old: Setting) -> bool:
    if new.facts.on_resume == "grow":
        return (new.value or math.inf) >= (old.value or math.inf)  # `None` is no limit.
    return new.facts.on_resume == "free" or new.value == old.value
