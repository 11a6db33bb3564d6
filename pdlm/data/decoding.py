"""From the bytes of a file, however it was saved, to blocks of text."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from pdlm.errors import UserError, os_errors

BLOCK_BYTES, _SAMPLE_BYTES = 2**20, 2**14

_COMPRESSIONS: list[tuple[re.Pattern[bytes], Any]] = [
    (re.compile(rb"\x1f\x8b"), gzip.open),
    (re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)"), bz2.open),
    (re.compile(rb"\xfd7zXZ\x00"), lzma.open),
]
# UTF-32's marks come first, because one of them starts with UTF-16's.
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
]
_NOT_TEXT = re.compile(
    rb"PK\x03\x04|%PDF-|\x89PNG|\xff\xd8\xff|\x28\xb5\x2f\xfd|PAR1\x15|\x93NUMPY|\x80[\x02-\x05]"
)


def opened(path: Path) -> IO[bytes]:
    """A user's file, to read."""
    with os_errors(f"read {path}", "Check the path and its permissions."):
        return path.open("rb")


def decode_file(path: Path, encoding: str, encoding_option: str) -> Iterator[str]:
    """`decode` of a user's file."""
    with opened(path) as stream:
        yield from decode(stream, str(path), encoding, encoding_option)


def numbered_lines(blocks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines of decoded blocks, from 1 and without their ends."""
    number, held = 1, [""]
    for block in blocks:
        first, *others = block.split("\n")
        held.append(first)
        if others:
            yield from enumerate(["".join(held), *others[:-1]], number)
            number, held = number + len(others), others[-1:]
    if last := "".join(held):
        yield number, last


def decode(stream: IO[bytes], name: str, encoding: str, encoding_option: str) -> Iterator[str]:
    """The text of a plain or compressed stream, with `\\n` for every kind of line end.

    Args:
        stream: Read once from its start; it need not be seekable.
        name: What messages call it.
        encoding: Used unless the bytes are plainly Unicode.
        encoding_option: The field or flag that sets `encoding`, for messages.
    """
    last = ""
    for text in decode_blocks(unpacked(stream, name), name, encoding, encoding_option):
        yield without_marks(text, last)
        last = text[-1:] or last


def decode_blocks(
    blocks: Iterator[bytes], name: str, encoding: str, encoding_option: str
) -> Iterator[str]:
    """`decode` for bytes that are already unpacked. It leaves byte-order marks in."""
    block = next(blocks, b"")
    encoding = sniff(block, encoding)
    if _NOT_TEXT.match(block) or (b"\0" in block and not is_wide(encoding)):
        raise _binary(name)

    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    while True:
        final = not block
        try:
            text = newlines.decode(decoder.decode(block, final), final)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line += newlines.decode(before, True).count("\n")
            raise UserError(
                f"{name}, line {line}: byte {error.object[error.start]:#04x} is not valid "
                f"{encoding}. Set {encoding_option} to the file's encoding (cp1252 and latin-1 "
                "are common), or save it as UTF-8."
            ) from None
        except UnicodeError as error:
            raise UserError(
                f"{name} is not {encoding} ({error}). Set {encoding_option} to its encoding."
            ) from None
        if "\0" in text:
            raise _binary(name)
        line += text.count("\n")
        yield text.replace("\x1a", "")  # DOS ends a file with Ctrl-Z.
        if final:
            return
        block = next(blocks, b"")


def without_marks(text: str, before: str = "") -> str:
    """Drops byte-order marks, which joined files have in the middle too.

    One that follows a space is no mark but a word, as it is in WikiText's vocabulary.
    """
    if "\ufeff" not in text:
        return text
    space = " " if before == " " else ""
    return re.sub("(?<! )\ufeff", "", space + text)[len(space) :]


def _binary(name: str) -> UserError:
    return UserError(
        f"{name} is a binary file, or holds NUL characters. Give plain text or JSON Lines, which "
        "may be compressed with gzip, bzip2 or xz; unpack other archives first."
    )


class _Rewound(io.RawIOBase):
    """A stream with the bytes that were read to identify it put back."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def unpacked(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """The bytes of a plain or compressed stream, in blocks."""
    try:
        head = stream.read(16)
        stream = io.BufferedReader(_Rewound(head, stream))
        for magic, opener in _COMPRESSIONS:
            if magic.match(head):
                stream = opener(stream)
        while block := stream.read(BLOCK_BYTES):
            yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(
            f"{name} is damaged or cut short ({error}). Copy or download it again."
        ) from error


def is_wide(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def sniff(head: bytes, fallback: str) -> str:
    """The encoding of a text that starts with `head`."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" in head:
        return _unmarked_utf16(head[:_SAMPLE_BYTES]) or fallback
    if is_wide(fallback) or not head.isascii():
        # Text in another encoding is all but never valid UTF-8 by chance.
        with contextlib.suppress(UnicodeDecodeError):
            if not codecs.getincrementaldecoder("utf-8")().decode(head).isascii() or head.isascii():
                return "utf-8"
    return fallback


def _unmarked_utf16(sample: bytes) -> str | None:
    """UTF-16 puts a zero byte beside every space and line end; a stray NUL meets few of them."""
    needed = max(0.75 * (sample.count(b" ") + sample.count(b"\n")), 2)
    ascii_characters = {}
    for encoding in ("utf-16-le", "utf-16-be"):
        with contextlib.suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(encoding)().decode(sample)
            if not re.search("[\0-\x08]", text):
                ascii_characters[encoding] = sum(map(str.isascii, text))
    if max(ascii_characters.values(), default=0) < needed:
        return None
    return max(ascii_characters, key=ascii_characters.__getitem__)
