"""Sharing compiled steps between the runs of one process."""

import copy

from pdlm.config import Config
from pdlm.data.corpus import Corpus
from pdlm.training.language_model import LanguageModelTask
from pdlm.training.step import Trainer

_KEPT = 16


class Trainers:
    """Runs that differ only in seed, power or `max_steps` get the same trainer."""

    def __init__(self) -> None:
        self._recent: dict[tuple[str, str], Trainer] = {}

    def get(self, config: Config, corpus: Corpus) -> Trainer:
        static = copy.deepcopy(config)
        static.seed, static.loss.power, static.max_steps = 0, 1.0, None
        key = (repr(static), corpus.checksum)
        trainer = self._recent.pop(key, None) or Trainer(static, LanguageModelTask(static, corpus))
        self._recent = dict([*self._recent.items(), (key, trainer)][-_KEPT:])
        return trainer
