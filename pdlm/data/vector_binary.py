"""Recognising word2vec's binary format, and its entries."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from pdlm.data import decoding
from pdlm.data.vector_text import NUMBER, Entries, split
from pdlm.errors import UserError

FLOAT = np.dtype("<f4")
_WIDEST, _LONGEST_WORD = 4096, 40_000  # features that are guessed, and a word's bytes
_HEADER = re.compile(rb"(\d{1,12}) (\d{1,9}) ?\r?\n")
_WORD = re.compile(rb"\n?([^\x00-\x20]{1,%d}) " % _LONGEST_WORD)


def layout(head: bytes, is_likely: bool) -> tuple[int, int | None, int] | None:
    """Where the entries start, their number and their width; `None` for text."""
    header = _HEADER.match(head)
    start = header.end() if header else 0
    # Numbers as text never hold these bytes, and more than a few floats all but always do.
    odd = re.search(rb"[\0-\x08\x0e-\x19]| [^ \n]{0,3}[\x80-\xff]", head[start : start + 4096])
    if not (odd or (header and is_likely)) or (
        not header and decoding.is_wide(decoding.sniff(head, "utf-8"))
    ):
        return None
    line = re.split(r"[\r\n]", head[start:].decode("latin-1").lstrip("\r\n"), maxsplit=1)[0]
    line = line.replace("\t", " ")
    fields = split(line.strip(" "))
    width = int(header[2]) if header else 1
    if len(fields) > width and all(map(NUMBER.fullmatch, fields[-width:])):
        return None
    if header:
        return (start, int(header[1]), width) if width else None
    return next(((0, None, n) for n in range(1, _WIDEST + 1) if _fits(head, n)), None)


def _fits(head: bytes, features: int) -> bool:
    """Whether the first entries of a binary file without a header could be this wide."""
    place = 0
    for _ in range(100):
        if not (word := _WORD.match(head, place)):
            return False
        try:
            word[1].decode()
        except UnicodeDecodeError:
            return False
        place = word.end() + 4 * features
        if head[place : place + 2] in (b"", b"\n"):
            return place <= len(head) or len(head) >= decoding.BLOCK_BYTES
    return True


def entries(
    blocks: Iterator[bytes], name: str, encoding: str, place: int, count: int | None, features: int
) -> Entries:
    held, size = b"", 4 * features
    for number in itertools.count(1):
        while len(held) < place + _LONGEST_WORD + size + 2 and (block := next(blocks, b"")):
            held, place = held[place:] + block if held else block, 0 if held else place
        word = _WORD.match(held, place)
        if not word or word.end() + size > len(held):
            if count in (None, number - 1) and not held[place:].strip():
                return
            promise = "" if count is None else f" of {count:,}"
            raise UserError(
                f"{name}, entry {number:,}{promise}: expected a word and {features} binary floats. "
                "The file is cut short or damaged: copy or download it again."
            )
        place = word.end() + size
        vector = np.frombuffer(held[word.end() : place], FLOAT)
        try:
            text = word[1].decode()
        except UnicodeDecodeError:  # No error, as the C tool cuts long words within a character.
            text = word[1].decode(encoding, "replace")
        yield f"entry {number:,}", text, vector
