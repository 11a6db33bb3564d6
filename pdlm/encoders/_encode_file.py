"""What `pdlm encoder encode` does: from a file of sentences to their vectors."""

import os
from collections.abc import Iterator
from pathlib import Path

from pdlm.encoders._encoder import Encoder, Layer, encode_stream, open_network, vector_shape
from pdlm.encoders._sentences import as_written, open_sentences, read_words
from pdlm.encoders._vector_output import as_json, write_archive


class EncodedFile:
    """A file's sentences, which are encoded as they are written out. They can be written once."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        text: str,
        *,
        layer: Layer,
        piece: str,
        format: str | None,
        split_punctuation: bool,
        encoding: str | None,
        text_field: str | None,
    ) -> None:
        network = open_network(source)
        encoder = Encoder(network)
        self._shape = vector_shape(encoder, layer)
        data = as_written(network.config.data, split_punctuation)
        sentences = read_words(open_sentences(text, data, encoding, format, text_field), data)
        self._encoded = encode_stream(encoder, sentences, layer, piece)

    def json_lines(self) -> Iterator[str]:
        """Yields a line of JSON for each sentence."""
        return (as_json(words, vectors) for words, vectors in self._encoded)

    def save(self, path: Path) -> tuple[int, int]:
        """Writes a NumPy archive, and returns the numbers of sentences and of words."""
        return write_archive(path, self._encoded, self._shape)
