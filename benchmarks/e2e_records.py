"""The cleaned E2E data (Dušek, Howcroft and Rieser 2019), as records that a tiny model can learn.

The development and test sets are pooled, and split anew by input. As they are published, 97% of
the test inputs have a fact that the development set never states, such as "pub". Names are
replaced by one made-up word each, as is usual on E2E.
"""

import csv
import json
import re
import zlib
from pathlib import Path

FIELDS: dict[str, object] = {
    "data.prompt_field": "input",
    "data.text_field": "ref",
    "data.max_vocabulary": 600,
    "data.long_records": "drop",  # two of them
    "answers.checker": "e2e",
    "answers.tokens": 64,
    "answers.samples": 4,
    "batch_size": 16,
    "window": 128,
}
_STAND_INS = {"name": "Xname", "near": "Xnear"}
_FILES = ("devel-fixed.no-ol.csv", "test-fixed.csv")
_SPLIT_OF_SIXTH = ("valid", "test", "train", "train", "train", "train")


def write_splits(cleaned: Path, inputs: str, folder: Path) -> Path:
    """Writes three files of JSON Lines, and returns their folder.

    Training reads the column `inputs`. Held-out prompts are always those that writers were given.
    """
    splits: dict[str, list[dict[str, str]]] = {"train": [], "valid": [], "test": []}
    for name in _FILES:
        for record in _read(cleaned / name):
            sixth = zlib.crc32(record["orig_mr"].encode()) % len(_SPLIT_OF_SIXTH)
            splits[_SPLIT_OF_SIXTH[sixth]].append(record)
    folder.mkdir(parents=True, exist_ok=True)
    for split, records in splits.items():
        column = inputs if split == "train" else "orig_mr"
        kept = ({"input": x[column], "ref": x["ref"], "orig_mr": x["orig_mr"]} for x in records)
        lines = "".join(json.dumps(record) + "\n" for record in kept)
        (folder / f"{split}.jsonl").write_text(lines, encoding="utf-8")
    return folder


def _read(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return [without_names(record) for record in csv.DictReader(file)]


def without_names(record: dict[str, str]) -> dict[str, str]:
    """Returns a record with stand-ins for the names of the restaurant and of its neighbour.

    >>> without_names({"orig_mr": "name[The Mill]", "ref": "Try the Mill."})
    {'orig_mr': 'name[Xname]', 'ref': 'Try Xname.'}
    """
    for attribute, name in re.findall(r"(name|near)\[(.*?)\]", record["orig_mr"]):
        pattern = re.compile(rf"\b(?:the )?{re.escape(name.removeprefix('The '))}", re.IGNORECASE)
        record = {key: pattern.sub(_STAND_INS[attribute], text) for key, text in record.items()}
    return record
