"""What a report says of all its runs together."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from pdlm import kinds, registry
from pdlm.config import settings
from pdlm.losses import Family
from pdlm.study import corpora, scores
from pdlm.study.fair import UNTRAINED_UNK, Yardstick, comparison_key
from pdlm.study.report import cells
from pdlm.study.report.formats import Table, headings
from pdlm.study.report.groups import Setting
from pdlm.study.report.runs import OTHER_TEXT, Contents, Run
from pdlm.study.scores import CALIBRATED, COUNTERPART, RAW
from pdlm.training import Kind

_OTHER_FIGURES = (
    *("temperature", "tempered_perplexity", "accuracy", "bits_per_byte"),
    *("cross_entropy", "calibrated_cross_entropy"),
    *("known_perplexity", "tempered_known_perplexity"),
)
_Item = TypeVar("_Item")


def summary(contents: Contents) -> Iterator[str]:
    """Yields the paragraphs that follow the conclusions."""
    counts = collections.Counter(run.status for run in contents.runs)
    counts["waiting for a learning rate"] = contents.pending
    parts = [f"{count} {status}" for status, count in counts.items() if count]
    yield f"Runs: {', '.join(parts)}."
    if warning := other_text_warning(contents):
        yield warning
    if not all(kinds.has_perplexity(run.config) for run in contents.runs):
        return
    if any(run.untrained_unk for run in contents.runs):
        yield (
            f"{UNTRAINED_UNK}. Objectives and rates are therefore chosen on the known words. A "
            "perplexity that does not say so counts all words."
        )
    if contents.kind == "search":
        yield "The results below the search's own tables are those of the trials' one seed."
    if contents.studies:
        yield f"Study: {', '.join(contents.studies)}."
    if "figure4" in contents.studies:
        yield "The paper does not list the powers of its Figure 4, so this grid is pdlm's own."
    yield (
        "Raw is a model as trained. Calibrated removes the distortion that alpha and gamma are "
        "known to cause; for kl and beta the two are equal. Tempered is calibrated, at the "
        "temperature that is best on validation."
    )
    for name in dict.fromkeys(run.config.loss.divergence for run in contents.runs):
        family = Family.named(name)
        if registry.origin(family) and family.calibration is None:
            yield f"The family {name} declares no calibration, so its calibrated figures are raw."


def other_text_warning(contents: Contents) -> str | None:
    """Returns a warning if some runs were not trained on the same text as the rest."""
    names = [run.name for run in contents.runs if run.status == OTHER_TEXT]
    if not names:
        return None
    return (
        f"Warning: {len(names)} of {len(contents.runs)} runs, first {names[0]}, had other text "
        f"than the {contents.kind} began with. They are left out of the comparisons."
    )


def description(setting: Setting, with_noise: bool = True) -> str:
    """Returns a paragraph on a setting's corpus, model and length."""
    config = setting.example.as_trained
    corpus = setting.example.corpus
    source = config.data.source
    if corpus.get("checksum") in corpora.BENCHMARKS:
        source += f" ({corpora.BENCHMARKS[corpus['checksum']]})"
    if "tokens" in corpus and "vocabulary" in corpus:
        tokens, words = corpus["tokens"]["train"], corpus["vocabulary"]
        source += f", {tokens:,} training tokens of {words:,} words"
    sentences = [f"Corpus: {source}."]
    if config.init_from:
        sentences.append(f"Starts from: {config.init_from}.")
    if setting.example.has_shape:
        sentences.append(f"Model: {config.model.kind}.")
        if Kind.of(config).reads("model.layers"):
            sentences.append(f"Layers: {config.model.layers}.")
        else:
            sentences.append(f"Window: {config.window}.")
        sentences.append(f"Features: {config.model.features}.")
    if config.distill.teacher:
        sentences.append(f"Teacher: {config.distill.teacher}.")
    if config.max_steps:
        sentences.append(f"Steps: at most {config.max_steps}.")
    sentences.append(f"Epochs: {'at most ' if config.early_stopping else ''}{config.epochs}.")
    if config.eval.every:
        sentences.append(f"Validation: every {config.eval.every} steps, and after each epoch.")
    if config.early_stopping:
        sentences.append(f"Early stopping: {config.early_stopping} validations after the best.")
    if with_noise and any(objective.samples for objective in setting.groups):
        sentences.append(f"Noise: {config.loss.samples} {config.loss.noise} samples.")
    if len(setting.entries) > len(setting.groups):
        sentences.append("Each objective is shown at the tuning that is best on validation.")
    if start := (setting.example.valid or {}).get("start"):
        before = cells.plain(setting.fair.value(start), 1)
        sentences.append(f"Validation {setting.fair.name} before training: {before}.")
    if not setting.example.valid:
        sentences.append("No run has reached its first validation.")
    elif setting.provisional:
        sentences.append("No run has finished, so these are results so far.")
    return " ".join(sentences)


def settings_tables(all_settings: Sequence[Setting]) -> Iterator[Table]:
    """Yields each setting's best objective, in one table for each text and vocabulary."""
    numbered = list(enumerate(all_settings, 1))
    for suffix, title, members in _by_corpus(numbered, lambda pair: pair[1].example):
        # Figures that the settings do not share get columns of their own.
        figures = list(dict.fromkeys(setting.fair.name for _, setting in members))
        rows = []
        for number, setting in members:
            best = setting.best
            name = f"{setting.title} (so far)" if setting.provisional else setting.title
            label = f"{best.objective.estimator}, {best.objective.label}" if best else cells.NONE
            values = dict.fromkeys(figures, cells.NONE)
            values[setting.fair.name] = cells.mean(best, setting.fair.value, 1)
            rows.append([str(number), name, label, *values.values()])
        columns = headings("no.", "setting", "best objective", *figures)
        caption = "On validation. Objectives are compared only within a setting."
        yield Table(f"settings{suffix}", f"Settings{title}", caption, columns, rows, labels=3)


def runs_tables(runs: Sequence[Run]) -> Iterator[Table]:
    """Yields each run's status and figures, in one table for each text and vocabulary."""
    for suffix, title, members in _by_corpus(runs, lambda run: run):
        yield _runs_table(members, f"runs{suffix}", f"Runs{title}")


def _by_corpus(
    items: Sequence[_Item], run_of: Callable[[_Item], Run]
) -> Iterator[tuple[str, str, list[_Item]]]:
    """Yields the items whose figures compare, with the ends of their table's name and title."""
    parts: dict[str, list[_Item]] = {}
    for item in items:
        run = run_of(item)
        parts.setdefault(comparison_key(run.config, run.checksum), []).append(item)
    for number, members in enumerate(parts.values(), 1):
        if len(parts) == 1:
            yield "", "", members
            continue
        title = f" on corpus {number} of {len(parts)}"
        sizes = [run_of(item).corpus.get("vocabulary") for item in members]
        if size := next(filter(None, sizes), None):
            title += f", with a vocabulary of {size:,}"
        yield str(number), title, members


def _runs_table(runs: Sequence[Run], name: str, title: str) -> Table:
    figures = {key: figure for run in runs for key, figure in _figures(run).items()}
    rows = []
    for run in runs:
        steps = f"{run.rows[-1]['step']:,}" if run.rows else cells.NONE
        row = [run.name, run.status, steps]
        for key, yardstick in figures.items():
            value = yardstick.value(run.valid) if run.valid and key in run.valid else None
            row.append(cells.plain(value, yardstick.figure.digits))
        rows.append(row)
    columns = headings("run", "status", "steps", *(one.name for one in figures.values()))
    return Table(name, title, "The best on validation so far.", columns, rows, labels=2)


def _figures(run: Run) -> dict[str, Yardstick]:
    """Returns the raw, calibrated and tempered figure, of those that the run's kind has."""
    fair = Yardstick.fair(run.as_trained)
    keys = [fair.figure.key("raw"), fair.figure.key("calibrated"), fair.key]
    return {key: fair._replace(key=key) for key in keys}


def csv_record(run: Run) -> dict[str, object]:
    """Returns a run's row of `runs.csv`."""
    record: dict[str, object] = {"name": run.name, "status": run.status, "error": run.error}
    last_row = run.rows[-1] if run.rows else {}
    for key in ("epoch", "step", "tokens_per_second"):
        record[key] = last_row.get(key)
    record["best_step"] = run.valid["step"] if run.valid else None

    results = {"valid": run.valid, "test": run.test}
    for split, result in results.items():
        if kinds.has_perplexity(run.config):
            for kind in (RAW, CALIBRATED, COUNTERPART):
                record[f"{split}_{kind}"] = scores.perplexity(result, kind) if result else None
    record["vocabulary"] = run.corpus.get("vocabulary")
    record["corpus"] = run.checksum
    for field in settings(run.as_trained):
        value = None if field.facts.is_inherited and not run.has_shape else field.value
        record[field.name] = ",".join(map(str, value)) if isinstance(value, tuple) else value
    for split, result in results.items():
        for index, bucket in enumerate(result.get("buckets", []) if result else []):
            for key in ("cross_entropy", "calibrated_cross_entropy", "accuracy"):
                if key in bucket:
                    record[f"{split}_bucket_{index}_{key}"] = bucket[key]
    for split, result in results.items():
        for key in _OTHER_FIGURES:
            if result and key in result:
                record[f"{split}_{key}"] = result[key]
    return record
