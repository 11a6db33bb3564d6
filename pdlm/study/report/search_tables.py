"""A search's trials and its confirmation, as the terminal and the report both show them."""

from collections.abc import Iterator

from pdlm.objective import family_label
from pdlm.study.plan import JsonObject
from pdlm.study.report import cells
from pdlm.study.report.formats import Table, headings

# The columns of differences, by their key in `search.json`.
_DIFFERENCES = {
    "minus_kl": "minus kl, nats",
    "overall_minus_kl": "overall minus kl",
    "minus_tempered_kl": "minus kl at its best temperature",
}


def search_tables(state: JsonObject) -> Iterator[Table]:
    """Yields the table of the trials and, if there is one, that of the confirmation.

    Args:
        state: The content of `search.json`.
    """
    is_bucket = "perplexity" not in state["target"]
    yield _trials(state, is_bucket)
    if state.get("confirmation"):
        yield _confirmation(state, is_bucket)


def _trials(state: JsonObject, is_bucket: bool) -> Table:
    differences = ["minus_kl", "overall_minus_kl"] if is_bucket else ["minus_kl"]
    rows = [
        [
            family_label(trial["family"], trial["power"]),
            trial["status"],
            f"{trial['steps']:,}",
            _value(trial["value"], is_bucket),
            *(_nats(trial[key]) for key in differences),
        ]
        for trial in state["trials"]
    ]
    columns = headings("trial", "status", "steps", state["target"])
    columns += headings(*(_DIFFERENCES[key] for key in differences))
    caption = (
        f"In order, on validation and one seed. A whole run takes {state['steps_per_run']:,} "
        "steps. A pruned trial is compared with kl at the step where it was stopped."
    )
    return Table("trials", "Trials", caption, columns, rows, labels=2)


def _confirmation(state: JsonObject, is_bucket: bool) -> Table:
    differences = list(_DIFFERENCES) if is_bucket else ["minus_kl"]
    rows = [
        [
            str(record["seed"]),
            _value(record["winner"], is_bucket),
            _value(record["kl"], is_bucket),
            *(_nats(record[key]) for key in differences),
        ]
        for record in state["confirmation"]
    ]
    columns = headings("seed", "winner", "kl", *(_DIFFERENCES[key] for key in differences))
    caption = f"Validation {state['target']}, on seeds that no trial used."
    return Table("confirmation", "Confirmation", caption, columns, rows)


def _value(value: float | None, is_bucket: bool) -> str:
    return cells.plain(value, digits=3 if is_bucket else 2)


def _nats(value: float | None) -> str:
    return cells.NONE if value is None else f"{value:+.4f}"
