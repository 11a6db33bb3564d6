"""The splits of a corpus, and the words that name them."""

from collections.abc import Iterable

SPLITS = ("train", "valid", "test")
SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "dev", "val"),
    "test": ("test",),
}


def splits_named(words: Iterable[str]) -> list[str]:
    """Returns the splits that some lower-case words name."""
    present = set(words)
    return [split for split, names in SPLIT_NAMES.items() if present.intersection(names)]
