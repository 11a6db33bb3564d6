"""Turns the bytes of a file, compressed or not, into blocks and lines of text."""

import codecs
import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

import chardet
import chardet.registry
from xopen import xopen

from pdlm import limits
from pdlm.errors import UserError, os_errors
from pdlm.system import say

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

BLOCK_BYTES = 2**20

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
_UNICODE += ["utf-32", "utf-32-le", "utf-32-be"]


class Detected(NamedTuple):
    """What the first bytes of a file say about it."""

    encoding: str  # the one to read it in
    media_type: str | None  # such as application/pdf, if the bytes start as a binary format does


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
        encoding: The stated encoding. If the bytes are plainly in another, a note says so.
        encoding_option: The field or flag that sets `encoding`, for messages.
    """
    return drop_marks(decode_blocks(unpacked(stream, name), name, encoding, encoding_option))


def decode_blocks(
    blocks: Iterator[bytes], name: str, encoding: str, encoding_option: str
) -> Iterator[str]:
    """Yields the text of bytes that are already unpacked. It leaves byte-order marks in."""
    head = next(blocks, b"")
    detected = detect(head, encoding)
    if detected.encoding != encoding:
        say(encoding_note(name, detected.encoding, encoding, encoding_option))
    yield from decode_as(detected, head, blocks, name, encoding_option)


def encoding_note(name: str, used: str, stated: str, encoding_option: str) -> str:
    """Returns the note for a file that is read in another encoding than the stated one."""
    return (
        f"Note: {name} is read as {used}, not as {stated} (the value of {encoding_option}). If its "
        "words then look wrong, save it as UTF-8."
    )


def detect(head: bytes, stated: str) -> Detected:
    """Returns the encoding of a text that starts with `head`: `stated`, or one of Unicode's."""
    # Other encodings extend ASCII, so a start in ASCII is no evidence against them.
    own = [stated] if is_wide(stated) else [stated, "ascii"]
    guess = chardet.detect(
        head,
        include_encodings=[*_UNICODE, *filter(chardet.registry.lookup_encoding, own)],
        max_bytes=BLOCK_BYTES,
        compat_names=False,
        no_match_encoding=None,
        empty_input_encoding=None,
    )
    found, media_type = guess["encoding"], guess["mime_type"]
    # chardet names a legacy encoding by its superset, which may read some bytes differently.
    if found in _UNICODE and not _same(found, stated):
        return Detected(found.removesuffix("-sig"), None)
    is_known_binary = media_type not in (None, "text/plain", "application/octet-stream")
    return Detected(stated, media_type if found is None and is_known_binary else None)


def _same(first: str, second: str) -> bool:
    return len({codecs.lookup(name).name.removesuffix("-sig") for name in (first, second)}) == 1


def is_wide(encoding: str) -> bool:
    """Returns whether an encoding is a form of UTF-16 or UTF-32."""
    return codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))


def decode_as(
    detected: Detected, head: bytes, rest: Iterator[bytes], name: str, encoding_option: str
) -> Iterator[str]:
    """Yields the text of `head` and the blocks after it, with `\\n` line ends."""
    encoding, media_type = detected
    if media_type == "application/pdf" or (b"\0" in head and not is_wide(encoding)):
        raise _binary(name, media_type, encoding_option)

    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, block = 1, head
    while True:
        final = not block
        try:
            text = newlines.decode(decoder.decode(block, final), final)
        except UnicodeDecodeError as error:
            if media_type:
                raise _binary(name, media_type, encoding_option) from None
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
            raise _binary(name, media_type, encoding_option)
        line += text.count("\n")
        yield text.replace("\x1a", "")  # DOS ends a file with Ctrl-Z.
        if final:
            return
        block = next(rest, b"")


def _binary(name: str, media_type: str | None, encoding_option: str) -> UserError:
    if media_type:
        return UserError(
            f"{name} is a binary file ({media_type}). Unpack it, or save it as text or CSV. "
            "Text may be compressed with gzip, bzip2, xz or zstd."
        )
    return UserError(
        f"{name} is a binary file, or holds NUL characters. Give text, which may be compressed "
        f"with gzip, bzip2, xz or zstd. If it is UTF-16, set {encoding_option} to utf-16-le."
    )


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


def unpacked(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """Yields the bytes of a plain, gzip, bzip2, xz or zstd stream in blocks."""
    with _damage_reported(name):
        plain = xopen(io.BufferedReader(_Nameless(stream)), "rb", threads=0)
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
