"""The sentences that a user gives to an encoder or a tagger, with each word as written."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from pdlm.config import DataConfig
from pdlm.data import Document, ReadOptions, conllu, open_inputs, text
from pdlm.errors import UserError

# A string of lines; or sentences, each a string or a list of words.
Sentences = str | Iterable[str | Sequence[str]]

_T = TypeVar("_T")
_GROUP = 512  # sentences that are sorted by width together


def as_written(data: DataConfig, split_punctuation: bool = False) -> DataConfig:
    """Returns a run's options, changed so that no line is dropped and no word loses its case."""
    splits = data.split_punctuation or split_punctuation
    return dataclasses.replace(
        data, lowercase=False, keep_blank_lines=True, split_punctuation=splits
    )


def words_of(sentences: Sentences, data: DataConfig) -> Iterator[list[str]]:
    """Yields each sentence's words. A string is split as the run's text was."""
    every = text.split_lines(sentences) if isinstance(sentences, str) else sentences
    for number, sentence in enumerate(every, 1):
        if isinstance(sentence, str):
            lines = text.read_records([_one_line(sentence)], f"sentence {number}", as_written(data))
            yield from (tokens[:-1] for tokens in lines)
        elif isinstance(sentence, Iterable) and all(map(_is_word, words := list(sentence))):
            yield words
        else:
            raise UserError(
                f"Sentence {number} is not valid: give a string, or a list of words, in whole "
                "Unicode characters."
            )


def _one_line(record: str) -> str:
    """Returns a record with spaces for its line ends, since it is one sentence."""
    return " ".join(text.split_lines(record))


def _is_word(word: object) -> bool:
    return isinstance(word, str) and text.is_whole(word)


class SentenceFiles(NamedTuple):
    """The files of an input, which can be read once."""

    format: str  # of the first
    documents: Iterator[Document]


def open_sentences(
    path: str | os.PathLike[str],
    data: DataConfig,
    encoding: str | None,
    format: str | None,
    text_field: str | None = None,
) -> SentenceFiles:
    """Opens a file, a pattern, or "-" for standard input.

    Text that starts like another format is read as that, unless `format` is given.
    """
    options = ReadOptions.of_input(data, encoding, format, text_field)
    documents = open_inputs(path, options._replace(follows_resemblance=True))
    first = next(documents)
    return SentenceFiles(first.format, itertools.chain([first], documents))


def read_words(files: SentenceFiles, data: DataConfig) -> Iterator[list[str]]:
    """Yields the words of each line, row or CoNLL-U sentence."""
    for document in files.documents:
        yield from words_in(document, data)


def words_in(document: Document, data: DataConfig) -> Iterator[list[str]]:
    """Yields the words of each sentence of one file."""
    if document.format == "conllu":
        sentences = conllu.sentences(document.blocks, document.name)
        return ([word.form for word in words] for words in sentences)
    if document.rows is not None:
        rows = ((number, _one_line(record)) for number, record in document.rows)
        document = dataclasses.replace(document, rows=rows)
    return (line[:-1] for line in text.lines_of(document, data))


def in_groups(sentences: Iterable[_T]) -> Iterator[list[_T]]:
    """Yields the sentences in lists of a bounded length."""
    rest = iter(sentences)
    while group := list(itertools.islice(rest, _GROUP)):
        yield group
