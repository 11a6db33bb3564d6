"""Sharing compiled steps between the runs of one process."""

import copy
import gc

import jax

from pdlm import registry
from pdlm.config import Config, find, settings
from pdlm.data import Corpus
from pdlm.system import compilation
from pdlm.training.kind import task_for
from pdlm.training.step import Trainer

_KEPT = 16
_recent: dict[tuple[object, ...], Trainer] = {}  # the least recently used first


def trainer_for(config: Config, corpus: Corpus) -> Trainer:
    """Returns the same trainer for runs that differ only in seed, power or length."""
    static = compiled_fields(config)
    # A user may replace a part and keep its name, so the records themselves are in the key.
    parts = [registry.find(field, find(config, field).value) for field in registry.FIELDS]
    key = (repr(static), corpus.checksum, *parts)
    if compilation.is_short_of_memory_maps():
        _recent.clear()
        jax.clear_caches()
        gc.collect()
    trainer = _recent.pop(key, None) or Trainer(static, task_for(static, corpus))
    _recent[key] = trainer
    for old in list(_recent)[:-_KEPT]:
        _recent.pop(old, None)
    return trainer


def compiled_fields(config: Config) -> Config:
    """Returns a copy with the default in each field that a compiled step does not depend on."""
    static = copy.deepcopy(config)
    static.optimizer.horizon = config.optimizer.horizon or config.epochs
    for one in settings(static):
        if not one.facts.is_compiled:
            one.assign(one.default)
    return static
