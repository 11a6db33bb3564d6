"""What the vector commands print."""

from collections.abc import Sequence
from pathlib import Path

from pdlm.cli.tables import Result, table


def trained(results: Result, workdir: str) -> str:
    sizes = "{words:,} vectors of {features} features, from {tokens:,} tokens"
    return f"{sizes.format(**results['train'])}: {Path(workdir, 'vectors.txt')}"


def evaluation(results: Sequence[Result]) -> str:
    """A table for each file: all items, those of each bucket, and those of each section."""
    parts = []
    for result in results:
        measure = _measure(result)
        groups = [("all", result)]
        groups += [(_bucket(bucket), bucket) for bucket in result["buckets"] if bucket["covered"]]
        groups += [(one["name"], one) for one in result.get("sections", ()) if one["name"]]
        rows = [
            [name, _coverage(one), "-" if one[measure] is None else f"{one[measure]:.3f}"]
            for name, one in groups
        ]
        parts.append(table(result["file"], ["items", "covered", measure], rows))
    return "\n\n".join(parts)


def sweep(groups: Sequence[Result]) -> str:
    """A table for each file, with a row for each point."""
    from pdlm.study import over_seeds  # It brings SciPy.

    parts = []
    for index, first in enumerate(next(iter(groups[0]["results"].values()))):
        measure, rows = _measure(first), []
        for group in groups:
            seeds = [results[index] for results in group["results"].values()]
            columns = zip(*([result, *result["buckets"]] for result in seeds), strict=True)
            scores = [over_seeds([one[measure] for one in column]) for column in columns]
            rows.append([group["name"], str(len(seeds)), _coverage(seeds[0]), *scores])
        buckets = [f"bucket {number}" for number in range(len(first["buckets"]))]
        title = f"{first['file']}: {measure}, from frequent words to rare ones"
        parts.append(table(title, ["run", "seeds", "covered", "all", *buckets], rows))
    return "\n\n".join(parts)


def nearest(queries: Sequence[Result]) -> str:
    return "\n\n".join(
        table(
            q["query"],
            ["word", "cosine"],
            [[n["word"], f"{n['cosine']:.3f}"] for n in q["nearest"]],
        )
        for q in queries
    )


def alignment(result: Result) -> str:
    text = "Dictionary: {covered:,} of {pairs:,} pairs have vectors.".format(**result["dictionary"])
    if "test" not in result:
        return f"{text}\nFor precision, give --test=FILE."
    return text + (
        "\nTest: {covered:,} of {words:,} words have vectors. Precision at 1 is "
        "{precision_at_1:.3f}, and at 5 {precision_at_5:.3f}."
    ).format(**result["test"])


def _measure(result: Result) -> str:
    return "spearman" if "spearman" in result else "accuracy"


def _bucket(bucket: Result) -> str:
    if bucket["counts"]:
        return "rarest word seen {:,}-{:,} times".format(*bucket["counts"])
    return "rarest word ranked {:,}-{:,}".format(*bucket["ranks"])


def _coverage(result: Result) -> str:
    return f"{result['covered']:,}" + (f" of {result['items']:,}" if "items" in result else "")
