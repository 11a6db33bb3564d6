"""The commands that work on many runs."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from absl.flags import FlagValues

import pdlm
from pdlm.cli import study_tables
from pdlm.cli.command import CONFIG, JSON, MAX_MINUTES, Command, Flag, numbers_from, overrides_from
from pdlm.cli.tables import Result
from pdlm.errors import UserError
from pdlm.system import say, to_json

if TYPE_CHECKING:
    from pdlm.config import Config


_STUDIES = "table2, table3, table5, figure1, figure4, mnih_teh, noise, corruption"
_TOGETHER = Flag("together", int, None, "runs to train at once (default: by the device)", "N")


def _sweep(flags: FlagValues) -> None:
    from pdlm.study import parse_grid

    runs = pdlm.sweep(
        _given_config(flags, flags.study),
        flags.workdir,
        grid=parse_grid(flags.grid or []),
        study=flags.study,
        rates=numbers_from(flags, "rates"),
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
        print(study_tables.plan(runs))
    else:
        print(study_tables.sweep(runs, is_time_boxed=flags.max_minutes is not None))
    if not flags.dry_run:
        if any(run["results"] for run in runs):
            _suggest_next_command(flags, runs)
        _require_no_failure(runs)


def _suggest_next_command(flags: FlagValues, runs: Sequence[Result]) -> None:
    same_flags = f"--workdir={shlex.quote(flags.workdir)}"
    for plugin in flags.plugin or ():
        same_flags += f" --plugin={shlex.quote(plugin)}"
    measure = study_tables.measure(runs)
    if measure is None:
        say(f"For their scores, run: pdlm vectors evaluate {same_flags} ...")
    else:
        say(f"For tables and figures, run: pdlm report {same_flags}")


def _require_no_failure(runs: Sequence[Result]) -> None:
    if failed := [run for run in runs if run["status"] == "failed"]:
        raise UserError(
            f"{len(failed)} of {len(runs)} runs failed, first {failed[0]['name']}: "
            f"{failed[0]['error']} After mending the cause, --retry runs them again. "
            "--drop=NAME gives one up."
        )


def _search(flags: FlagValues) -> None:
    found = pdlm.search(
        _given_config(flags),
        flags.workdir,
        budget=flags.budget,
        families=None if flags.families is None else flags.families.replace(" ", "").split(","),
        powers=numbers_from(flags, "powers") or None,
        bucket=flags.bucket,
        cap=flags.cap,
        seeds=flags.seeds,
        together=flags.together,
        max_minutes=flags.max_minutes,
    )
    print(to_json(found) if flags.json else study_tables.search(found))
    if found.get("confirmation"):
        say(f"The best trial's folder is {Path(flags.workdir, 'runs', found['winner']['name'])}")


def _report(flags: FlagValues) -> None:
    print(pdlm.report(flags.workdir, flags.output))


def _given_config(flags: FlagValues, study: str | None = None) -> "Config | None":
    """Returns the config that the flags describe, or `None` if they leave it to the folder."""
    from pdlm.study import StudyFolder, changed, config_for

    overrides = overrides_from(flags)
    name = flags.config if flags["config"].present else None
    if name is None and not overrides:
        return None
    if name is None and (stored := StudyFolder(flags.workdir).find_plan()):
        return changed(stored.base, overrides)
    return config_for(study, name, overrides)


ALL = [
    Command(
        "sweep",
        "Train a grid of runs, or a named study.",
        _sweep,
        [
            Flag("workdir", str, None, "the sweep's folder", "FOLDER", required=True),
            CONFIG,
            Flag("grid", list, None, "a field and its values; give one for each", "FIELD=V1,V2"),
            Flag("study", str, None, f"{_STUDIES} or a .py file", "NAME"),
            Flag("rates", str, None, "learning rates to try on each point's first seed", "R1,R2"),
            Flag("workers", int, 1, "processes, each with a GPU or a share of the cores", "N"),
            Flag("retry", bool, False, "run the points that failed again"),
            Flag("drop", list, None, "give up a run that can never finish; may repeat", "NAME"),
            Flag("dry_run", bool, False, "only show the plan, and estimate its time"),
            _TOGETHER,
            MAX_MINUTES,
            JSON,
        ],
    ),
    Command(
        "search",
        "Find the best family and power, and test them against kl.",
        _search,
        [
            Flag("workdir", str, None, "the search's folder", "FOLDER", required=True),
            CONFIG,
            Flag(
                "budget", float, None, "runs for the first kl and its rivals (default 10)", "RUNS"
            ),
            Flag("families", str, None, "those to try (default alpha,beta,gamma)", "A,B"),
            Flag("powers", str, None, "the range to try (default 0.5,2)", "LOW,HIGH"),
            Flag("bucket", int, None, "minimise this bucket's loss; -1 is the rarest", "N"),
            Flag(
                "cap",
                float,
                None,
                "with --bucket, overall loss allowed above kl's (default 0.02)",
                "NATS",
            ),
            Flag("seeds", int, None, "fresh seeds that confirm the winner (default 5)", "N"),
            _TOGETHER,
            MAX_MINUTES,
            JSON,
        ],
    ),
    Command(
        "report",
        "Write the tables and figures of a run, a sweep or a search.",
        _report,
        [
            Flag("workdir", str, None, "its folder", "FOLDER", required=True),
            Flag("output", str, None, "the report's folder, if not report/ in that one", "FOLDER"),
        ],
    ),
]
