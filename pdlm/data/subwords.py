"""Cutting words into sub-words, with a tokenizer of the `tokenizers` library."""

from collections.abc import Sequence

from pdlm.system import library

TOKENIZER_FILE = "tokenizer.json"


class SubwordTokenizer:
    """A tokenizer of the `tokenizers` library, applied to one word at a time."""

    def __init__(self, content: str) -> None:
        self.content = content
        parse = library("tokenizers").Tokenizer.from_str
        try:
            self._tokenizer = tokenizer = parse(content)
        except Exception as error:  # The library raises no narrower type.
            raise ValueError(str(error)) from error
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # So "[SEP]" in a text is text.
        self.first, self.last = tokenizer.encode("").ids
        self.size = max(tokenizer.get_vocab().values()) + 1
        unknown = map(tokenizer.token_to_id, ("[UNK]", "<unk>"))
        self._unknown = next((id_ for id_ in unknown if id_ is not None), self.last)

    def __call__(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's ids: at least one. The space marks a word's start for RoBERTa."""
        spaced = [f" {word}" for word in words]
        found = self._tokenizer.encode_batch_fast(spaced, add_special_tokens=False)
        return [encoding.ids or [self._unknown] for encoding in found]
