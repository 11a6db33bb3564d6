"""What a report says of all its runs together: its summary, its lists of runs, and a search."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from pdlm import kinds, registry
from pdlm.config import ANSWER_METRICS, all_fields
from pdlm.losses import Family
from pdlm.objective import family_label
from pdlm.study import named, scores
from pdlm.study.plan import JsonObject
from pdlm.study.report import formats
from pdlm.study.report.formats import NONE, Table, headings
from pdlm.study.report.groups import Setting, split_by
from pdlm.study.report.runs import OTHER_TEXT, Contents, Run
from pdlm.study.report.tables import mean_cell
from pdlm.study.scores import CALIBRATED, COUNTERPART, RAW, UNTRAINED_UNK, Metric, comparison_key
from pdlm.training import Kind

_OTHER_FIGURES = (
    *("temperature", "tempered_perplexity", "accuracy", "bits_per_byte"),
    *("cross_entropy", "calibrated_cross_entropy"),
    *("known_perplexity", "tempered_known_perplexity"),
    *("other_perplexity", "other_tempered_perplexity"),
    *("teacher_kl", "teacher_agreement"),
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
    if corpus.get("checksum") in named.BENCHMARKS:
        source += f" ({named.BENCHMARKS[corpus['checksum']]})"
    if "tokens" in corpus and "vocabulary" in corpus:
        tokens = corpus["tokens"]["train"]
        source += f", {tokens:,} training tokens of {corpus['vocabulary']:,} words"
    has_shape = setting.example.has_shape
    has_layers = Kind.of(config).reads("model.layers")
    has_noise = with_noise and any(group.objective.samples for group in setting.groups)
    facts = {
        "Corpus": source,
        "Starts from": config.init_from,
        "Model": has_shape and config.model.kind,
        "Layers": has_shape and has_layers and config.model.layers,
        "Window": has_shape and not has_layers and config.window,
        "Features": has_shape and config.model.features,
        "Teacher": config.distill.teacher,
        "Most steps": config.max_steps,
        "Epochs": config.epochs,
        "Steps between validations": config.eval.every,
        "Early stopping": config.early_stopping,
        "Noise": has_noise and f"{config.loss.samples} {config.loss.noise} samples",
    }
    sentences = [f"{name}: {value}." for name, value in facts.items() if value]
    if len(setting.groups) > len(setting.chosen):
        sentences.append("Each objective is shown at the tuning that is best on validation.")
    if start := (setting.example.valid or {}).get("start"):
        before = formats.plain(formats.in_unit(setting.metric)(start), 1)
        name = formats.with_unit(setting.metric)
        sentences.append(f"Validation {name} before training: {before}.")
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
        figures = list(dict.fromkeys(formats.with_unit(one.metric) for _, one in members))
        rows = []
        for number, setting in members:
            best = setting.best
            name = f"{setting.title} (so far)" if setting.provisional else setting.title
            label = f"{best.objective.estimator}, {best.objective.label}" if best else NONE
            values = dict.fromkeys(figures, NONE)
            metric = setting.metric
            values[formats.with_unit(metric)] = mean_cell(best, formats.in_unit(metric), 1)
            rows.append([str(number), name, label, *values.values()])
        columns = headings("no.", "setting", "best objective", *figures)
        caption = "On validation. Objectives are compared only within a setting."
        yield Table(f"settings{suffix}", f"Settings{title}", caption, columns, rows, labels=3)


def runs_tables(runs: Sequence[Run]) -> Iterator[Table]:
    """Yields each run's status and figures, in one table for each text and vocabulary."""
    for suffix, title, members in _by_corpus(runs, lambda run: run):
        metrics = {}  # the raw, calibrated and tempered figure, and greedy, of those that runs have
        for run in members:
            fair = Metric.fair(run.as_trained)
            for key in (fair.figure.key("raw"), fair.figure.key("calibrated"), fair.key):
                metrics[key] = fair._replace(key=key)
            if run.config.answers.checker:
                metrics["greedy"] = Metric.fair(run.config, name="greedy")
        rows = []
        for run in members:
            row = [run.name, run.status, f"{run.rows[-1]['step']:,}" if run.rows else NONE]
            for metric in metrics.values():
                result = run.valid or {}
                value = formats.in_unit(metric)(result) if metric.is_in(result) else None
                row.append(formats.plain(value, formats.decimals(metric)))
            rows.append(row)
        columns = headings("run", "status", "steps", *map(formats.with_unit, metrics.values()))
        caption = "The best on validation so far."
        yield Table(f"runs{suffix}", f"Runs{title}", caption, columns, rows, labels=2)


def _by_corpus(
    items: Sequence[_Item], run_of: Callable[[_Item], Run]
) -> Iterator[tuple[str, str, list[_Item]]]:
    """Yields the items whose figures compare, with the ends of their table's name and title."""
    parts = split_by(items, lambda item: comparison_key(run_of(item).config, run_of(item).checksum))
    for number, members in enumerate(parts, 1):
        if len(parts) == 1:
            yield "", "", members
            continue
        title = f" on corpus {number} of {len(parts)}"
        sizes = [run_of(item).corpus.get("vocabulary") for item in members]
        if size := next(filter(None, sizes), None):
            title += f", with a vocabulary of {size:,}"
        yield str(number), title, members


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
    for field in all_fields(run.as_trained):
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
        record |= _flattened(split, result.get("answers", {}) if result else {})
    return record


def _flattened(prefix: str, figures: Mapping[str, object]) -> dict[str, object]:
    """Returns nested figures by names such as `valid_pass@4_tuned`."""
    flat: dict[str, object] = {}
    for key, value in figures.items():
        name = f"{prefix}_{key}"
        flat |= _flattened(name, value) if isinstance(value, Mapping) else {name: value}
    return flat


def search_tables(state: JsonObject) -> Iterator[Table]:
    """Yields the tables of the trials and of the confirmation that a `search.json` holds."""
    target = state["target"]
    digits = 2 if "perplexity" in target else 3
    minus_kl = "error rate minus kl's" if target == "accuracy" else "minus kl, nats"
    is_of_answers = state.get("metric") in ANSWER_METRICS
    differences = {"minus_kl": "minus kl, points" if is_of_answers else minus_kl}
    if "bucket" in target:
        differences["overall_minus_kl"] = "overall minus kl"

    def describe(loss: float) -> str:
        return f"{0 - 100 * loss:+.1f}" if is_of_answers else f"{loss:+.4f}"

    def gaps(record: JsonObject) -> list[str]:
        return [NONE if record[key] is None else describe(record[key]) for key in differences]

    if trials := state["trials"]:
        tuning = [key for key in ("learning_rate", "output_scale") if key in trials[0]]
        rows = []
        for trial in trials:
            has_value = trial["status"] != "pruned" or "tempered" not in target
            value = formats.plain(trial["value"] if has_value else None, digits)
            row = [family_label(trial["family"], trial["power"]), trial["status"]]
            row += [f"{trial[key]:g}" for key in tuning]
            rows.append([*row, f"{trial['steps']:,}", value, *gaps(trial)])
        names = [key.replace("_", " ") for key in tuning]
        columns = headings("trial", "status", *names, "steps", target, *differences.values())
        caption = "In order, on validation and one seed. Differences are from the first row."
        if any(trial["status"] == "pruned" for trial in trials):
            caption += " A pruned trial was stopped early, and is compared there, untempered."
        yield Table("trials", "Trials", caption, columns, rows, labels=2)

    if pairs := state.get("confirmation"):
        if "bucket" in target:
            differences["minus_tempered_kl"] = "minus kl at its best temperature"
        rows = []
        for pair in pairs:
            values = [formats.plain(pair[side], digits) for side in ("winner", "kl")]
            rows.append([str(pair["seed"]), *values, *gaps(pair)])
        columns = headings("seed", "winner", "kl", *differences.values())
        caption = f"Validation {target}, on seeds that no trial used."
        yield Table("confirmation", "Confirmation", caption, columns, rows)
