"""The formats that text comes in, and how a file's name or first lines tell them."""

import itertools
import json
import re
from pathlib import Path

from pdlm.data import conllu

# Each format, and what messages call it.
FORMATS = {
    "text": "plain text",
    "jsonl": "JSON Lines",
    "csv": "CSV",
    "tsv": "TSV",
    "parquet": "Parquet",
    "conllu": "CoNLL-U",
}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_SUFFIXES = {
    "text": (".txt", ".text", ".tokens", ".raw"),
    "jsonl": (".jsonl", ".ndjson", ".json", ".jl", ".jsonlines"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".parq", ".pq"),
    "conllu": (".conllu", ".conll", ".conllx", ".conllup", ".cupt"),
}
_SAMPLED_CHARACTERS = 2**16
_MOST_TITLES = 5  # lines above the header of a table that has no name to tell its format


def plain_name(path: Path) -> str:
    """Returns a file's name in lower case, without the suffix of its compression."""
    return (path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name).lower()


def named_format(path: Path) -> str | None:
    """Returns the format that a file's name states, if it states one."""
    name = plain_name(path)
    return next((format for format, ends in _SUFFIXES.items() if name.endswith(ends)), None)


def format_of(path: Path) -> str:
    """Returns the format that a file's name states, or else "text"."""
    return named_format(path) or "text"


def evident_format(start: str, text_field: str) -> str:
    """Returns the format of a text whose first lines leave no doubt, or else "text"."""
    first, _, rest = start.lstrip().partition("\n")
    if first.startswith("{") and _is_json_object(first, is_whole=bool(rest) or len(first) < 2**16):
        return "jsonl"
    if conllu.opens(start[:_SAMPLED_CHARACTERS]):
        return "conllu"
    lines = start[:_SAMPLED_CHARACTERS].lstrip().split("\n")[: _MOST_TITLES + 2]
    for index, (line, following) in enumerate(itertools.pairwise(lines)):
        for format, separator in (("tsv", "\t"), ("csv", ","), ("csv", ";")):
            # Below the first line, the row after a header must bear it out.
            is_borne_out = following.count(separator) >= line.count(separator) if index else rest
            if is_borne_out and _is_header(line.split(separator), text_field):
                return format
    return "text"


def _is_header(cells: list[str], text_field: str) -> bool:
    headings = [cell.strip('"').lower() for cell in cells]
    # Prose has a space after a comma.
    are_names = all(re.fullmatch(r"(\w[\w .:-]{0,40})?", cell) for cell in headings)
    return len(headings) > 1 and are_names and text_field.lower() in headings


def _is_json_object(line: str, is_whole: bool) -> bool:
    if not is_whole:  # The record is longer than the start that is at hand.
        return bool(re.match(r'\{\s*"[^"]*"\s*:', line))
    try:
        return bool(json.loads(line))
    except (ValueError, RecursionError):
        return False


def likely_format(start: str, text_field: str) -> str:
    """Returns the format that a text seems meant to have, even if it is malformed."""
    if (evident := evident_format(start, text_field)) != "text":
        return evident
    # A JSON array is no JSON Lines, but is better refused than read as prose.
    if re.search(r'^[ \t\[]*\{\s*"[^"\n]*"\s*:', start[:200], re.MULTILINE):
        return "jsonl"
    has_comment = re.match(r"\s*# ?((sent_id|text) ?=|newdoc\b)", start)
    lines = start[:_SAMPLED_CHARACTERS].split("\n")
    first_lines = [line for line in lines if line.strip() and line[0] != "#"][: _MOST_TITLES + 1]
    return "conllu" if has_comment or any(map(conllu.resembles, first_lines)) else "text"
