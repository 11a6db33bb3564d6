"""From a config and a folder to results: what `pdlm prepare` and `pdlm train` do."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import jax

from pdlm import objective, parallel
from pdlm.config import Config, checked
from pdlm.console import say
from pdlm.data import sources
from pdlm.data.corpus import Corpus, load_corpus
from pdlm.errors import UserError
from pdlm.evaluation.trained import weights_of
from pdlm.presets import load_config
from pdlm.runs.checkpoints import Checkpoint
from pdlm.runs.folder import HELD_OUT, RunFolder
from pdlm.training import resuming
from pdlm.training.language_model import check_long_enough
from pdlm.training.loop import Loop, is_finished
from pdlm.training.task import Task
from pdlm.training.trainers import trainer_for


def prepare(config: Config | str) -> dict[str, Any]:
    """Fetches and encodes a config's corpus into the cache, for machines without a network.

    Returns:
        The corpus's `checksum` and `vocabulary` size, its `tokens` and `unknown` tokens
        by split, and the `folder` that holds it.
    """
    corpus = load_corpus(resolved(config).data)
    return corpus.summary() | {"folder": str(corpus.folder)}


def train(config: Config | str, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains a language model, or continues the run that `workdir` holds.

    Args:
        config: A `Config`, or a name that `load_config` takes.
        workdir: The run folder.

    Returns:
        `{"valid": result, "test": result}` of the best checkpoint, as in `results.json`.

    Raises:
        UserError: For bad input, or a run that diverged or could not be saved.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving a checkpoint.
    """
    return fit(config, workdir)


def fit(
    config: Config | str,
    workdir: str | os.PathLike[str],
    splits: Sequence[str] = HELD_OUT,
) -> dict[str, Any]:
    """`train`, with results for `splits` alone. Without any, no `results.json` is written."""
    config, folder = resolved(config), RunFolder(workdir)
    _check_devices(config)
    _say(parallel.describe())
    corpus = load_corpus(config.data)
    check_long_enough(config, corpus)
    folder.find_record()  # Refuses another program's folder before a lock is left in it.

    # A notebook may have float64 on; a run is the same either way.
    with jax.enable_x64(False), parallel.explained_failures(), contextlib.ExitStack() as stack:
        parallel.on_primary(lambda: stack.enter_context(folder.lock()))
        resumed = folder.checkpoints.latest()
        config = resuming.settle(config, folder.record().config if resumed else None)
        if resumed:
            resuming.check_continues(config, corpus.checksum, folder.record(), folder.path)
            results = folder.find_results(splits) if splits else None
            if is_finished(config, resumed.progress) and results:
                _say(f"The run in {folder.path} is finished.")
                return results
        _say(corpus.describe())
        _begin(config, corpus, folder, resumed)

        trainer = trainer_for(config, corpus)
        loop = Loop(config, trainer, folder, resumed)
        del resumed
        _say(
            f"{loop.parameters:,} parameters; products in {config.dtype}; objective: "
            f"{objective.describe(config.loss)}"
        )
        _warn(config, corpus)
        loop.run()
        validated = loop.validated
        del loop
        if not splits:
            return {}
        results = _finish(trainer.task, folder, splits, validated)
        _warn_of_result(results["valid"], len(corpus.vocabulary))
        return results


def resolved(config: Config | str) -> Config:
    """A checked copy, with its source found."""
    config = checked(config) if isinstance(config, Config) else load_config(config)
    config.data = sources.resolve(config.data)
    return config


def _say(message: str) -> None:
    if parallel.is_primary():
        say(message)


def _check_devices(config: Config) -> None:
    devices = parallel.device_count()
    if config.batch_size % devices:
        nearest = max(round(config.batch_size / devices), 1) * devices
        raise UserError(
            f"batch_size={config.batch_size} cannot be split evenly over {devices} devices. "
            f"Use a multiple of {devices}, such as {nearest}."
        )


def _begin(config: Config, corpus: Corpus, folder: RunFolder, resumed: Checkpoint | None) -> None:
    def write() -> None:
        folder.start(config, corpus.summary(), corpus.vocabulary)
        with folder.writing():
            folder.checkpoints.set_aside_after(resumed.progress.step if resumed else 0)
        folder.write_metrics(resumed.progress.rows if resumed else [])

    parallel.on_any_host([False])  # Every process has read the folder before one changes it.
    parallel.on_primary(write)
    if resumed:
        _say(f"Resuming from step {resumed.progress.step}.")


def _warn(config: Config, corpus: Corpus) -> None:
    loss, optimizer, vocabulary = config.loss, config.optimizer, corpus.vocabulary
    if loss.estimator == "negative_sampling":
        _say(
            "Warning: negative_sampling gives no language model, so its perplexities mean "
            "little. Try nce."
        )
    if loss.estimator == "self_normalized":
        _say("Note: self_normalized is unbounded below. If validation worsens, raise loss.samples.")
    if loss.estimator == "nce" and not config.model.unigram_bias:
        _say("Note: nce starts slowly from unnormalised scores. Try model.unigram_bias=true.")
    if loss.divergence == "kl" and loss.power != 1:
        _say(f"Note: kl has no power, so loss.power={loss.power:g} is ignored.")
    if optimizer.schedule != "constant" and config.epochs > (optimizer.horizon or config.epochs):
        _say(
            f"Note: the schedule ends after optimizer.horizon={optimizer.horizon} epochs; later "
            "ones keep its last rate."
        )
    trains_unk = vocabulary.counts[vocabulary.unk] or config.data.word_dropout
    if corpus.unknown["valid"] and not trains_unk:
        _say(
            "Note: training never sees <unk>, so unknown words will score badly. Try "
            "data.word_dropout=true."
        )


def _finish(
    task: Task, folder: RunFolder, splits: Sequence[str], validated: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    best = folder.checkpoints.best()
    step, epoch = best.progress.step, best.progress.rows[-1]["epoch"]
    weights = parallel.replicate(weights_of(best))
    del best
    _say(f"Evaluating the checkpoint of epoch {epoch}, step {step}.")
    known = {"valid": validated.get(step)}
    results = {
        s: (known.get(s) or task.evaluate(weights, s).result) | {"step": step} for s in splits
    }
    parallel.on_primary(lambda: folder.write_results(results))
    return results


def _warn_of_result(valid: dict[str, Any], words: int) -> None:
    if valid["calibrated_perplexity"] > words:
        _say(
            f"Warning: this model is worse than guessing evenly among its {words:,} words. If the "
            "text is long enough, try a lower optimizer.learning_rate or another objective."
        )
