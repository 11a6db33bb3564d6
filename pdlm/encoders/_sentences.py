"""The sentences that a user gives to an encoder or a tagger, as words that are as written."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from pdlm.config import DataConfig
from pdlm.data import conllu, text
from pdlm.errors import UserError, did_you_mean

# A string of lines; or sentences, each a string or a list of words.
Sentences = str | Iterable[str | Sequence[str]]

_T = TypeVar("_T")
_FORMATS = {"text": "plain text", "conllu": "CoNLL-U", "json": "JSON Lines"}
_GROUP = 512  # sentences that are sorted by width together


def as_written(data: DataConfig, split_punctuation: bool = False) -> DataConfig:
    """A run's options, changed so that no line is dropped and no word loses its case."""
    splits = data.split_punctuation or split_punctuation
    return dataclasses.replace(
        data, lowercase=False, keep_blank_lines=True, split_punctuation=splits
    )


def words_of(sentences: Sentences, data: DataConfig) -> Iterator[list[str]]:
    """Each sentence's words. A string is split as the run's text was."""
    every = text.split_lines(sentences) if isinstance(sentences, str) else sentences
    for number, sentence in enumerate(every, 1):
        if isinstance(sentence, str):
            yield from _split([sentence], f"sentence {number}", as_written(data))
        elif isinstance(sentence, Iterable) and all(map(_is_word, words := list(sentence))):
            yield words
        else:
            raise UserError(
                f"Sentence {number} is not valid: give a string, or a list of words, in whole "
                "Unicode characters."
            )


def _split(records: Iterable[str], name: str, data: DataConfig) -> Iterator[list[str]]:
    """Each record is one sentence, so a line end within it is a space and no `<eos>`."""
    lines = (" ".join(text.split_lines(record)) for record in records)
    return (tokens[:-1] for tokens in text.read_records(lines, name, data))


def _is_word(word: object) -> bool:
    return isinstance(word, str) and text.is_whole(word)


def open_sentences(
    path: str | os.PathLike[str], data: DataConfig, encoding: str | None, format: str | None
) -> text.Decoded:
    """A file, or "-" for standard input. Where nothing tells the format, its start does."""
    if format is not None and format not in _FORMATS:
        raise UserError(f"format={format!r} is not known. {did_you_mean(format, _FORMATS)}")
    given = text.open_input(path, data, encoding)
    if format is not None or given.format != "text":
        return given._replace(format=format or given.format)
    first, name = next(given.blocks, ""), given.name
    if (guess := _guessed_format(first)) != "text":
        name += f" (taken for {_FORMATS[guess]}; --format=text reads it as plain text)"
    return text.Decoded(name, guess, itertools.chain([first], given.blocks))


def _guessed_format(start: str) -> str:
    # An array or a heading is no JSON Lines, but is better refused than read as prose.
    if re.search(r'^[ \t\[]*\{\s*"[^"\n]*"\s*:', start[:200], re.MULTILINE):
        return "json"
    has_comment = re.match(r"\s*# ?((sent_id|text) ?=|newdoc\b)", start)
    return "conllu" if has_comment or any(map(conllu.resembles, start.split("\n"))) else "text"


def read_words(given: text.Decoded, data: DataConfig) -> Iterator[list[str]]:
    """The words of each line, record or CoNLL-U sentence."""
    if given.format == "conllu":
        sentences = conllu.sentences(given.blocks, given.name)
        return ([word.form for word in words] for words in sentences)
    if given.format == "json":
        return _split(text.json_texts(given.blocks, given.name, data), given.name, data)
    return (line[:-1] for line in text.lines_of(text.tokens_of(given, data)))


def in_groups(sentences: Iterable[_T]) -> Iterator[list[_T]]:
    """A bounded number at a time."""
    rest = iter(sentences)
    while group := list(itertools.islice(rest, _GROUP)):
        yield group
