"""The vocabulary of a language model on sub-words."""

import dataclasses
import json

import numpy as np
from numpy.typing import NDArray

from pdlm.data.examples import Examples
from pdlm.data.text_tokenizer import TextTokenizer
from pdlm.data.vocabulary import Ids, Vocabulary

_STORED = ("bos", "eos", "adds_bos", "options", "generation")  # of the tokenizer's fields


@dataclasses.dataclass(frozen=True, eq=False)
class SubwordVocabulary(Vocabulary):
    """A tokenizer's tokens, in its own order. `Vocabulary` describes the methods."""

    tokenizer: TextTokenizer

    @classmethod
    def of(cls, tokenizer: TextTokenizer) -> "SubwordVocabulary":
        """Returns a tokenizer's vocabulary, with counts of 0."""
        return cls(tokenizer.words, np.zeros(len(tokenizer.words), np.int64), tokenizer)

    @classmethod
    def from_files(cls, content: bytes, tokenizer: bytes) -> "SubwordVocabulary":
        """Returns the vocabulary that `to_json` and the tokenizer's own file describe."""
        stored = json.loads(content)
        fields = {name: stored[name] for name in _STORED if name in stored}
        found = TextTokenizer(tokenizer.decode(), rows=len(stored["words"]), **fields)
        if list(found.words) != stored["words"]:
            raise ValueError("the tokenizer has other tokens")
        return cls(found.words, np.array(stored["counts"], np.int64), found)

    @property
    def bos(self) -> int:
        return self.tokenizer.bos

    @property
    def eos(self) -> int:
        return self.tokenizer.eos

    @property
    def unk(self) -> int:
        return self.eos if self.tokenizer.unk is None else self.tokenizer.unk

    def is_unknown(self, ids: Ids) -> NDArray[np.bool_]:
        return np.asarray(ids == self.tokenizer.unk)

    def ends_line(self, ids: Ids) -> NDArray[np.bool_]:
        return np.isin(ids, self.tokenizer.line_ends)

    def size_in_bytes(self, text: Examples) -> int | None:
        return None if self.is_unknown(text.targets).any() else text.size

    def to_json(self) -> bytes:
        fields = {name: getattr(self.tokenizer, name) for name in _STORED}
        return json.dumps(json.loads(super().to_json()) | fields, ensure_ascii=False).encode()
