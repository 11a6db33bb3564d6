"""What a report says of all its runs together."""

import collections
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from pdlm import registry
from pdlm.config import settings
from pdlm.losses import Family
from pdlm.study import scores
from pdlm.study.report import cells
from pdlm.study.report.formats import Table
from pdlm.study.report.groups import Setting
from pdlm.study.report.runs import Contents, Run
from pdlm.study.scores import CALIBRATED, COUNTERPART, RAW
from pdlm.training import Kind


def summary(contents: Contents) -> Iterator[str]:
    """The paragraphs that open the page."""
    counts = collections.Counter(run.status for run in contents.runs)
    counts["waiting for a learning rate"] = contents.waiting
    yield "Runs: " + ", ".join(f"{n} {status}" for status, n in counts.items() if n) + "."
    if contents.kind == "search":
        yield (contents.search or {}).get("summary") or "The search has not finished."
        yield "The results below the search's own tables are those of the trials' one seed."
    if contents.studies:
        yield f"Study: {', '.join(contents.studies)}."
    if "figure4" in contents.studies:
        yield "The paper does not list the powers of its Figure 4, so this grid is pdlm's own."
    yield (
        "Raw is a model as trained. Calibrated removes the distortion that alpha and gamma are "
        "known to cause; for kl and beta the two are equal."
    )
    for name in dict.fromkeys(run.config.loss.divergence for run in contents.runs):
        family = Family.named(name)
        if registry.origin(family) and family.calibration is None:
            yield f"The family {name} declares no calibration, so its calibrated figures are raw."


def description(setting: Setting, noise: bool = True) -> str:
    """A setting's corpus and size."""
    config, corpus = setting.example.config, setting.example.corpus
    text = f"Corpus: {config.data.source}"
    if {"tokens", "vocabulary"} <= corpus.keys():
        text += f", {corpus['tokens']['train']:,} training tokens of {corpus['vocabulary']:,} words"
    text += f". Model: {config.model.kind}"
    if Kind.of(config).reads("model.layers"):
        text += f". Layers: {config.model.layers}"
    else:
        text += f". Window: {config.window}"
    text += f". Features: {config.model.features}."
    text += f" Steps: at most {config.max_steps}." if config.max_steps else ""
    text += f" Epochs: {config.epochs}."
    if noise and any(objective.samples for objective in setting.groups):
        text += f" Noise: {config.loss.samples} {config.loss.noise} samples."
    if not setting.example.valid:
        return f"{text} No run has reached its first validation."
    return text + " No run has finished, so these are results so far." * setting.provisional


def settings_table(found: Sequence[Setting]) -> Table:
    """The best objective of each setting."""
    rows = []
    for number, setting in enumerate(found, 1):
        best = setting.best
        label = f"{best.objective.estimator}, {best.objective.label}" if best else cells.NONE
        shown = [cells.mean(best, partial(scores.perplexity, kind=k), 1) for k in (RAW, CALIBRATED)]
        rows.append([str(number), setting.title + " (so far)" * setting.provisional, label, *shown])
    header = [("", name) for name in ("no.", "setting", "best objective", "raw", "calibrated")]
    caption = "Validation perplexity. Runs are compared only within a setting."
    return Table("settings", "Settings", caption, header, rows, labels=3)


def runs_table(runs: Sequence[Run]) -> Table:
    rows = []
    for run in runs:
        steps = f"{run.rows[-1]['step']:,}" if run.rows else cells.NONE
        values = [run.valid and scores.perplexity(run.valid, kind) for kind in (RAW, CALIBRATED)]
        rows.append([run.name, run.status, steps, *(cells.plain(x or None, 2) for x in values)])
    header = [("", name) for name in ("run", "status", "steps", "raw", "calibrated")]
    return Table("runs", "Runs", "The best validation perplexity so far.", header, rows, labels=2)


def record(run: Run) -> dict[str, Any]:
    """A run's row of `runs.csv`."""
    last = run.rows[-1] if run.rows else {}
    row: dict[str, Any] = {"name": run.name, "status": run.status, "error": run.error}
    row |= {key: last.get(key) for key in ("epoch", "step", "tokens_per_second")}
    row["best_step"] = run.valid and run.valid["step"]
    for split, result in (("valid", run.valid), ("test", run.test)):
        row |= {
            f"{split}_{kind}": result and scores.perplexity(result, kind)
            for kind in (RAW, CALIBRATED, COUNTERPART)
        }
    for one in settings(run.config):
        row[one.name] = ",".join(map(str, one.value)) if isinstance(one.value, tuple) else one.value
    for split, result in (("valid", run.valid), ("test", run.test)):
        for index, bucket in enumerate(result["buckets"] if result else []):
            for key in ("cross_entropy", "calibrated_cross_entropy"):
                row[f"{split}_bucket_{index}_{key}"] = bucket[key]
    return row
