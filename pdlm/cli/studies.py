"""The commands that work on many runs, and their tables."""

import collections
import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

import pdlm
from pdlm.cli import command, encoders, tables
from pdlm.cli.command import CONFIG, JSON, MAX_MINUTES, Flag
from pdlm.cli.tables import Result, figure, loss
from pdlm.errors import UserError
from pdlm.system import say, to_json

if TYPE_CHECKING:
    from pdlm.config import Config


_STUDIES = (  # Importing them would load JAX, and slow --help down.
    "answers, losses, distillation, pairings, table2, table3, table5, figure1, figure4, mnih_teh, "
    "noise, corruption"
)
METRIC = Flag("metric", str, None, "perplexity, greedy, pass@1, pass@4, pass@16 or other", "NAME")
_TOGETHER = Flag("together", int, None, "runs to train at once (default: by the device)", "N")

# The title and the columns of a sweep's table, by the key that marks a result as being of that
# kind. The first that fits is taken. Word vectors have no such key.
_LAYOUTS: dict[str | None, tuple[str, dict[str, tables.Column]]] = {
    "perplexity": (
        "Validation perplexity",
        {
            "raw": loss("perplexity", 2),
            "calibrated": loss("calibrated_perplexity", 2),
            "tempered": loss("tempered_perplexity", 2),
        },
    ),
    "cross_entropy": (
        "Validation cross-entropy in nats",
        {"raw": loss("cross_entropy", 3), "calibrated": loss("calibrated_cross_entropy", 3)},
    ),
    "accuracy": ("Validation accuracy", {"all words": figure("accuracy", ".2%")}),
    None: ("Word vectors", {}),
}


@command.define(
    "sweep",
    Flag("workdir", str, None, "the sweep's folder", "FOLDER", required=True),
    CONFIG,
    Flag("grid", list, None, "a field and its values; give one for each", "FIELD=V1,V2"),
    Flag("study", str, None, f"{_STUDIES} or a .py file", "NAME"),
    Flag("rates", str, None, "learning rates to try on each point's first seed", "R1,R2"),
    METRIC,
    Flag("workers", int, 1, "processes, each with a GPU or a share of the cores", "N"),
    Flag("retry", bool, False, "run the points that failed again"),
    Flag("drop", list, None, "give up a run that can never finish; may repeat", "NAME"),
    Flag("dry_run", bool, False, "only show the plan, and estimate its time"),
    _TOGETHER,
    MAX_MINUTES,
    JSON,
)
def _sweep(flags: FlagValues) -> None:
    """Train a grid of runs, or a named study."""
    from pdlm.study import parse_grid

    runs = pdlm.sweep(
        _given_config(flags, flags.study),
        flags.workdir,
        grid=parse_grid(flags.grid or []),
        study=flags.study,
        rates=command.numbers_from(flags, "rates"),
        metric=flags.metric,
        workers=flags.workers,
        retry=flags.retry,
        drop=flags.drop or (),
        dry_run=flags.dry_run,
        together=flags.together,
        max_minutes=flags.max_minutes,
    )
    if flags.json:
        print(to_json(runs))
    elif flags.dry_run:
        print(_plan_table(runs))
    else:
        print(sweep_table(runs, is_time_boxed=flags.max_minutes is not None))
    if not flags.json and not flags.dry_run and _ends_with_verdict(flags.workdir, runs):
        _print_verdict(flags.workdir)
    elif any(run["results"] for run in runs):
        words = ["report"] if _figure_key(runs) else ["vectors", "evaluate"]
        words += [f"--workdir={flags.workdir}", *(f"--plugin={x}" for x in flags.plugin or ())]
        say(f"For the results, run: pdlm {shlex.join(words)}")
    failed = [run for run in runs if run["status"] == "failed"]
    if failed and not flags.dry_run:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed, first {failed[0]['name']}: "
            f"{failed[0]['error']} After mending the cause, --retry runs them again. "
            "--drop=NAME gives one up."
        )


def _ends_with_verdict(workdir: str, runs: Sequence[Result]) -> bool:
    """Returns whether a sweep is over, and is judged by more than the perplexity in its table."""
    from pdlm.study import StudyFolder, sharing_workers

    statuses = {run["status"] for run in runs}
    is_over = "finished" in statuses and statuses <= {"finished", "diverged", "dropped"}
    # Several workers could end at once, and would then write the same files.
    if not is_over or sharing_workers() > 1:
        return False
    return StudyFolder(workdir).plan().metrics != ["perplexity"]


def _print_verdict(workdir: str) -> None:
    from pdlm.study.report import write_report

    page, conclusions = write_report(workdir)
    paragraphs = [textwrap.fill(text, tables.LINE_WIDTH) for text in conclusions]
    print("\n" + tables.join(*paragraphs, f"The report is {page}"))


def sweep_table(runs: Sequence[Result], is_time_boxed: bool = False) -> str:
    """Returns each run's status and validation figures. Taggers also get their means over seeds."""
    key = _figure_key(runs)
    title, columns = _LAYOUTS[key]
    if key == "perplexity" and any(_valid(run).get("unknown", {}).get("tokens") for run in runs):
        columns = columns | {"of known words": loss("tempered_known_perplexity", 2)}
    if any("start" in _valid(run) for run in runs):
        tempered = loss("tempered_perplexity", 2)
        columns = columns | {
            "tempered, at the start": lambda valid: tempered(valid.get("start", {}))
        }
    if any("other_perplexity" in _valid(run) for run in runs):
        columns = columns | {"other text": loss("other_tempered_perplexity", 2)}

    counts = collections.Counter(run["status"] for run in runs)
    summary = tables.count_line(counts)
    if (counts["started"] or counts["pending"]) and not is_time_boxed:
        summary += "\nOther workers have the runs that are left."
    means = encoders.seeds_table(runs) if key == "accuracy" else ""
    return tables.join(_runs_table(title, columns, runs), _answers_table(runs), means, summary)


def _answers_table(runs: Sequence[Result]) -> str:
    def share(name: str, key: str) -> tables.Column:
        return lambda valid: figure(key, ".1%")(valid.get("answers", {}).get(name, {}))

    columns: dict[str, tables.Column] = {
        "greedy": lambda valid: figure("greedy", ".1%")(valid.get("answers", {})),
        "pass@1 at 1": share("pass@1", "at_1"),
        **{name: share(name, "tuned") for name in ("pass@1", "pass@4", "pass@16")},
    }
    shown = {name: x for name, x in columns.items() if any(x(_valid(run)) for run in runs)}
    title = "Validation answers, at temperature 1 and at each figure's best temperature"
    return _runs_table(title, shown, runs) if shown else ""


def _runs_table(title: str, columns: dict[str, tables.Column], runs: Sequence[Result]) -> str:
    def row(run: Result) -> list[str]:
        cells = [column(_valid(run)) or "-" for column in columns.values()]
        return [run["name"], run["status"], *cells]

    return tables.by_corpus(title, ["run", "status", *columns], runs, row)


def _valid(run: Result) -> Result:
    return (run["results"] or {}).get("valid", {})


def _figure_key(runs: Sequence[Result]) -> str | None:
    """Returns the key of the figure that the runs are judged by, or `None` for word vectors."""
    results = [run["results"].get("valid", {}) for run in runs if run["results"]]
    if not results:
        return "perplexity"
    return next((key for key in _LAYOUTS if any(key in result for result in results)), None)


def _plan_table(runs: Sequence[Result]) -> str:
    """Returns each run's status, and the time that it still needs."""
    rows = [[run["name"], run["status"], tables.duration(run["seconds"])] for run in runs]
    lines = [tables.table("Plan", ["run", "status", "estimate"], rows), ""]
    lines += [f"{run['name']}: {run['error']}" for run in runs if run["error"]]
    left = [run["seconds"] for run in runs if run["status"] in ("started", "pending")]
    total = f": about {tables.duration(sum(left))} for one worker on this machine" if left else ""
    lines.append(f"{len(left)} of {len(runs)} runs to go{total}.")
    return "\n".join(lines)


@command.define(
    "search",
    Flag("workdir", str, None, "the search's folder", "FOLDER", required=True),
    CONFIG,
    Flag("budget", float, None, "runs for the first kl and its rivals (default 10)", "RUNS"),
    Flag("families", str, None, "those to try (default alpha,beta,gamma)", "A,B"),
    Flag("powers", str, None, "the range to try (default 0.5,2; of a share, 0.1,0.9)", "LOW,HIGH"),
    METRIC,
    Flag("bucket", int, None, "minimise this bucket's loss; -1 is the rarest", "N"),
    Flag(
        "cap", float, None, "with --bucket, overall loss allowed above kl's (default 0.02)", "NATS"
    ),
    Flag("seeds", int, None, "fresh seeds that confirm the winner (default 5)", "N"),
    _TOGETHER,
    MAX_MINUTES,
    JSON,
)
def _search(flags: FlagValues) -> None:
    """Find the best family and power, and test them against kl."""
    found = pdlm.search(
        _given_config(flags),
        flags.workdir,
        budget=flags.budget,
        families=None if flags.families is None else flags.families.replace(" ", "").split(","),
        powers=command.numbers_from(flags, "powers") or None,
        metric=flags.metric,
        bucket=flags.bucket,
        cap=flags.cap,
        seeds=flags.seeds,
        together=flags.together,
        max_minutes=flags.max_minutes,
    )
    print(to_json(found) if flags.json else _search_tables(found))
    if found.get("confirmation"):
        say(f"The best trial's folder is {Path(flags.workdir, 'runs', found['winner']['name'])}")


def _search_tables(state: Result) -> str:
    """Returns a search's trials, its confirmation and its verdict."""
    from pdlm.study.report import search_tables  # It brings JAX.

    parts = []
    for found in search_tables(dict(state)):
        table = tables.table(found.title, [name for _, name in found.columns], found.rows)
        parts.append(f"{table}\n{textwrap.fill(found.caption, tables.LINE_WIDTH)}")
    if "verdict" not in state:
        return tables.join(*parts, "The search has no verdict yet.")
    steps = state["steps"] + state.get("kl_steps", 0)
    spent = f"The trials took the steps of {steps / state['steps_per_run']:.1f} runs."
    return tables.join(*parts, textwrap.fill(f"{spent} {state['summary']}", tables.LINE_WIDTH))


@command.define(
    "report",
    Flag("workdir", str, None, "its folder", "FOLDER", required=True),
    Flag("output", str, None, "the report's folder, if not report/ in that one", "FOLDER"),
    METRIC,
)
def _report(flags: FlagValues) -> None:
    """Write the tables and figures of a run, a sweep or a search."""
    print(pdlm.report(flags.workdir, flags.output, metric=flags.metric))


def _given_config(flags: FlagValues, study: str | None = None) -> "Config | None":
    """Returns the config that the flags describe, or `None` if they leave it to the folder."""
    from pdlm.study import StudyFolder, config_for, with_fields

    overrides = command.overrides_from(flags)
    name = flags.config if flags["config"].present else None
    if name is None and not overrides:
        return None
    if name is None and (stored := StudyFolder(flags.workdir).find_plan()):
        return with_fields(stored.base, overrides)
    return config_for(study, name, overrides)
