"""Results as text for a terminal."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pdlm.system import number, visible

Result = Mapping[str, Any]  # JSON, as in `results.json`
Column = Callable[[Result], str | None]  # gives a cell, or `None` if the result has no such figure


def results(by_split: Mapping[str, Result]) -> str:
    """Returns tables of each split's figures, with the fair ones first, and of its buckets."""
    overall = [
        _figures("For comparing objectives", by_split, _FAIR),
        _figures("Untempered perplexity", by_split, _UNTEMPERED),
    ]
    buckets = [by_frequency(split, result) for split, result in by_split.items()]
    return "\n\n".join([*filter(None, overall), *buckets])


def _figure(name: str, digits: int) -> Column:
    return lambda result: number(result[name], digits) if result.get(name) is not None else None


def _perplexity(name: str) -> Column:
    return lambda result: number(result[name], 2) if name in result else None  # `None` is infinity.


def _share(name: str) -> Column:
    return lambda result: f"{result[name]:.2%}" if result.get(name) is not None else None


def _unknown_share(result: Result) -> str | None:
    unknown = result.get("unknown", {}).get("tokens")
    return f"{unknown / result['tokens']:.2%}" if unknown else None


def _if_unknown(column: Column) -> Column:
    return lambda result: column(result) if _unknown_share(result) else None


_FAIR = {
    "tempered perplexity": _figure("tempered_perplexity", 2),
    "of known words": _if_unknown(_figure("tempered_known_perplexity", 2)),
    "unknown words": _unknown_share,
    "temperature": _figure("temperature", 3),
    "accuracy": _share("accuracy"),
    "bits per byte": _figure("bits_per_byte", 3),
}
_UNTEMPERED: dict[str, Column] = {
    "tokens": lambda result: f"{result['tokens']:,}" if "tokens" in result else None,
    "raw": _perplexity("perplexity"),
    "calibrated": _perplexity("calibrated_perplexity"),
    "of known words": _if_unknown(_figure("known_perplexity", 2)),
    "counterpart": _perplexity("counterpart_perplexity"),
}


def _figures(title: str, by_split: Mapping[str, Result], columns: Mapping[str, Column]) -> str:
    """Returns a table of those columns that some split has. It is empty if there are none."""
    named = {}
    for split, result in by_split.items():
        named[split] = result
        if "start" in result:
            sizes = {"tokens": result["tokens"], "unknown": result["unknown"]}
            named[f"{split}, before training"] = result["start"] | sizes
    shown = {name: show for name, show in columns.items() if any(map(show, named.values()))}
    rows = [
        [name, *(show(result) or "-" for show in shown.values())] for name, result in named.items()
    ]
    return table(title, ["split", *shown], rows) if shown else ""


def adapted(split: str, result: Result) -> str:
    """Returns the tables of a model that adapted to the text, with that word in every title."""
    figures = {
        "tokens": _UNTEMPERED["tokens"],
        "adapted": _UNTEMPERED["raw"],
        "of known words": _UNTEMPERED["of known words"],
        "unknown words": _unknown_share,
        "bits per byte": _FAIR["bits per byte"],
    }
    title = f"Adapted perplexity (--adapt={result['adapted']})"
    overall = _figures(title, {split: result}, figures)
    columns = {"adapted": _entropy("cross_entropy")}
    buckets = by_frequency(split, result, "Adapted cross-entropy in nats", columns)
    caution = "Compare these only with other adapted figures, and not with the paper's."
    return "\n\n".join([overall, buckets, caution])


def _entropy(name: str) -> Callable[[Result], str]:
    return lambda bucket: number(bucket[name], 3) if bucket["tokens"] else "empty"


_ENTROPIES = {"raw": _entropy("cross_entropy"), "calibrated": _entropy("calibrated_cross_entropy")}


def by_frequency(
    split: str,
    result: Result,
    measure: str = "Cross-entropy in nats",
    columns: Mapping[str, Callable[[Result], str]] = _ENTROPIES,
    unknown: str = "unknown",
) -> str:
    """Returns a table with a row for each bucket, and one for unknown words if there are any."""
    named = [(str(index), bucket) for index, bucket in enumerate(result["buckets"])]
    if result["unknown"]["tokens"]:
        named.append((unknown, result["unknown"] | {"counts": None}))
    rows = [
        [
            name,
            "{:,}-{:,}".format(*bucket["counts"]) if bucket["counts"] else "-",
            *(f"{bucket[size]:,}" for size in ("types", "tokens")),
            *(show(bucket) for show in columns.values()),
        ]
        for name, bucket in named
    ]
    is_published = result.get("step", 0) is None  # Its training text is not known.
    header = [
        "bucket",
        "count in this text" if is_published else "training count",
        "types",
        "tokens",
        *columns,
    ]
    return table(f"{measure} by word frequency, {split}", header, rows)


def corpus(summary: Result) -> str:
    """Returns a table of each split's size and its share of unknown words."""
    rows = [
        [split, f"{tokens:,}", f"{summary['unknown'][split] / tokens:.2%}"]
        for split, tokens in summary["tokens"].items()
    ]
    title = f"{summary['vocabulary']:,} words, ready in {summary['folder']}"
    return table(title, ["split", "tokens", "unknown"], rows)


def score(row: Result) -> str:
    """Returns a line's log-probability and token count, and each token's if the row has them."""
    lines = [f"{row['log_prob']:.6f}\t{row['tokens']}"]
    if "words" in row:
        for word, value, unknown in zip(
            row["words"], row["log_probs"], row["unknown"], strict=True
        ):
            mark = "\tunknown" if unknown else ""
            lines.append(f"\t{value:.6f}\t{visible(word) if 'text' in row else word}{mark}")
    return "\n".join(lines)


def score_records(rows: Iterable[Result], per_token: bool) -> tuple[list[str], Iterator[Result]]:
    """Returns the columns of a CSV file, and a record for each line or for each token."""
    if per_token:
        return ["line", "word", "log_prob", "unknown"], (
            {"line": line, "word": word, "log_prob": value, "unknown": int(unknown)}
            for line, row in enumerate(rows, 1)
            for word, value, unknown in zip(
                row["words"], row["log_probs"], row["unknown"], strict=True
            )
        )
    figures = ["log_prob", "tokens", "unknown_tokens"]
    return ["line", "text", *figures], (
        {"line": line, "text": row.get("text", " ".join(row["words"][:-1]))}
        | {name: row[name] for name in figures}
        for line, row in enumerate(rows, 1)
    )


def generated(prompt: str, words: Sequence[str]) -> str:
    """Returns the prompt and its continuation, with a line break for each `<eos>`."""
    from pdlm.data import EOS  # It brings JAX, which must not load before `main` runs.

    lines = [[prompt.strip()] if prompt.strip() else []]
    for word in words:
        if word == EOS:
            lines.append([])
        else:
            lines[-1].append(word)
    return "\n".join(" ".join(line) for line in lines)


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns aligned columns: the first to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])])
        for first, *rest in [header, *rows]
    ]
    return "\n".join([title, *lines])
