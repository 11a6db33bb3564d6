"""Settling what a config leaves open, and whether it may continue a stored run."""

import copy
import math
from pathlib import Path

from pdlm.config import Config, Setting, find, load_config, settings
from pdlm.data import UNK, Corpus, SubwordVocabulary, Summary, Vocabulary
from pdlm.errors import UserError
from pdlm.losses import Estimator
from pdlm.objective import calibrates, lacks_calibration
from pdlm.runs import HELD_OUT, Record, earlier_values
from pdlm.system import parallel
from pdlm.training.kind import Kind

# `<unk>` counts as untrained if held-out text has it this many times as often as training does.
_TIMES_AS_OFTEN = 10


def settle(config: Config, stored: Config | None, corpus: Corpus | None = None) -> Config:
    """Returns `config` with all that it leaves open decided. The first launch decides it.

    Without the `corpus`, held-out text is taken to have no unknown words.
    """
    config = copy.deepcopy(config)
    if config.dtype == "auto":
        config.dtype = stored.dtype if stored else parallel.native_dtype()
    if stored:
        for one in settings(config):
            if one.facts.is_set_at_launch and one.value is None:
                one.assign(find(stored, one.name).value)
        return config

    kind = Kind.of(config)
    needs_dropout = False
    if corpus is not None and kind.reads("data.word_dropout"):
        is_of_words = not isinstance(corpus.vocabulary, SubwordVocabulary)
        needs_dropout = is_of_words and lacks_unk(corpus.summary(), corpus.vocabulary)
    if config.optimizer.horizon is None:
        config.optimizer.horizon = config.epochs
    if config.data.word_dropout is None:
        config.data.word_dropout = needs_dropout
    if config.model.unigram_bias is None:
        # From scores that are far from normalised, such an estimator starts slowly.
        needs_it = Estimator.named(config.loss.estimator).takes_scores_as_normalized
        config.model.unigram_bias = needs_it and kind.reads("model.unigram_bias")
    if kind.reads("loss.calibrated"):
        config.loss.calibrated = calibrates(config)
    if config.monitor is None and kind.reads("monitor"):
        config.monitor = _fair_monitor(config, needs_dropout and not config.data.word_dropout)
    return config


def lacks_unk(summary: Summary, vocabulary: Vocabulary) -> bool:
    """Returns whether a corpus's held-out text has unknown words that training cannot teach."""
    unknown = sum(summary.get("unknown", {}).get(split, 0) for split in HELD_OUT)
    if not unknown or UNK not in vocabulary.words:
        return False
    share = unknown / sum(summary["tokens"].get(split, 0) for split in HELD_OUT)
    counts = vocabulary.counts
    return bool(share > _TIMES_AS_OFTEN * counts[vocabulary.unk] / counts.sum())


def _fair_monitor(config: Config, is_unk_untrained: bool) -> str:
    if lacks_calibration(config):
        return "last"  # Its perplexity rises as it learns, since it grows too sure of itself.
    return "known" if is_unk_untrained else "calibrated"


def as_begun(config: Config, stored: Config, release: str) -> Config:
    """Returns a command's config as it was in the release that began the `stored` run.

    A field that the user has left to the preset gets the value that the preset had then.
    """
    config = copy.deepcopy(config)
    origin = config.origin
    earlier = earlier_values(release, origin.preset)
    preset = load_config(origin.preset) if origin.preset and earlier else Config()
    for name, value in earlier.items():
        field = find(config, name)
        is_left_to_preset = name not in origin.given and field.value == find(preset, name).value
        if is_left_to_preset and find(stored, name).value == value:
            field.assign(value)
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
    inputs = (*kind.inputs, "data.tokenizer")
    pairs = [(find(config, name), find(record.config, name)) for name in inputs]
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
