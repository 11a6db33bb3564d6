"""Sweeps and searches as text for a terminal."""

import collections
import textwrap
from collections.abc import Sequence

from pdlm.cli.tables import Result, table
from pdlm.console import number


def sweep(runs: Sequence[Result]) -> str:
    """Each run's status and validation perplexities."""
    rows = []
    for run in runs:
        valid = run["results"] and run["results"].get("valid")
        names = ("perplexity", "calibrated_perplexity")
        shown = [number(valid[name], 2) if valid else "-" for name in names]
        rows.append([run["name"], run["status"], *shown])
    lines = [table("Validation perplexity", ["run", "status", "raw", "calibrated"], rows)]
    if has_only_vectors(runs):
        lines = [table("Word vectors", ["run", "status"], [row[:2] for row in rows])]
    counts = collections.Counter(run["status"] for run in runs)
    lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items()) + "."]
    if counts["started"] or counts["pending"]:
        lines.append("Other workers have the runs that are left.")
    return "\n".join(lines)


def has_only_vectors(runs: Sequence[Result]) -> bool:
    return {"valid" in run["results"] for run in runs if run["results"]} == {False}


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
    from pdlm.study.report.search_tables import search_tables  # It brings JAX.

    parts = [table(t.title, [name for _, name in t.columns], t.rows) for t in search_tables(state)]
    spent = f"The trials took the steps of {state['steps'] / state['steps_per_run']:.1f} runs."
    return "\n\n".join([*parts, textwrap.fill(f"{spent} {state['summary']}", 100)])


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 1):.0f} s" if seconds else "-"
