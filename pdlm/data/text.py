"""The one way that text becomes tokens, for training and for all later text."""

import functools
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pdlm import limits
from pdlm.config import DataConfig, check_encoding
from pdlm.data import conllu
from pdlm.data.decoding import decode, decode_file, without_marks
from pdlm.errors import UserError, did_you_mean

EOS, UNK = "<eos>", "<unk>"
# Ends an input line. It is read as EOS, but no word can be mistaken for it.
LINE_END = "\n"


COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_INPUT_ENCODING = "--encoding (`encoding=` in Python; by default the run's data.encoding)"

WordChunks = Iterator[list[str]]


def plain_name(path: Path) -> str:
    """A file's name in lower case, less the suffix of its compression."""
    return (path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name).lower()


def format_of(path: Path) -> str:
    """By the file's name: json, conllu or text."""
    name = plain_name(path)
    if name.endswith(JSON_SUFFIXES):
        return "json"
    return "conllu" if name.endswith(".conllu") else "text"


class Decoded(NamedTuple):
    """A text that can be read once."""

    name: str  # for messages
    format: str
    blocks: Iterator[str]


def read_file(path: Path, data: DataConfig) -> WordChunks:
    """The tokens of a corpus's file."""
    return tokens_of(_open_file(path, data.encoding, "data.encoding"), data)


def open_input(text: str | os.PathLike[str], data: DataConfig, encoding: str | None) -> Decoded:
    """A file that is given to a trained model, with its `--encoding`; "-" is standard input."""
    if encoding is None:
        encoding = data.encoding
    check_encoding(encoding, "--encoding")
    if text != "-":
        return _open_file(Path(text).expanduser(), encoding, _INPUT_ENCODING)
    name = "standard input"
    return Decoded(name, "text", decode(sys.stdin.buffer, name, encoding, _INPUT_ENCODING))


def _open_file(path: Path, encoding: str, encoding_option: str) -> Decoded:
    return Decoded(str(path), format_of(path), decode_file(path, encoding, encoding_option))


def tokens_of(text: Decoded, data: DataConfig) -> WordChunks:
    """The tokens, a bounded number at a time, with `LINE_END` after each line of any length."""
    if text.format == "json":
        return read_records(json_texts(text.blocks, text.name, data), text.name, data)
    if text.format == "conllu":
        sentences = conllu.sentences(text.blocks, text.name)
        return ([*(as_token(word.form, data) for word in words), LINE_END] for words in sentences)
    return _tokenize(text.blocks, text.name, data)


def split_lines(text: str) -> list[str]:
    """A string's lines, which end where a file's would."""
    return _plain_line_ends(text).removesuffix("\n").split("\n")


def _plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_token(form: str, data: DataConfig) -> str:
    """A word that is already cut out, as one token: `_` stands for the spaces within it."""
    return "_".join(normalize(form, data).split()) or "_"


def is_whole(text: str) -> bool:
    """Whether a string is free of half characters, which no encoding can hold."""
    return not re.search("[\ud800-\udfff]", text)


def read_records(texts: Iterable[str], name: str, data: DataConfig) -> WordChunks:
    """The tokens of each text. A line end within one is an `EOS`; `LINE_END` closes it."""
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise UserError(
                f"{name}: expected a string, not a {type(text).__name__}. Join words with spaces."
            )
        text = _plain_line_ends(without_marks(text))
        if not is_whole(text):
            raise UserError(
                f"{name}, record {number}: the text holds half a Unicode character. Mend or "
                "remove it."
            )
        chunks = _tokenize([text or "\n"], f"{name}, record {number}", data)
        if tokens := [EOS if token == LINE_END else token for chunk in chunks for token in chunk]:
            yield [*tokens[:-1], LINE_END]


def lines_of(tokens: WordChunks) -> WordChunks:
    """The same tokens, one input line at a time, each with its `LINE_END`."""
    line: list[str] = []
    for chunk in tokens:
        for token in chunk:
            line.append(token)
            if token == LINE_END:
                yield line
                line = []


def _tokenize(blocks: Iterable[str], name: str, data: DataConfig) -> WordChunks:
    number, held = 1, ""  # `held` is a word that the next block may continue.
    has_words = False  # of the current line
    for block in _with_final_newline(blocks):
        text = held + block
        held = "" if not text or text[-1].isspace() else text.rsplit(None, 1)[-1]
        *lines, rest = _spaced(text[: len(text) - len(held)], data).split("\n")
        tokens: list[str] = []
        for line in lines:
            words = line.split()
            tokens += words
            if words or has_words or data.keep_blank_lines:
                tokens.append(LINE_END)
            has_words = False
        words = rest.split()
        tokens += words
        has_words |= bool(words)

        _check_tokens([*lines, f"{rest} {held}"], name, number)
        number += len(lines)
        yield tokens


def _check_tokens(lines: list[str], name: str, first_line: int) -> None:
    if max(map(len, lines)) <= limits.TOKEN_CHARACTERS:
        return
    for number, line in enumerate(lines, first_line):
        if max(map(len, line.split()), default=0) > limits.TOKEN_CHARACTERS:
            raise UserError(
                f"{name}, line {number}: a token is longer than {limits.TOKEN_CHARACTERS:,} "
                "characters. Separate words with spaces, or remove the line."
            )


def _with_final_newline(blocks: Iterable[str]) -> Iterator[str]:
    last = "\n"
    for block in blocks:
        last = block[-1:] or last
        yield block
    if last != "\n":
        yield "\n"


def normalize(text: str, data: DataConfig) -> str:
    """Text as a model reads it."""
    return unicodedata.normalize("NFC", text.lower() if data.lowercase else text)


def _spaced(text: str, data: DataConfig) -> str:
    text = normalize(text, data)
    return punctuation().sub(r" \g<0> ", text) if data.split_punctuation else text


@functools.cache
def punctuation() -> re.Pattern[str]:
    """Unicode's punctuation, which `<` and `>` are not: `<unk>` stays whole."""
    marks = [c for c in map(chr, range(0x20000)) if unicodedata.category(c).startswith("P")]
    return re.compile(f"[{re.escape(''.join(marks))}]")


def json_texts(blocks: Iterable[str], name: str, data: DataConfig) -> Iterator[str]:
    """The `data.text_field` of each record of JSON Lines."""
    number, held = 0, ""
    for block in _with_final_newline(blocks):
        *lines, held = (held + block).split("\n")
        for line in lines:
            number += 1
            _check_json_length(line, name, number)
            if line.strip():
                yield _json_text(line, f"{name}, line {number}", data.text_field)
        _check_json_length(held, name, number + 1)


def _check_json_length(line: str, name: str, number: int) -> None:
    if len(line) > limits.LINE_CHARACTERS:
        raise UserError(
            f"{name}, line {number}: a JSON line is longer than {limits.LINE_CHARACTERS:,} "
            "characters. Write one object a line, and split longer documents."
        )


def _json_text(line: str, place: str, field: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise UserError(
            f"{place}: this is no JSON object. JSON Lines has one whole object on each line."
        )
    if field not in record:
        hint = did_you_mean(field, record) if record else "The object is empty."
        raise UserError(
            f"{place}: there is no field {field!r}, which data.text_field names. {hint} For a "
            "model that is already trained, rename the field."
        )
    if not isinstance(record[field], str):
        raise UserError(
            f"{place}: the field {field!r} holds no text. Mend the line, or set data.text_field."
        )
    return record[field]
