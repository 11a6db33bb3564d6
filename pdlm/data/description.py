"""Says what was read, so that a person sees a misreading at once."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from pdlm.data.text import EOS, LINE_END, WordChunks

_SHOWN_FILES = 4
_SHOWN_TOKENS = 10
_SHOWN_CHARACTERS = 24


def shown_tokens(chunks: WordChunks) -> str:
    """Returns the first few tokens of a text, safe to print."""
    shown = []
    for token in itertools.islice(itertools.chain.from_iterable(chunks), _SHOWN_TOKENS):
        token = EOS if token == LINE_END else token
        if len(token) > _SHOWN_CHARACTERS:
            token = f"{token[:_SHOWN_CHARACTERS]}..."
        shown.append(token if token.isprintable() else repr(token)[1:-1])
    return " ".join(shown)


def shown_files(paths: Sequence[Path]) -> str:
    """Returns the names of some files; of many, the first and the last."""
    if len(paths) > _SHOWN_FILES:
        return f"{len(paths):,} files, {paths[0]} to {paths[-1]}"
    return ", ".join(map(str, paths))
