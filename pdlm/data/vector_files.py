"""Reading and writing word vectors: word2vec's text and binary formats, GloVe's and fastText's."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pdlm.data import decoding, vector_binary, vector_text
from pdlm.data.text import plain_name
from pdlm.data.vector_text import Matrix
from pdlm.errors import UserError, os_errors
from pdlm.system import files, say

_PACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_WRITTEN_ROWS = 4096
_PICKLES = re.compile(rb"\x80[\x02-\x05](c|\x95)")
_FASTTEXT_MODEL = b"\xba\x16\x4f\x2f"
_OTHER_FORMATS = re.compile(r"\.(npy|npz|jsonl?|csv|zip|zst|tar|kv|pkl|pt|h5|safetensors)$")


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
        if head.startswith(b"\x93NUMPY") or head[257:262] == b"ustar":
            raise UserError(
                f"{path} is a NumPy array or a tar archive. Give a word2vec, GloVe or fastText "
                ".vec file; `pdlm.vectors.Vectors(words, matrix).save` writes one."
            )
        if layout := vector_binary.layout(head, _is_named_binary(path)):
            entries = vector_binary.entries(blocks, str(path), encoding, *layout)
        else:
            text = decoding.decode_blocks(blocks, str(path), encoding, option)
            entries = vector_text.entries(decoding.numbered_lines(text), str(path))
        for place, word, vector in itertools.islice(entries, limit):
            if not np.isfinite(vector).all():
                raise UserError(
                    f"{path}, {place}: {word[:40]!r} has a NaN or an infinity. Remove the word."
                )
            if found.setdefault(word, vector) is not vector:
                repeated.append(f"{word[:40]!r} at {place}")
    if not found:
        raise UserError(f"{path} holds no vectors. Give a word2vec, GloVe or fastText .vec file.")
    if all("." in word and vector_text.NUMBER.fullmatch(word) for word in found):
        raise UserError(
            f"{path}, line 1: there are numbers but no words. Start each line with one."
        )
    if layout and (broken := next((word for word in found if "\ufffd" in word), None)):
        say(f"Warning: words of {path}, such as {broken!r}, are not {encoding}. Set {option}.")
    if repeated:
        say(f"Note: {path} has {len(repeated):,} repeats, such as {repeated[0]}. The first counts.")
    # R puts quotes around every word.
    is_quoted = all(len(word) > 2 and word[0] == word[-1] == '"' for word in found)
    return [word[1:-1] if is_quoted else word for word in found], np.stack(list(found.values()))


def write(path: Path, words: Sequence[str], matrix: Matrix, *, header: bool = True) -> None:
    """Binary if the name ends in `.bin`, else text; compressed by a further suffix."""
    if other := _OTHER_FORMATS.search(plain_name(path)):
        raise UserError(f"Cannot write {path} as {other[0]}. End its name in .txt, .vec or .bin.")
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
            rows = matrix[start : start + _WRITTEN_ROWS].astype(vector_binary.FLOAT, order="C")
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
