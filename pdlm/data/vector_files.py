"""Reads and writes word vectors: word2vec's text and binary formats, GloVe's and fastText's."""

import contextlib
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xopen import xopen

from pdlm.data import cells, decoding, vector_binary, vector_text
from pdlm.data.vector_text import Entry, Matrix
from pdlm.errors import UserError, os_errors
from pdlm.system import files, say

_COMPRESSIONS = ("gz", "bz2", "xz", "zst")
_WRITTEN_ROWS = 4096
_PICKLES = re.compile(rb"\x80[\x02-\x05](c|\x95)")
_FASTTEXT_MODEL = b"\xba\x16\x4f\x2f"
_OTHER_FORMATS = re.compile(r"\.(npy|npz|jsonl?|csv|zip|tar|kv|pkl|pt|h5|safetensors)")
_SPACE_OR_CONTROL = re.compile(r"[\0-\x20\x7f-\x9f]")
_UNFIT_FOR_TEXT = re.compile(r"[\0\t\n\r\x1a]|^ | $|^$|  ")


def read(
    path: Path, *, limit: int | None = None, encoding: str = "utf-8", option: str = "--encoding"
) -> tuple[list[str], Matrix]:
    """Returns the words of a vector file, and their vectors. The content tells the format.

    Args:
        path: The file, which may be compressed or alone in a zip archive.
        limit: Only this many entries are read.
        encoding: That of a file without a byte-order mark.
        option: The field or flag that sets `encoding`, for messages.
    """
    with _opened(path) as stream:
        entries = _entries(stream, path, encoding, option)
        vectors = _by_word(itertools.islice(entries, limit), path)
    words = list(vectors)
    if not words:
        raise UserError(f"{path} holds no vectors. Give a word2vec, GloVe or fastText .vec file.")
    if all("." in word and cells.NUMBER.fullmatch(word) for word in words):
        raise UserError(
            f"{path}, line 1: there are numbers but no words. Start each line with one."
        )
    # R puts quotes around every word.
    if all(len(word) > 2 and word[0] == word[-1] == '"' for word in words):
        words = [word[1:-1] for word in words]
    _note_odd_words(words, path)
    return words, np.stack(list(vectors.values()))


def _entries(stream: IO[bytes], path: Path, encoding: str, option: str) -> Iterator[Entry]:
    """Returns the entries of a file in any of the formats."""
    name = str(path)
    blocks = decoding.unpacked(stream, name)
    head = next(blocks, b"")
    blocks = itertools.chain([head], blocks)
    if _PICKLES.match(head) or head.startswith(_FASTTEXT_MODEL):
        raise UserError(
            f"{path} is a gensim or fastText model, not a vector file. Give fastText's .vec "
            "file, or what gensim's save_word2vec_format writes."
        )
    if head.startswith(b"\x93NUMPY") or head[257:262] == b"ustar":
        raise UserError(
            f"{path} is a NumPy array or a tar archive. Give a word2vec, GloVe or fastText "
            ".vec file; `pdlm.vectors.Vectors(words, matrix).save` writes one."
        )
    if layout := vector_binary.layout(head, encoding, _format_suffix(path) == ".bin"):
        return vector_binary.entries(blocks, layout, name, encoding, option)
    text = decoding.decode_blocks(blocks, name, encoding, option)
    return vector_text.entries(decoding.numbered_lines(text, name), name)


def _by_word(entries: Iterable[Entry], path: Path) -> dict[str, Matrix]:
    """Returns the first vector of each word. A note counts the words that come again."""
    vectors: dict[str, Matrix] = {}
    repeats, example = 0, ""
    for place, word, vector in entries:
        if not np.isfinite(vector).all():
            raise UserError(
                f"{path}, {place}: {word[:40]!r} has a NaN or an infinity. Remove the word."
            )
        if word in vectors:
            repeats += 1
            example = example or f"{word[:40]!r} at {place}"
        else:
            vectors[word] = vector
    if repeats:
        say(f"Note: {path} has {repeats:,} repeats, such as {example}. The first counts.")
    return vectors


def _note_odd_words(words: list[str], path: Path) -> None:
    """Says how many words no token of a text can match."""
    if spaced := list(filter(_SPACE_OR_CONTROL.search, words)):
        say(
            f"Note: {len(spaced):,} of the words of {path} hold a space or a control character, "
            f"such as {spaced[0][:40]!r}."
        )
    if broken := [word for word in words if "\N{REPLACEMENT CHARACTER}" in word]:
        say(
            f"Note: {len(broken):,} of the words of {path} are cut inside a character, such as "
            f"{broken[0][:40]!r}."
        )


def write(
    path: Path,
    words: Sequence[str],
    matrix: Matrix,
    *,
    header: bool = True,
    for_other_tools: bool = False,
) -> None:
    """Writes a vector file, whole or not at all.

    Args:
        path: The file is binary if its name ends in `.bin`, and otherwise text. A further suffix
            such as `.gz` compresses it.
        words: One for each row of `matrix`.
        matrix: The vectors.
        header: Whether the file starts with a line of sizes.
        for_other_tools: Refuses a binary file whose words only pdlm would read back.
    """
    suffix = _format_suffix(path)
    if _OTHER_FORMATS.fullmatch(suffix):
        raise UserError(f"Cannot write {path} as {suffix}. End its name in .txt, .vec or .bin.")
    is_binary = suffix == ".bin"
    _check_words(words, path, is_binary, for_other_tools)
    with (
        os_errors(f"write {path}", "Free some space, or choose another file."),
        files.atomically(path) as scratch,
        xopen(scratch, "wb", threads=0, format=_compression(path)) as file,
    ):
        if header:
            file.write(b"%d %d\n" % matrix.shape)
        for start in range(0, len(words), _WRITTEN_ROWS):
            block = slice(start, start + _WRITTEN_ROWS)
            file.write(_as_entries(words[block], matrix[block], is_binary))


def _check_words(words: Sequence[str], path: Path, is_binary: bool, for_other_tools: bool) -> None:
    """Refuses words that would not be read back as they are."""
    if not is_binary:
        unfit = _UNFIT_FOR_TEXT
    elif for_other_tools:
        unfit = re.compile(r"[ \n]|^$")
    else:
        unfit = re.compile(r"^\Z")
    word = next(filter(unfit.search, words), None)
    if word is not None:
        fix = "Rename it" if _UNFIT_FOR_TEXT.search(word) else "End the file's name in .txt"
        raise UserError(
            f"The word {word!r} cannot be written to {path}, since it is empty or holds white "
            f"space that the format has no room for. {fix}."
        )


def _compression(path: Path) -> str | None:
    """Returns the compression that a file's name asks for."""
    suffix = path.suffix.lower().removeprefix(".")
    return suffix if suffix in _COMPRESSIONS else None


def _format_suffix(path: Path) -> str:
    """Returns the suffix before that of any compression, in lower case."""
    return Path(path.stem if _compression(path) else path.name).suffix.lower()


def _as_entries(words: Sequence[str], matrix: Matrix, is_binary: bool) -> bytes:
    """Returns some words and their vectors as the bytes of a file."""
    rows = matrix.astype(vector_binary.FLOAT, order="C")
    if is_binary:
        names, values = map(vector_binary.encoded, words), [row.tobytes() for row in rows]
    else:
        names, values = map(str.encode, words), _as_text(rows)
    return b"".join(b"%s %s\n" % entry for entry in zip(names, values, strict=True))


def _as_text(rows: Matrix) -> list[bytes]:
    """Returns each row as text, with the fewest digits that read back the same."""
    # Arrow does this much faster than NumPy.
    numbers = pa.array(rows.ravel()).cast(pa.string())
    lists = pa.ListArray.from_arrays(np.arange(0, rows.size + 1, rows.shape[1]), numbers)
    return pc.binary_join(lists, " ").cast(pa.binary()).to_pylist()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Opens the file, or the only file in a zip archive, as which GloVe and fastText ship."""
    with decoding.opened(path) as stream:
        if stream.peek(4)[:4] != b"PK\x03\x04":  # type: ignore[attr-defined]
            yield stream
            return
        try:
            archive = zipfile.ZipFile(stream)
            names = [n for n in archive.namelist() if not re.search(r"/$|^__MACOSX/", n)]
            if len(names) != 1:
                raise UserError(
                    f"{path} holds {len(names)} files. Unpack it, and give one of them."
                )
            yield archive.open(names[0])
        except (zipfile.BadZipFile, NotImplementedError, RuntimeError) as error:
            raise UserError(
                f"Cannot unpack {path} ({error}). Unpack it, or fetch it again."
            ) from None
