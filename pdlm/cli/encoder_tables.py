"""The results of encoders and taggers as text for a terminal."""

import re
from collections.abc import Mapping, Sequence

from pdlm.cli.tables import Result, by_frequency, table
from pdlm.system import number


def pretraining(by_split: Mapping[str, Result]) -> str:
    """Returns tables of each split's cross-entropy: beside the unigram model's, and by bucket."""
    names = {
        "raw": "cross_entropy",
        "calibrated": "calibrated_cross_entropy",
        "unigram model": "unigram_cross_entropy",
        "next-sentence accuracy": "next_sentence_accuracy",
    }
    shown = {title: name for title, name in names.items() if name in by_split["valid"]}
    rows = [
        [split, f"{result['tokens']:,}", *(number(result[name], 3) for name in shown.values())]
        for split, result in by_split.items()
    ]
    overall = table("Cross-entropy in nats", ["split", "tokens", *shown], rows)
    return "\n\n".join([overall, *(by_frequency(*pair) for pair in by_split.items())])


def tagging(by_split: Mapping[str, Result]) -> str:
    """Returns tables of each split's accuracy: overall, on unseen words, and by bucket."""

    def share(row: Result) -> str:
        return f"{row['accuracy']:.2%}" if row["tokens"] else "empty"

    rows = [
        [split, f"{result['tokens']:,}", share(result), share(result["unknown"])]
        for split, result in by_split.items()
    ]
    parts = [table("UPOS accuracy", ["split", "tokens", "all words", "unseen words"], rows)]
    for split, result in by_split.items():
        parts.append(by_frequency(split, result, "Accuracy", {"accuracy": share}, "unseen"))
    return "\n\n".join(parts)


def over_seeds(runs: Sequence[Result]) -> str:
    """Returns a table of a sweep of taggers, with one row for all seeds of each point."""
    from pdlm.study import points, statistics  # They bring JAX and SciPy.

    def accuracies(run: Result) -> list[float | None]:
        valid, test = run["results"]["valid"], run["results"]["test"]
        parts = [valid, test, test["buckets"][-1], test["unknown"]]
        return [100 * part["accuracy"] if part["tokens"] else None for part in parts]

    taggers = [run for run in runs if "accuracy" in (run["results"] or {}).get("valid", {})]
    rows = []
    for seeds in points.by_point(taggers, lambda run: run["fields"]):
        by_column = zip(*map(accuracies, seeds), strict=True)
        means = [statistics.over_seeds(values, ".2f") for values in by_column]
        name = re.sub(r",seed=\d+", "", seeds[0]["name"])
        rows.append([name, str(len(seeds)), *means])
    columns = ["run", "seeds", "valid", "test", "rarest bucket", "unseen words"]
    return table("Accuracy in %, over seeds; the last two are of test", columns, rows)
