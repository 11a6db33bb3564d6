"""Turns the bytes of a file, compressed or not, into blocks and lines of text."""

import bz2
import codecs
import contextlib
import io
import itertools
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from xopen import xopen

from pdlm import limits
from pdlm.errors import UserError, os_errors

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 2**20

# UTF-32's come first, because one of them starts with one of UTF-16's.
_MARKED_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")


def opened(path: Path) -> IO[bytes]:
    """Opens a user's file for reading."""
    with os_errors(f"read {path}", "Check the path and its permissions."):
        return path.open("rb")


def decode_file(path: Path, encoding: str, encoding_option: str) -> Iterator[str]:
    """Yields the text of a file in blocks. See `decode`."""
    with opened(path) as stream:
        yield from decode(stream, str(path), encoding, encoding_option)


def decode(stream: IO[bytes], name: str, encoding: str, encoding_option: str) -> Iterator[str]:
    """Yields the text of a stream in blocks, with `\\n` line ends and no byte-order marks.

    Args:
        stream: Plain or compressed bytes. It is read once, and need not be seekable.
        name: What messages call the stream.
        encoding: That of the bytes, unless they start with a byte-order mark.
        encoding_option: The field or flag that sets `encoding`, for messages.
    """
    return drop_marks(decode_blocks(unpacked(stream, name), name, encoding, encoding_option))


def decode_blocks(
    blocks: Iterator[bytes], name: str, encoding: str, encoding_option: str
) -> Iterator[str]:
    """Yields the text of bytes that are already unpacked. It leaves byte-order marks in."""
    head = next(blocks, b"")
    encoding = encoding_of(head, encoding)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1

    def refusal(before: str, culprit: str) -> UserError:
        number = line + before.count("\n")
        return UserError(
            f"{name}, line {number}: {culprit} is not {encoding} text. Set {encoding_option} to "
            "the file's encoding, such as cp1252 or utf-16-le, or mend the line. If it is a binary "
            "file, such as a PDF, a workbook or a zip archive, extract its text."
        )

    for block in itertools.chain([head], blocks, [b""]):
        is_last = not block
        try:
            text = newlines.decode(decoder.decode(block, is_last), is_last)
        except UnicodeDecodeError as error:
            before = newlines.decode(error.object[: error.start].decode(encoding, "replace"), True)
            raise refusal(before, f"byte {error.object[error.start]:#04x}") from None
        except UnicodeError:  # Some decoders name no byte.
            raise refusal("", "what follows") from None
        if "\0" in text:
            raise refusal(text.partition("\0")[0], "byte 0x00")
        line += text.count("\n")
        yield text.replace("\x1a", "")  # DOS ends a file with Ctrl-Z.


def encoding_of(head: bytes, stated: str) -> str:
    """Returns the encoding whose byte-order mark `head` starts with, or else the stated one."""
    marked = (name for name in _MARKED_ENCODINGS if head.startswith("\ufeff".encode(name)))
    return next(marked, stated)


def drop_marks(blocks: Iterable[str]) -> Iterator[str]:
    """Yields blocks of text without their byte-order marks. See `without_marks`."""
    last = ""
    for text in blocks:
        yield without_marks(text, last)
        last = text[-1:] or last


def without_marks(text: str, before: str = "") -> str:
    """Returns a text without byte-order marks, which joined files have in the middle too.

    One that follows a space is kept, because it is a word in WikiText's vocabulary.

    Args:
        text: A block of text.
        before: The character before the block, if there is one.
    """
    if "\ufeff" not in text:
        return text
    space = " " if before == " " else ""
    return re.sub("(?<! )\ufeff", "", space + text)[len(space) :]


def numbered_lines(blocks: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    """Yields each line without its end, and its number from 1.

    A line longer than `limits.LINE_CHARACTERS` is refused before the rest of it is read.

    Args:
        blocks: Text with `\\n` line ends, cut anywhere.
        name: What messages call the text.
    """
    number, unfinished = 1, ""
    for block in blocks:
        lines = (unfinished + block).split("\n")
        _check_lengths(lines, name, number)
        unfinished = lines.pop()
        yield from enumerate(lines, number)
        number += len(lines)
    if unfinished:
        yield number, unfinished


def _check_lengths(lines: list[str], name: str, first_number: int) -> None:
    longest = max(lines, key=len)
    if len(longest) > limits.LINE_CHARACTERS:
        raise UserError(
            f"{name}, line {first_number + lines.index(longest)}: the line is longer than "
            f"{limits.LINE_CHARACTERS:,} characters. Check that this is the right file, and put "
            "each record on a line of its own."
        )


class _Nameless(io.RawIOBase):
    """Hides a file's name from xopen, so that the content tells the compression.

    Browsers unpack a download and leave `.gz` in its name.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = self._stream.read(len(view))
        view[: len(data)] = data
        return len(data)


class _JoinedStreams(io.RawIOBase):
    """Unpacks one compressed stream after another, as pbzip2 and `cat` join them.

    `bz2.open` and `lzma.open` take a damaged later stream for the end of the file.
    """

    def __init__(
        self,
        packed: IO[bytes],
        start_stream: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor],
        padding: bytes = b"",
    ) -> None:
        self._packed = packed
        self._start_stream = start_stream
        self._padding = padding  # the byte that may fill the gaps between streams
        self._stream = start_stream()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        data = b""
        while not data:
            if self._stream.eof:
                packed = self._after_padding(self._stream.unused_data)
                if not packed:
                    return 0
                self._stream = self._start_stream()
            elif self._stream.needs_input:
                packed = self._packed.read(io.DEFAULT_BUFFER_SIZE)
                if not packed:
                    raise EOFError("it ends within a compressed stream")
            else:
                packed = b""
            data = self._stream.decompress(packed, len(view))
        view[: len(data)] = data
        return len(data)

    def _after_padding(self, unused: bytes) -> bytes:
        further = iter(lambda: self._packed.read(io.DEFAULT_BUFFER_SIZE), b"")
        chunks = (chunk.lstrip(self._padding) for chunk in itertools.chain([unused], further))
        return next(filter(None, chunks), b"")


def _unpacking(stream: IO[bytes]) -> IO[bytes]:
    packed = io.BufferedReader(_Nameless(stream))
    start = packed.peek()
    if start.startswith(b"BZh"):
        return io.BufferedReader(_JoinedStreams(packed, bz2.BZ2Decompressor))
    if start.startswith(b"\xfd7zXZ\0"):
        return io.BufferedReader(_JoinedStreams(packed, lzma.LZMADecompressor, padding=b"\0"))
    return xopen(packed, "rb", threads=0)


def unpacked(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """Yields the bytes of a plain, gzip, bzip2, xz or zstd stream in blocks."""
    with _damage_reported(name):
        plain = _unpacking(stream)
    with plain:
        while True:
            with _damage_reported(name):
                block = plain.read(BLOCK_BYTES)
            if not block:
                return
            yield block


@contextlib.contextmanager
def _damage_reported(name: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each of xopen's back ends has an error class of its own.
        raise UserError(
            f"{name} is damaged or cut short ({error}). Copy or download it again."
        ) from error
