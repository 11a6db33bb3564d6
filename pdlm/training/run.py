"""From a config and a folder to results: what `pdlm train` does."""

import os
from collections.abc import Sequence
from typing import Any, cast

from pdlm import parallel
from pdlm.commands import require_kind
from pdlm.config import LANGUAGE_MODELS, Config
from pdlm.data.corpus import Corpus, corpus_for
from pdlm.evaluation.trained import weights_of
from pdlm.runs.folder import HELD_OUT, RunFolder
from pdlm.training.language_model import LanguageModelTask, check_long_enough
from pdlm.training.launch import Start, check_devices, launched, resolved
from pdlm.training.log_bilinear import LogBilinearTask
from pdlm.training.notes import tell
from pdlm.training.pretrained import rows_for
from pdlm.training.task import Evaluation, Task
from pdlm.training.trainers import MakeTask, trainer_for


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
    require_kind(config, LANGUAGE_MODELS)
    check_devices(config)
    corpus = corpus_for(config)
    check_long_enough(config, corpus)
    results = fit_task(config, corpus, folder, task_for, splits=splits)
    if results:
        _warn_of_result(results["valid"], len(corpus.vocabulary))
    return results


def fit_task(
    config: Config,
    corpus: Corpus,
    folder: RunFolder,
    make_task: MakeTask,
    start: Start = rows_for,
    splits: Sequence[str] = HELD_OUT,
) -> dict[str, Any]:
    """Takes any task that has held-out text to its end, and measures its best checkpoint."""
    with launched(config, corpus, folder) as launch:
        if launch.has_no_steps_left and splits and (results := folder.find_results(splits)):
            tell(f"The run in {folder.path} is finished.")
            return results
        validated = launch.train(make_task, start)
        if not splits:
            return {}
        task = trainer_for(launch.config, corpus, make_task).task
        return _finish(task, folder, splits, validated)


def task_for(config: Config, corpus: Corpus) -> LanguageModelTask:
    """The task of a language model's config."""
    check_long_enough(config, corpus)
    return (LogBilinearTask if config.model.kind == "lbl" else LanguageModelTask)(config, corpus)


def _finish(
    task: Task, folder: RunFolder, splits: Sequence[str], validated: dict[int, dict[str, Any]]
) -> dict[str, Any]:
    best = folder.checkpoints.best()
    step, epoch = best.progress.step, best.progress.rows[-1]["epoch"]
    weights = parallel.replicate(weights_of(best))
    del best
    tell(f"Evaluating the checkpoint of epoch {epoch}, step {step}.")
    known = {"valid": validated.get(step)}
    results = {
        s: (known.get(s) or cast(Evaluation, task.evaluate(weights, s)).result) | {"step": step}
        for s in splits
    }
    parallel.on_primary(lambda: folder.write_results(results))
    return results


def _warn_of_result(valid: dict[str, Any], words: int) -> None:
    if valid["calibrated_perplexity"] > words:
        tell(
            f"Warning: this model is worse than guessing evenly among its {words:,} words. If the "
            "text is long enough, try a lower optimizer.learning_rate or another objective."
        )
