"""Reading and writing word vectors: word2vec's text and binary formats, GloVe's and fastText's."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pdlm import files
from pdlm.console import say
from pdlm.data import decoding
from pdlm.data.text import plain_name
from pdlm.errors import UserError, os_errors

Matrix = NDArray[np.float32]
_Entries = Iterator[tuple[str, str, Matrix]]  # the place in the file, the word, its vector

_FLOAT = np.dtype("<f4")
_PACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WRITTEN_ROWS = 4096
_WIDEST, _LONGEST_WORD = 4096, 40_000  # features that are guessed, and a word's bytes
_BINARY_HEADER = re.compile(rb"(\d{1,12}) (\d{1,9}) ?\r?\n")
_BINARY_WORD = re.compile(rb"\n?([^\x00-\x20]{1,%d}) " % _LONGEST_WORD)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_PICKLES = re.compile(rb"\x80[\x02-\x05](c|\x95)")
_FASTTEXT_MODEL = b"\xba\x16\x4f\x2f"


def read(
    path: Path, *, limit: int | None = None, encoding: str = "utf-8", option: str = "--encoding"
) -> tuple[list[str], Matrix]:
    """The first `limit` words and their vectors. The content tells the format, where it can."""
    found: dict[str, Matrix] = {}
    repeated: list[str] = []
    with _opened(path) as stream:
        blocks = decoding.unpacked(stream, str(path))
        head = next(blocks, b"")
        blocks = itertools.chain([head], blocks)
        if _PICKLES.match(head) or head.startswith(_FASTTEXT_MODEL):
            raise UserError(
                f"{path} is a gensim or fastText model, not a vector file. Give fastText's .vec "
                "file, or what gensim's save_word2vec_format writes."
            )
        if layout := _binary_layout(head, _is_named_binary(path)):
            entries = _binary_entries(blocks, str(path), *layout)
        else:
            text = decoding.decode_blocks(blocks, str(path), encoding, option)
            entries = _text_entries(decoding.numbered_lines(text), str(path))
        for place, word, vector in itertools.islice(entries, limit):
            if not np.isfinite(vector).all():
                raise UserError(
                    f"{path}, {place}: {word[:40]!r} has a NaN or an infinity. Remove the word."
                )
            if found.setdefault(word, vector) is not vector:
                repeated.append(f"{word[:40]!r} at {place}")
    if not found:
        raise UserError(f"{path} holds no vectors. Give a word2vec, GloVe or fastText .vec file.")
    if repeated:
        say(f"Note: {path} has {len(repeated):,} repeats, such as {repeated[0]}. The first counts.")
    return list(found), np.stack(list(found.values()))


def write(path: Path, words: Sequence[str], matrix: Matrix, *, header: bool = True) -> None:
    """Binary if the name ends in `.bin`, else text; compressed by a further suffix."""
    binary = _is_named_binary(path)
    unfit = re.compile(r"[\0-\x20]|^$" if binary else r"[\0\t\n\r\x1a]|^ | $|^$|  ")
    if (word := next(filter(unfit.search, words), None)) is not None:
        raise UserError(
            f"The word {word!r} cannot be written to {path}, since it is empty or holds white "
            "space that the format has no room for. Rename it."
        )
    with (
        os_errors(f"write {path}", "Free some space, or choose another file."),
        files.atomically(path) as scratch,
        _PACKERS.get(path.suffix.lower(), open)(scratch, "wb") as file,
    ):
        file.write(b"%d %d\n" % matrix.shape * header)
        for start in range(0, len(words), _WRITTEN_ROWS):
            rows = matrix[start : start + _WRITTEN_ROWS].astype(_FLOAT, order="C")
            values = map(bytes, rows.view(np.uint8)) if binary else _as_text(rows)
            named = zip(words[start : start + len(rows)], values, strict=True)
            file.write(b"".join(b"%s %s\n" % (word.encode(), row) for word, row in named))


def _is_named_binary(path: Path) -> bool:
    return plain_name(path).endswith(".bin")


def _as_text(rows: Matrix) -> list[bytes]:
    """Arrow finds the fewest digits that read back the same, and much faster than NumPy."""
    numbers = pa.array(rows.ravel()).cast(pa.string())
    lists = pa.ListArray.from_arrays(np.arange(0, rows.size + 1, rows.shape[1]), numbers)
    return pc.binary_join(lists, " ").cast(pa.binary()).to_pylist()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """The file, or the only file in a zip archive, which is how GloVe and fastText ship."""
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


def _text_entries(lines: Iterable[tuple[int, str]], name: str) -> _Entries:
    # Only ASCII separates: a no-break space is part of a word.
    lines = ((n, line.removeprefix("\ufeff") if n == 1 else line) for n, line in lines)
    lines = ((n, line.replace("\t", " ").strip(" ")) for n, line in lines)
    rows = ((n, _fields(line)) for n, line in lines if line)
    first = list(itertools.islice(rows, 2))
    if not first:
        return
    count, (number, fields) = None, first[0]
    features = len(fields) - 1
    if len(fields) == 2 and all(re.fullmatch("[0-9]{1,12}", field) for field in fields):
        # It could also be a word that is a number, with one feature.
        if len(first[-1][1]) > 2 or fields[1] == "1" or len(first) == 1:
            count, features = map(int, first.pop(0)[1])
    else:
        while features > 1 and not _NUMBER.fullmatch(fields[-features]) and _has_spaces(first):
            features -= 1
    if not features:
        raise UserError(
            f"{name}, line {number}: expected a word and its numbers, with spaces between. Give a "
            "word2vec, GloVe or fastText .vec file."
        )
    read = 0
    for read, (number, fields) in enumerate(itertools.chain(first, rows), 1):  # noqa: B007
        yield f"line {number}", *_parsed(fields, features, f"{name}, line {number}")
    if count is not None and read != count:
        raise UserError(
            f"{name}, line {number}: the file ends after {read:,} vectors, and its first line "
            f"promises {count:,}. Copy it again, or mend or remove its first line."
        )


def _fields(line: str) -> list[str]:
    return list(filter(None, line.split(" "))) if "  " in line else line.split(" ")


def _has_spaces(first: list[tuple[int, list[str]]]) -> bool:
    """Whether a first line that starts with several words is longer than the second."""
    return len(first[0][1]) > len(first[-1][1])


def _parsed(fields: list[str], features: int, place: str) -> tuple[str, Matrix]:
    word, numbers = fields[:-features], fields[-features:]
    # GloVe has a few words with spaces, such as ". . .", but none whose last part is a number.
    if not word or (len(word) > 1 and _NUMBER.fullmatch(word[-1])):
        raise UserError(
            f"{place}: expected a word and {features} numbers, as on the first line, not "
            f"{len(fields) - 1}. Mend or remove the line."
        )
    try:
        with np.errstate(over="ignore"):
            return " ".join(word), np.array(numbers, np.float32)
    except ValueError:
        bad = next((field for field in numbers if not _NUMBER.fullmatch(field)), numbers[0])
        raise UserError(
            f"{place}: {bad[:40]!r} is no number. Write numbers as in -0.25, with spaces between."
        ) from None


def _binary_layout(head: bytes, is_likely: bool) -> tuple[int, int | None, int] | None:
    """Where the entries start, their number and their width; `None` for text."""
    header = _BINARY_HEADER.match(head)
    start = header.end() if header else 0
    # Numbers as text never hold these bytes, and more than a few floats all but always do.
    odd = re.search(rb"[\0-\x08\x0e-\x19]| [^ \n]{0,3}[\x80-\xff]", head[start : start + 4096])
    if not (odd or (header and is_likely)) or (
        not header and decoding.is_wide(decoding.sniff(head, "utf-8"))
    ):
        return None
    line = re.split(r"[\r\n]", head[start:].decode("latin-1").lstrip("\r\n"), maxsplit=1)[0]
    line = line.replace("\t", " ")
    fields = _fields(line.strip(" "))
    width = int(header[2]) if header else 1
    if len(fields) > width and all(map(_NUMBER.fullmatch, fields[-width:])):
        return None
    if header:
        return (start, int(header[1]), width) if width else None
    return next(((0, None, n) for n in range(1, _WIDEST + 1) if _fits(head, n)), None)


def _fits(head: bytes, features: int) -> bool:
    """Whether the first entries of a binary file without a header could be this wide."""
    place = 0
    for _ in range(100):
        if not (word := _BINARY_WORD.match(head, place)):
            return False
        try:
            word[1].decode()
        except UnicodeDecodeError:
            return False
        place = word.end() + 4 * features
        if head[place : place + 2] in (b"", b"\n"):
            return place <= len(head) or len(head) >= decoding.BLOCK_BYTES
    return True


def _binary_entries(
    blocks: Iterator[bytes], name: str, place: int, count: int | None, features: int
) -> _Entries:
    held, size = b"", 4 * features
    for number in itertools.count(1):
        while len(held) < place + _LONGEST_WORD + size + 2 and (block := next(blocks, b"")):
            held, place = held[place:] + block if held else block, 0 if held else place
        word = _BINARY_WORD.match(held, place)
        if not word or word.end() + size > len(held):
            if count in (None, number - 1) and not held[place:].strip():
                return
            promise = "" if count is None else f" of {count:,}"
            raise UserError(
                f"{name}, entry {number:,}{promise}: expected a word and {features} binary floats. "
                "The file is cut short or damaged: copy or download it again."
            )
        place = word.end() + size
        vector = np.frombuffer(held[word.end() : place], _FLOAT)
        # The C tool cuts long words, even within a character.
        yield f"entry {number:,}", word[1].decode(errors="replace"), vector
