"""A search's trials and its confirmation, as the terminal and the report both show them."""

from collections.abc import Iterator, Mapping
from typing import Any

from pdlm.objective import family_label
from pdlm.study.report import cells
from pdlm.study.report.formats import Table


def search_tables(state: Mapping[str, Any]) -> Iterator[Table]:
    """From what `search.json` holds."""
    digits = 2 if "perplexity" in state["target"] else 3
    rows = [
        [
            family_label(trial["family"], trial["power"]),
            trial["status"],
            f"{trial['steps']:,}",
            cells.plain(trial["value"], digits),
            *(_nats(trial[key]) for key in ("minus_kl", "overall_minus_kl")[: digits - 1]),
        ]
        for trial in state["trials"]
    ]
    names = ["trial", "status", "steps", state["target"], "minus kl, nats", "overall minus kl"]
    caption = (
        f"In order, on validation and one seed. A whole run takes {state['steps_per_run']:,} "
        "steps. A pruned trial is compared with kl at the step where it was stopped."
    )
    yield Table(
        "trials", "Trials", caption, [("", n) for n in names[: len(rows[0])]], rows, labels=2
    )

    if pairs := state.get("confirmation"):
        columns = {"minus_kl": "minus kl, nats"}
        if "temperature" in pairs[0]:
            columns["overall_minus_kl"] = "overall minus kl"
            columns["minus_tempered_kl"] = "minus kl at its best temperature"
        rows = [
            [
                str(pair["seed"]),
                *(cells.plain(pair[key], digits) for key in ("winner", "kl")),
                *(_nats(pair[key]) for key in columns),
            ]
            for pair in pairs
        ]
        header = [("", name) for name in ("seed", "winner", "kl", *columns.values())]
        caption = f"Validation {state['target']}, on seeds that no trial used."
        yield Table("confirmation", "Confirmation", caption, header, rows)


def _nats(value: float | None) -> str:
    return cells.NONE if value is None else f"{value:+.4f}"
