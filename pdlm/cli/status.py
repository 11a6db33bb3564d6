"""`pdlm status`, and its text for a terminal."""

import textwrap

from absl.flags import FlagValues

import pdlm
from pdlm.cli.command import JSON, Command, Flag
from pdlm.cli.study_tables import LINE_WIDTH, by_corpus, duration
from pdlm.cli.tables import Result
from pdlm.system import number, to_json

_HEADER = ["run", "status", "step", "of", "best", "time left"]


def _status(flags: FlagValues) -> None:
    found = pdlm.status(flags.workdir)
    print(to_json(found) if flags.json else _describe(found))


def _describe(found: Result) -> str:
    runs = found["runs"]
    title = f"The {found['kind']} {'has' if _has_ended(found) else 'is'} {found['status']}."
    lines = [by_corpus(title, _HEADER, runs, _row), ""]
    lines += [f"{run['name']}: {run['error']}" for run in runs if run["error"]]
    if found["kind"] != "run":
        lines.append(", ".join(f"{count} {name}" for name, count in found["counts"].items()) + ".")
    if best := found["best"]:
        where = "" if found["kind"] == "run" else f" of {best['run']}"
        lines.append(
            f"Best validation {best['figure'].replace('_', ' ')}: {_figure(best)}, at step "
            f"{best['step']:,}{where}."
        )
    if found.get("summary"):
        lines.append(textwrap.fill(found["summary"], LINE_WIDTH))
    if not _has_ended(found):
        lines.append(_time_left(found))
    if found["status"] == "stopped":
        lines.append("No process is training it. The command that started it continues it.")
    return "\n".join(lines).rstrip()


def _has_ended(found: Result) -> bool:
    return found["status"] not in ("running", "stopped")


def _row(run: Result) -> list[str]:
    steps = [f"{run[key]:,}" if run[key] else "-" for key in ("step", "last_step")]
    best = _figure(run["best"]) if run["best"] else "-"
    seconds = "?" if run["seconds_left"] is None else duration(run["seconds_left"])
    return [run["name"], run["status"], *steps, best, seconds]


def _figure(best: Result) -> str:
    if best["figure"] == "accuracy":
        return f"{best['value']:.2%}"
    return number(best["value"], 2 if best["figure"].endswith("perplexity") else 3)


def _time_left(found: Result) -> str:
    if found["seconds_left"] is None:
        return "Time left: not known, since no step has been timed yet."
    if not found["seconds_left"]:
        return "Time left: all steps are taken, and the last evaluation remains."
    sooner = " Some runs may end early." if found["may_end_sooner"] else ""
    workers = f" with these {found['workers']} workers" if found["workers"] > 1 else ""
    left = duration(found["seconds_left"])
    return f"Time left: about {left}{workers}, without launches.{sooner}"


COMMAND = Command(
    "status",
    "Show how far a run, a sweep or a search has come.",
    _status,
    [Flag("workdir", str, None, "its folder", "FOLDER", required=True), JSON],
)
