"""What `pdlm train` does."""

import os
from collections.abc import Sequence

from pdlm.config import Config
from pdlm.language.kind import LanguageKind
from pdlm.language.task import check_long_enough
from pdlm.runs import HELD_OUT, RunFolder
from pdlm.system import parallel
from pdlm.training import Results, check_devices, resolved, tell, train_and_evaluate


def train(config: Config | str, workdir: str | os.PathLike[str]) -> Results:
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
    config: Config | str, workdir: str | os.PathLike[str], splits: Sequence[str] = HELD_OUT
) -> Results:
    """Trains as `train` does, and returns the results of `splits` alone."""
    with parallel.together():
        config, folder = resolved(config), RunFolder(workdir)
        kind = LanguageKind.of(config)
        check_devices(config)
        config, corpus = kind.corpus_in(config, folder)
        check_long_enough(config, corpus)
    results = train_and_evaluate(config, corpus, folder, splits)
    words = len(corpus.vocabulary)
    if results and results["valid"]["calibrated_perplexity"] > words:
        tell(
            f"Warning: this model is worse than guessing evenly among its {words:,} words. If the "
            "text is long enough, try a lower optimizer.learning_rate or another objective."
        )
    return results
