"""Sharing compiled steps between the runs of one process."""

import copy
from collections.abc import Callable
from typing import Any

from pdlm.config import Config
from pdlm.data.corpus import Corpus
from pdlm.training.step import Trainer
from pdlm.training.task import Task

MakeTask = Callable[[Config, Any], Task]  # It takes its own kind of `Corpus`.

_KEPT = 16
_recent: dict[tuple[str, str], Trainer] = {}  # the least recently used first


def trainer_for(config: Config, corpus: Corpus, make_task: MakeTask) -> Trainer:
    """The same trainer for runs that differ only in seed, power or length."""
    static = copy.deepcopy(config)
    static.optimizer.horizon = config.optimizer.horizon or config.epochs
    static.seed, static.loss.power, static.epochs, static.max_steps = 0, 1.0, 1, None
    key = (repr(static), corpus.checksum)
    trainer = _recent.pop(key, None) or Trainer(static, make_task(static, corpus))
    _recent[key] = trainer
    for old in list(_recent)[:-_KEPT]:
        _recent.pop(old, None)
    return trainer
