"""Formats the results of the vector commands for a terminal."""

from collections.abc import Sequence
from pathlib import Path

from pdlm.cli.tables import Result, table


def trained(results: Result, workdir: str) -> str:
    """Returns a line with the size of the trained vectors, and their file."""
    sizes = "{words:,} vectors of {features} features, from {tokens:,} tokens"
    return f"{sizes.format(**results['train'])}: {Path(workdir, 'vectors.txt')}"


def evaluation(results: Sequence[Result]) -> str:
    """Returns a table for each file, with rows for all items, each bucket and each section."""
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
    """Returns a table for each file, with a row for each point of the sweep."""
    from pdlm.study import over_seeds  # It brings SciPy.

    parts = []
    first_run = next(iter(groups[0]["results"].values()))  # Every run has the same files.
    for index, first in enumerate(first_run):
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
    """Returns a table of neighbours for each query."""
    parts = []
    for query in queries:
        rows = [[near["word"], f"{near['cosine']:.3f}"] for near in query["nearest"]]
        parts.append(table(query["query"], ["word", "cosine"], rows))
    return "\n\n".join(parts)


def alignment(result: Result) -> str:
    """Returns the dictionary's coverage and, if there was a test, its precision."""
    text = "Dictionary: {covered:,} of {pairs:,} pairs have vectors.".format(**result["dictionary"])
    if "test" not in result:
        return f"{text}\nFor precision, give --test=FILE."
    test = result["test"]
    text += (
        "\nTest: {covered:,} of {words:,} words have vectors. Precision at 1 is "
        "{precision_at_1:.3f}, and at 5 {precision_at_5:.3f}."
    ).format(**test)
    if "left_out" in test:
        text += f"\nLeft out, since the dictionary has them too: {test['left_out']:,} more."
    return text


def _measure(result: Result) -> str:
    return "spearman" if "spearman" in result else "accuracy"


def _bucket(bucket: Result) -> str:
    if bucket["counts"]:
        return "rarest word seen {:,}-{:,} times".format(*bucket["counts"])
    return "rarest word ranked {:,}-{:,}".format(*bucket["ranks"])


def _coverage(result: Result) -> str:
    covered = f"{result['covered']:,}"
    return f"{covered} of {result['items']:,}" if "items" in result else covered
