"""The experiments of `docs/results.md` that are judged by answers.

    python -m benchmarks.answers --question=paths --workdir=runs/paths
    python -m benchmarks.answers --question=e2e --e2e=cleaned-data --workdir=runs/e2e
    python -m benchmarks.answers --question=distillation --workdir=runs/students

Each trains its starting models, runs a named study from them, and prints a table. Every objective
tunes its rate on seed 0 and its checkpoint on each seed, both by greedy accuracy on validation. The
tables are of the other five seeds, on the test split. The same command goes on after a stop.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from absl import app, flags

import pdlm
from benchmarks import answers_figure, e2e_records, sides
from benchmarks.experiment import print_row
from benchmarks.fresh_seeds import (
    Scores,
    best_on_validation,
    challengers,
    fresh_objectives,
    with_margin,
)
from pdlm.config import Config
from pdlm.study import config_for
from pdlm.system import load_plugins

_EXAMPLES = Path(__file__).parents[1] / "examples"
_RATES = (0.0003, 0.001, 0.003, 0.01, 0.03)
_STUDENT_RATES = (0.01, 0.03, 0.1)  # So small a model takes higher ones.
_START_EPOCHS = {"weak": 3, "strong": 16}
_WRONG_SHARES = (0.0, 0.1, 0.3)
_TEACHER = {"model.features": 128, "model.hidden": 512, "epochs": 24}
_FIGURES = ("greedy", "at_one", "coverage")

_QUESTION = flags.DEFINE_enum("question", None, ["paths", "e2e", "distillation"], "", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "the folder of the runs", required=True)
_E2E = flags.DEFINE_string("e2e", "cleaned-data", "the folder of the cleaned E2E data")
_WORKERS = flags.DEFINE_integer("workers", 1, "the processes of each sweep", lower_bound=1)


def on_paths(folder: Path) -> None:
    """Runs the study `losses` for each share of wrong records, from a weak and a strong start."""
    conditions = {}
    for (strength, epochs), share in itertools.product(_START_EPOCHS.items(), _WRONG_SHARES):
        own = folder / f"{strength}-{share:g}"
        start = pdlm.load_config("paths", {"corruption.share": share, "epochs": epochs})
        pdlm.train(start, own / "start")
        fields = {"corruption.share": share, "init_from": str(own / "start")}
        scores = _sweep(config_for("losses", None, fields), own / "sweep", study="losses")
        title = f"{strength} start, {share:.0%} wrong"
        _print_table(title, scores)
        conditions[title] = scores
    answers_figure.write(conditions, folder / "answers.png")


def on_e2e(folder: Path) -> None:
    """Runs the study `losses` on the inputs that writers were given, and kl on corrected ones."""
    configs = {}
    for inputs in ("orig_mr", "mr"):
        source = e2e_records.write_splits(Path(_E2E.value), inputs, folder / inputs / "records")
        fields = {**e2e_records.FIELDS, "data.source": str(source)}
        start = folder / inputs / "start"
        pdlm.train(pdlm.load_config("paths", fields | {"epochs": 8}), start)
        fields |= {"init_from": str(start), "corruption.share": 0.0, "epochs": 2}
        configs[inputs] = config_for("losses", None, fields)
    scores = _sweep(configs["orig_mr"], folder / "orig_mr" / "sweep", study="losses")
    ceiling = _sweep(configs["mr"], folder / "mr" / "sweep", grid={"seed": range(6)})
    _print_table("E2E", scores, {"kl on the corrected inputs": ceiling["kl"]})


def of_students(folder: Path) -> None:
    """Runs the study `distillation` on `paths`."""
    pdlm.train(pdlm.load_config("paths", _TEACHER), folder / "teacher")
    config = config_for("distillation", None, {"distill.teacher": str(folder / "teacher")})
    scores = _sweep(config, folder / "sweep", study="distillation", rates=_STUDENT_RATES)
    _print_table("Students", scores, {"teacher": Scores.of([folder / "teacher"] * 5)})
    del scores["start"]
    _print_effect("On-policy minus fixed text", scores, lambda name: "on_policy" in name)
    _print_effect("The other divergences minus kl", scores, lambda name: not name.startswith("kl"))


def _print_effect(title: str, scores: Mapping[str, Scores], is_in: Callable[[str], bool]) -> None:
    """Prints the mean of some objectives minus the mean of the rest."""
    inside = Scores.mean_of(own for name, own in scores.items() if is_in(name))
    outside = Scores.mean_of(own for name, own in scores.items() if not is_in(name))
    print_row(title, "", *(with_margin(inside.minus(outside, figure)) for figure in _FIGURES))


def _sweep(
    config: Config,
    workdir: Path,
    study: str | None = None,
    grid: Mapping[str, Sequence[int]] | None = None,
    rates: Sequence[float] = _RATES,
) -> dict[str, Scores]:
    """Returns each objective's scores, and under "start" those of the model that all began with."""
    outcomes = pdlm.sweep(
        config, workdir, study=study, grid=grid, rates=rates, workers=_WORKERS.value
    )
    objectives = fresh_objectives(workdir, outcomes)
    for name, objective in objectives.items():
        print(f"{name} chose the rate {objective.rate or config.optimizer.learning_rate:g}.")
    scores = {name: Scores.of(objective.runs) for name, objective in objectives.items()}
    return scores | {"start": Scores.of(objectives["kl"].runs, is_start=True)}


def _print_table(
    title: str, scores: Mapping[str, Scores], references: Mapping[str, Scores] | None = None
) -> None:
    """Prints each row's difference from kl, and names the challenger that validation picks."""
    kl = scores["kl"]
    print(f"\n{title}\n")
    print_row("objective", "validation", "greedy", "pass@1 at 1", "pass@k, tuned")
    print_row(*["---"] * 5)
    for name, own in {**scores, **(references or {})}.items():
        cells = [with_margin(own.minus(kl, figure)) for figure in _FIGURES]
        if own is kl:
            cells = [f"{getattr(kl, figure).mean():.1f}" for figure in _FIGURES]
        print_row(name, f"{own.valid_greedy.mean():.1f}", *cells)
    print(f"\nOn validation, the best challenger is {best_on_validation(challengers(scores))}.\n")


def main(argv: Sequence[str]) -> None:
    sides.set_up_process()
    load_plugins([str(_EXAMPLES / "published_losses.py"), str(_EXAMPLES / "e2e_checker.py")])
    experiment = {"paths": on_paths, "e2e": on_e2e, "distillation": of_students}[_QUESTION.value]
    experiment(Path(_WORKDIR.value).resolve())


if __name__ == "__main__":
    app.run(main)
