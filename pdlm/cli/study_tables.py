"""Sweeps and searches as text for a terminal."""

import collections
import textwrap
from collections.abc import Callable, Sequence

from pdlm.cli import encoder_tables
from pdlm.cli.tables import Result, table
from pdlm.system import number

_SHOWN: dict[str | None, tuple[str, dict[str, str], Callable[[float], str]]] = {
    "perplexity": (
        "Validation perplexity",
        {"raw": "perplexity", "calibrated": "calibrated_perplexity"},
        lambda value: number(value, 2),
    ),
    "cross_entropy": (
        "Validation cross-entropy in nats",
        {"raw": "cross_entropy", "calibrated": "calibrated_cross_entropy"},
        lambda value: number(value, 3),
    ),
    "accuracy": ("Validation accuracy", {"all words": "accuracy"}, "{:.2%}".format),
    None: ("Word vectors", {}, str),
}


def sweep(runs: Sequence[Result]) -> str:
    """Each run's status and validation figures; for taggers, also their means over seeds."""
    found = measure(runs)
    title, columns, form = _SHOWN[found]
    rows = []
    for run in runs:
        valid = (run["results"] or {}).get("valid", {})
        shown = [form(valid[name]) if name in valid else "-" for name in columns.values()]
        rows.append([run["name"], run["status"], *shown])
    lines = [table(title, ["run", "status", *columns], rows)]
    if found == "accuracy":
        lines += ["", encoder_tables.over_seeds(runs)]
    counts = collections.Counter(run["status"] for run in runs)
    lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items()) + "."]
    if counts["started"] or counts["pending"]:
        lines.append("Other workers have the runs that are left.")
    return "\n".join(lines)


def measure(runs: Sequence[Result]) -> str | None:
    """What the runs are judged by; `None` if they are all word vectors."""
    valid = [run["results"].get("valid", {}) for run in runs if run["results"]]
    found = (name for name in _SHOWN if any(name in result for result in valid))
    return next(found, None if valid else "perplexity")


def plan(runs: Sequence[Result]) -> str:
    """Each run's status, and the time that it still needs."""
    rows = [[run["name"], run["status"], _duration(run["seconds"])] for run in runs]
    left = [run["seconds"] for run in runs if run["status"] in ("started", "pending")]
    lines = [table("Plan", ["run", "status", "estimate"], rows), ""]
    lines += [f"{run['name']}: {run['error']}" for run in runs if run["error"]]
    total = f": about {_duration(sum(left))} for one worker on this machine" if left else ""
    return "\n".join([*lines, f"{len(left)} of {len(runs)} runs to go{total}."])


def search(state: Result) -> str:
    """The trials, the confirmation and the verdict."""
    from pdlm.study.report import search_tables  # It brings JAX.

    parts = [table(t.title, [name for _, name in t.columns], t.rows) for t in search_tables(state)]
    spent = f"The trials took the steps of {state['steps'] / state['steps_per_run']:.1f} runs."
    return "\n\n".join([*parts, textwrap.fill(f"{spent} {state['summary']}", 100)])


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 1):.0f} s" if seconds else "-"
