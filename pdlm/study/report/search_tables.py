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
    is_bucket = "bucket" in state["target"]
    if state["trials"]:
        yield _trials(state, is_bucket)
    if state.get("confirmation"):
        yield _confirmation(state, is_bucket)


def _trials(state: JsonObject, is_bucket: bool) -> Table:
    differences = ["minus_kl", "overall_minus_kl"] if is_bucket else ["minus_kl"]
    is_tempered = "tempered" in state["target"]  # Only a finished run has that figure.
    tuning = [key for key in ("learning_rate", "output_scale") if key in state["trials"][0]]
    rows = [
        [
            family_label(trial["family"], trial["power"]),
            trial["status"],
            *(f"{trial[key]:g}" for key in tuning),
            f"{trial['steps']:,}",
            _value(None if is_tempered and trial["status"] == "pruned" else trial["value"], state),
            *(_nats(trial[key]) for key in differences),
        ]
        for trial in state["trials"]
    ]
    columns = headings(
        "trial", "status", *(key.replace("_", " ") for key in tuning), "steps", state["target"]
    )
    columns += headings(*(_heading(key, state) for key in differences))
    caption = "In order, on validation and one seed. Differences are from the first row."
    if any(trial["status"] == "pruned" for trial in state["trials"]):
        caption += " A pruned trial was stopped early, and is compared at that step, untempered."
    return Table("trials", "Trials", caption, columns, rows, labels=2)


def _confirmation(state: JsonObject, is_bucket: bool) -> Table:
    differences = list(_DIFFERENCES) if is_bucket else ["minus_kl"]
    rows = [
        [
            str(record["seed"]),
            _value(record["winner"], state),
            _value(record["kl"], state),
            *(_nats(record[key]) for key in differences),
        ]
        for record in state["confirmation"]
    ]
    columns = headings("seed", "winner", "kl", *(_heading(key, state) for key in differences))
    caption = f"Validation {state['target']}, on seeds that no trial used."
    return Table("confirmation", "Confirmation", caption, columns, rows)


def _heading(key: str, state: JsonObject) -> str:
    return "error rate minus kl's" if state["target"] == "accuracy" else _DIFFERENCES[key]


def _value(value: float | None, state: JsonObject) -> str:
    return cells.plain(value, digits=2 if "perplexity" in state["target"] else 3)


def _nats(value: float | None) -> str:
    return cells.NONE if value is None else f"{value:+.4f}"
