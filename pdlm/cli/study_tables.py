"""Sweeps and searches as text for a terminal."""

import collections
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pdlm.cli import encoder_tables
from pdlm.cli.tables import Result, table
from pdlm.system import number

_UNITS = {"days": 86400, "h": 3600, "min": 60}  # in seconds
LINE_WIDTH = 100


class _Layout(NamedTuple):
    """How a sweep's table shows one kind of result."""

    title: str
    columns: dict[str, str]  # a result's keys, by heading
    to_text: Callable[[float | None], str]


def _per_cent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


# By the key that marks a result as being of that kind. The first that fits is taken.
_LAYOUTS = {
    "perplexity": _Layout(
        "Validation perplexity",
        {
            "raw": "perplexity",
            "calibrated": "calibrated_perplexity",
            "tempered": "tempered_perplexity",
        },
        lambda value: number(value, 2),
    ),
    "cross_entropy": _Layout(
        "Validation cross-entropy in nats",
        {"raw": "cross_entropy", "calibrated": "calibrated_cross_entropy"},
        lambda value: number(value, 3),
    ),
    "accuracy": _Layout("Validation accuracy", {"all words": "accuracy"}, _per_cent),
}
_VECTORS_LAYOUT = _Layout("Word vectors", {}, str)


def sweep(runs: Sequence[Result], is_time_boxed: bool = False) -> str:
    """Returns each run's status and validation figures. Taggers also get their means over seeds."""
    key = measure(runs)
    layout = _LAYOUTS[key] if key else _VECTORS_LAYOUT
    rows = []
    for run in runs:
        valid = (run["results"] or {}).get("valid", {})
        row = [run["name"], run["status"]]
        for name in layout.columns.values():
            row.append(layout.to_text(valid[name]) if name in valid else "-")
        rows.append(row)
    lines = [table(layout.title, ["run", "status", *layout.columns], rows)]
    if key == "accuracy":
        lines += ["", encoder_tables.over_seeds(runs)]
    counts = collections.Counter(run["status"] for run in runs)
    lines += ["", ", ".join(f"{count} {status}" for status, count in counts.items()) + "."]
    if (counts["started"] or counts["pending"]) and not is_time_boxed:
        lines.append("Other workers have the runs that are left.")
    return "\n".join(lines)


def measure(runs: Sequence[Result]) -> str | None:
    """Returns the key of the figure that the runs are judged by, or `None` for word vectors."""
    results = [run["results"].get("valid", {}) for run in runs if run["results"]]
    if not results:
        return "perplexity"
    return next((key for key in _LAYOUTS if any(key in result for result in results)), None)


def plan(runs: Sequence[Result]) -> str:
    """Returns each run's status, and the time that it still needs."""
    rows = [[run["name"], run["status"], duration(run["seconds"])] for run in runs]
    lines = [table("Plan", ["run", "status", "estimate"], rows), ""]
    lines += [f"{run['name']}: {run['error']}" for run in runs if run["error"]]
    left = [run["seconds"] for run in runs if run["status"] in ("started", "pending")]
    total = f": about {duration(sum(left))} for one worker on this machine" if left else ""
    lines.append(f"{len(left)} of {len(runs)} runs to go{total}.")
    return "\n".join(lines)


def search(state: Result) -> str:
    """Returns a search's trials, its confirmation and its verdict."""
    from pdlm.study.report import search_tables  # It brings JAX.

    parts = []
    for found in search_tables(dict(state)):
        parts.append(table(found.title, [name for _, name in found.columns], found.rows))
    if any(trial["status"] == "pruned" for trial in state["trials"]):
        parts.append(
            "Each trial is compared with the first. A pruned one fell behind the best so far, and\n"
            "is compared at its last step, without temperatures."
        )
    if "verdict" not in state:
        return "\n\n".join([*parts, "The search has no verdict yet."])
    steps = state["steps"] + state.get("kl_steps", 0)
    spent = f"The trials took the steps of {steps / state['steps_per_run']:.1f} runs."
    parts.append(textwrap.fill(f"{spent} {state['summary']}", LINE_WIDTH))
    return "\n\n".join(parts)


def duration(seconds: float | None) -> str:
    """Returns a length of time in a unit that suits it, or a dash for none."""
    if not seconds:
        return "-"
    for unit, size in _UNITS.items():
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 1):.0f} s"
