"""The results of encoders and taggers as text for a terminal."""

import re
from collections.abc import Mapping, Sequence

from pdlm.cli.tables import Result, by_frequency, table
from pdlm.console import number


def pretraining(by_split: Mapping[str, Result]) -> str:
    """Each split's cross-entropy beside the unigram model's, then by bucket."""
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
    """Each split's accuracy overall and on unseen words, then by bucket."""

    def share(row: Result) -> str:
        return f"{row['accuracy']:.2%}" if row["tokens"] else "empty"

    rows = [
        [split, f"{result['tokens']:,}", share(result), share(result["unknown"])]
        for split, result in by_split.items()
    ]
    parts = [table("UPOS accuracy", ["split", "tokens", "all words", "unseen words"], rows)]
    for split, result in by_split.items():
        parts.append(by_frequency(split, result, "Accuracy", {"accuracy": share}))
    return "\n\n".join(parts)


def over_seeds(runs: Sequence[Result]) -> str:
    """A row for each point of a sweep of taggers, seeds aside."""
    from pdlm.study import statistics  # It brings SciPy.

    groups: dict[str, tuple[str, list[list[float | None]]]] = {}
    for run in runs:
        if "accuracy" not in (valid := (run["results"] or {}).get("valid", {})):
            continue
        test, name = run["results"]["test"], re.sub(r",seed=\d+", "", run["name"])
        parts = [valid, test, test["buckets"][-1], test["unknown"]]
        point = repr(sorted((run["fields"] | {"seed": 0}).items()))
        _, seeds = groups.setdefault(point, (name, []))
        seeds.append([100 * part["accuracy"] if part["tokens"] else None for part in parts])
    rows = []
    for name, seeds in groups.values():
        means = [statistics.over_seeds(column, ".2f") for column in zip(*seeds, strict=True)]
        rows.append([name, str(len(seeds)), *means])
    columns = ["run", "seeds", "valid", "test", "rarest bucket", "unseen words"]
    return table("Accuracy in %, over seeds; the last two are of test", columns, rows)
