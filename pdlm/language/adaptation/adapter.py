"""Tuning a method of adapting on validation, and measuring a text with it."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from pdlm.data import Examples
from pdlm.errors import UserError
from pdlm.language.adaptation import dynamic
from pdlm.language.adaptation.cache import Cache
from pdlm.language.adaptation.dynamic import Dynamic, Learner
from pdlm.language.adaptation.settings import METHODS, Settings, SettingsFile
from pdlm.language.adaptation.stream import PASSAGE, Passage, Reader
from pdlm.language.run_text import RunText
from pdlm.system import progress_bar, say

# Tuning reads at most so many tokens from the start of validation. Each trial of dynamic
# evaluation is a pass of its own.
_CACHE_TOKENS, _DYNAMIC_TOKENS = 131_072, 32_768
_HOPELESS_NATS = 700  # The perplexity of such a token hardly fits in a float.
_NO_CORPUS = (
    "--adapt tunes on the run's corpus, and dynamic evaluation always needs it. Restore it."
)


class Adapter:
    """Reads texts with a run's checkpoint, which adapts to each. It changes no stored weight."""

    def __init__(self, run: RunText) -> None:
        self._run, self._step = run, run.step
        self._file = SettingsFile(run.folder.path)
        # Each holds compiled programs for one temperature.
        self._readers: dict[float, Reader] = {}
        self._learners: dict[float, Learner] = {}

    def measure(self, text: Examples, method: str, name: str) -> tuple[np.ndarray, Settings]:
        """Returns `log_probs` under a method's own settings, and those settings."""
        settings = self._settings(method)
        log_probs = self.log_probs(text, settings, name)
        is_sound = log_probs > -_HOPELESS_NATS  # false for NaN too
        if settings.dynamic and not is_sound.all():
            raise UserError(
                f"Dynamic evaluation diverged at token {is_sound.argmin() + 1:,}. "
                f"Lower step_size={settings.dynamic.step_size:g} in {self._file.path}, or use "
                "--adapt=cache."
            )
        return log_probs, settings

    def log_probs(self, text: Examples, settings: Settings, name: str) -> np.ndarray:
        """Returns each target's log-probability, given all before it. `name` labels the bar."""
        passages = self._passages(text, settings, name)
        parts: Iterable[np.ndarray]
        if settings.cache:
            parts = settings.cache.log_probs(passages)
        else:
            parts = (np.asarray(passage.log_probs) for passage in passages)
        return np.concatenate(list(parts), dtype=float)[: len(text.ids)][text.mask]

    def _settings(self, method: str) -> Settings:
        """Returns the stored settings of a method, or else tunes and stores them."""
        stored = self._file.read().get(method)
        if stored and stored.step == self._step:
            return stored
        tuned = self._tuned(method)
        self._file.add(method, tuned)
        return tuned

    def _tuned(self, method: str) -> Settings:
        valid, temperature = self._run.split("valid", _NO_CORPUS), self._run.temperature
        if temperature is None:
            raise UserError(
                "This run has no finite loss on validation, so there is nothing to adapt. Train "
                "it with a lower optimizer.learning_rate."
            )
        settings = Settings(self._step, temperature)
        if Dynamic in METHODS[method]:
            settings = self._with_dynamic(settings, valid.head(_DYNAMIC_TOKENS))
        if Cache in METHODS[method]:
            text = valid.head(_CACHE_TOKENS)
            say(f"Tuning the cache on {len(text.ids):,} tokens of validation.")
            cache = Cache.tuned(self._passages(text, settings, "tuning"), text.mask)
            settings = dataclasses.replace(settings, cache=cache)
        return settings

    def _with_dynamic(self, plain: Settings, text: Examples) -> Settings:
        for other in self._file.read().values():
            if other.step == self._step and other.dynamic:
                return dataclasses.replace(plain, dynamic=other.dynamic)

        def loss_with(trial: Dynamic) -> float:
            settings = dataclasses.replace(plain, dynamic=trial)
            loss = -self.log_probs(text, settings, "tuning").mean()
            values = ", ".join(f"{name} {x:.2g}" for name, x in dataclasses.asdict(trial).items())
            say(f"{values}: {loss:.4f} nats" if np.isfinite(loss) else f"{values}: diverged")
            return loss

        tokens = len(text.ids)
        say(f"Tuning dynamic evaluation on {tokens:,} tokens of validation, in about ten trials.")
        return dataclasses.replace(plain, dynamic=dynamic.tuned(loss_with))

    def _passages(self, text: Examples, settings: Settings, name: str) -> Iterator[Passage]:
        temperature = settings.temperature
        if temperature not in self._readers:
            self._readers[temperature] = Reader(self._run.readout, self._run.weights, temperature)
        reader = self._readers[temperature]
        if settings.dynamic and settings.dynamic.step_size:
            if temperature not in self._learners:
                self._learners[temperature] = Learner(
                    reader, self._run.split("train", _NO_CORPUS).ids
                )
            passages = self._learners[temperature].passages(text, settings.dynamic)
        else:
            passages = reader.passages(text)
        with progress_bar(name, len(text.ids), unit=" tokens", unit_scale=True, delay=1) as bar:
            for passage in passages:
                yield passage
                bar.update(min(PASSAGE, len(text.ids) - bar.n))
