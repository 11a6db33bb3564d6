"""From a config, a corpus and a folder to results, for any kind that holds text out."""

from collections.abc import Sequence

from pdlm.config import Config
from pdlm.data import Corpus
from pdlm.runs import HELD_OUT, RunFolder
from pdlm.system import parallel, time_box
from pdlm.training.launch import Launch, launched
from pdlm.training.ledger import OnMetrics
from pdlm.training.notes import tell
from pdlm.training.task import Evaluation, Results, Task, Weights, results_of
from pdlm.training.trainers import trainer_for


def train_and_evaluate(
    config: Config,
    corpus: Corpus,
    folder: RunFolder,
    splits: Sequence[str] = HELD_OUT,
    on_metrics: OnMetrics | None = None,
) -> Results:
    """Takes a run to its end, and returns its best checkpoint's results on `splits`.

    Without any split, no `results.json` is written.
    """
    with launched(config, corpus, folder) as launch:
        return finish(launch, splits, on_metrics)


def finish(launch: Launch, splits: Sequence[str], on_metrics: OnMetrics | None = None) -> Results:
    """Does what `train_and_evaluate` does, in a folder that is already held."""
    folder = launch.folder
    if launch.has_no_steps_left and splits and (results := folder.find_results(splits)):
        tell(f"The run in {folder.path} is finished.")
        return results
    validated = launch.train(on_metrics)
    return evaluate_best(trainer_for(launch.config, launch.corpus).task, folder, splits, validated)


def evaluate_best(
    task: Task, folder: RunFolder, splits: Sequence[str], validated: dict[int, Evaluation]
) -> Results:
    """Writes and returns the results of the best checkpoint, reusing its validation if known."""
    if not splits:
        return {}
    best = folder.checkpoints.best()
    step, epoch = best.progress.step, best.progress.rows[-1]["epoch"]
    start = best.progress.start
    weights = parallel.replicate(Weights.of(best))
    del best  # It holds the optimiser's state too.
    tell(f"Evaluating the checkpoint of epoch {epoch}, step {step}.")
    try:
        results = results_of(task, weights, splits, validated.get(step))
    except time_box.OutOfTime:
        raise time_box.OutOfTime("All steps are taken, and the last evaluation is left.") from None
    results = {split: result | {"step": step} for split, result in results.items()}
    if start:
        results = {split: result | {"start": start[split]} for split, result in results.items()}
    parallel.on_primary(lambda: folder.write_results(results))
    time_box.note_progress()
    return results
