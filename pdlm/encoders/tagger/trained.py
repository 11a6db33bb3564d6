"""A trained tagger, opened from its run folder."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax

from pdlm.data import conllu, numbered_lines
from pdlm.encoders._network import from_run
from pdlm.encoders._sentences import (
    Sentences,
    as_written,
    in_groups,
    open_sentences,
    read_words,
    words_of,
)
from pdlm.encoders.tagger.inputs import Inputs
from pdlm.encoders.tagger.task import TaggerModel
from pdlm.encoders.tagger.treebank import ENCODER_FOLDER, VECTORS_COPY
from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.system import parallel
from pdlm.training import Commands, Figure, Kind, read_word_table


class TaggerKind(Kind):
    """A kind that predicts a tag for each word of a treebank."""

    commands = Commands(
        "a tagger",
        "tagger train",
        "tagger predict",
        "words, characters, tagger_elmo or tagger_bert",
    )
    figure = Figure("accuracy", lambda accuracy: 1 - accuracy, can_calibrate=False)


class Tagger:
    """The best checkpoint of a run; `pdlm.encoders.load_tagger` makes one."""

    def __init__(self, workdir: str | os.PathLike[str]) -> None:
        folder = RunFolder(workdir)
        record = folder.record()
        self._config = config = record.config
        TaggerKind.of(config, folder.path)
        parallel.device_count()
        self._params = parallel.replicate(folder.checkpoints.best().kept_params)
        self._tags, vocabulary = tuple(record.corpus["tags"]), folder.vocabulary()
        if config.tagger.words:
            folder.check_vocabulary(vocabulary, len(self._params["tables"]["words"]))
        network = from_run(_stored(folder, ENCODER_FOLDER)) if config.tagger.encoder else None
        vectors = read_word_table(_stored(folder, VECTORS_COPY)) if config.model.vectors else None
        self._model = TaggerModel(config, Inputs(config, vocabulary, network, vectors))

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags of the training sentences."""
        return self._tags

    def predict(self, sentences: Sentences) -> list[list[str]]:
        """A tag for each word.

        Args:
            sentences: Each is a list of words, or a string that is split at whitespace. One
                string alone has a sentence on each line.
        """
        return [tags for _, tags in self._tagged(words_of(sentences, self._config.data))]

    def predict_file(
        self,
        text: str | os.PathLike[str],
        *,
        format: str | None = None,
        split_punctuation: bool = False,
        encoding: str | None = None,
    ) -> Iterator[str]:
        """The lines of CoNLL-U for a file; "-" is standard input.

        Args:
            text: CoNLL-U, of which only UPOS changes; or text with a sentence on each line.
            format: "text", "conllu" or "json" for JSON Lines. By default it is recognised.
            split_punctuation: Makes each punctuation mark of plain text a word.
            encoding: That of the file, if it differs from the run's `data.encoding`.
        """
        data = as_written(self._config.data, split_punctuation)
        given = open_sentences(text, data, encoding, format)
        if given.format == "conllu":
            lines = [line for _, line in numbered_lines(given.blocks)]
            return self._changed_lines(lines, given.name)
        return self._new_lines(read_words(given, data))

    def _tagged(self, sentences: Iterable[list[str]]) -> Iterator[tuple[list[str], list[str]]]:
        for group in in_groups(sentences):
            with jax.enable_x64(False), parallel.explained_failures():
                found = iter(self._model.tag(self._params, self._model.inputs.text(group)))
            for words in group:
                yield words, [self._tags[tag] for tag in itertools.islice(found, len(words))]

    def _new_lines(self, sentences: Iterable[list[str]]) -> Iterator[str]:
        for words, tags in self._tagged(filter(None, sentences)):
            for index, (word, tag) in enumerate(zip(words, tags, strict=True), 1):
                yield conllu.retagged(conllu.line_for(index, word), tag)
            yield ""

    def _changed_lines(self, lines: list[str], name: str) -> Iterator[str]:
        sentences = list(conllu.sentences((f"{line}\n" for line in lines), name))
        tagged = self._tagged([word.form for word in words] for words in sentences)
        for words, (_, tags) in zip(sentences, tagged, strict=True):
            for word, tag in zip(words, tags, strict=True):
                lines[word.line - 1] = conllu.retagged(lines[word.line - 1], tag)
        return iter(lines)


def _stored(folder: RunFolder, name: str) -> Path:
    if not (folder.path / name).exists():
        raise UserError(
            f"{folder.path / name} is missing. Restore it, or run the same `pdlm tagger train` "
            "with one more epoch, which copies it again."
        )
    return folder.path / name


def load_tagger(workdir: str | os.PathLike[str]) -> Tagger:
    """Opens the best checkpoint of a tagger's run, which needs nothing outside its folder."""
    return Tagger(workdir)
