"""Says what was read, so that a person sees a misreading at once."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pdlm.data.text import EOS, LINE_END, WordChunks

_SHOWN_FILES, _SHOWN_TOKENS, _SHOWN_CHARACTERS = 4, 10, 24
_SAMPLED_TOKENS = 5000

# Closing tags and a few others, since corpora have words such as <unk>, <s> and </s>.
_HTML = re.compile(
    r"< ?/ ?(p|div|span|a|li|ul|td|tr|h[1-6]|b|i|em|strong|title|head|body|html|script)>"
    r"|<(br ?/? ?>|p>|! ?doctype html|html\b|div\b|a href)",
    re.IGNORECASE,
)
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese kana and Chinese characters.
_UNSPACED_SCRIPTS = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_CHINESE = re.compile("[\u3040-\u30ff\u3400-\u9fff]")


def first_tokens(chunks: WordChunks) -> list[str]:
    """Returns the tokens that a text starts with: enough to judge what it is."""
    tokens: list[str] = []
    for chunk in chunks:
        tokens += chunk[:_SAMPLED_TOKENS]
        if len(tokens) >= _SAMPLED_TOKENS:
            break
    return tokens


def shown_tokens(tokens: Sequence[str]) -> str:
    """Returns the first few tokens, safe to print."""
    shown = []
    for token in tokens[:_SHOWN_TOKENS]:
        token = EOS if token == LINE_END else token
        if len(token) > _SHOWN_CHARACTERS:
            token = f"{token[:_SHOWN_CHARACTERS]}..."
        shown.append(token if token.isprintable() else repr(token)[1:-1])
    return " ".join(shown)


def shown_files(paths: Sequence[Path]) -> str:
    """Returns the names of some files; of many, the first and the last."""
    if len(paths) > _SHOWN_FILES:
        return f"{len(paths):,} files, {paths[0]} to {paths[-1]}"
    return ", ".join(map(str, paths))


def notes_on(tokens: Sequence[str], name: str) -> Iterator[str]:
    """Yields a note if the first tokens of a text look like markup or whole sentences."""
    words = [token for token in tokens[:_SAMPLED_TOKENS] if token not in (LINE_END, EOS)]
    text = " ".join(words)
    if len(_HTML.findall(text)) >= max(2, len(words) / 200):
        yield (
            f"Note: {name} looks like HTML, and its tags are read as words. Extract the text "
            "first, for example with trafilatura or Beautiful Soup."
        )
    unspaced = len(_UNSPACED_SCRIPTS.findall(text))
    # Segmented Chinese has under two characters a word, and Thai about four.
    longest_mean = 3.5 if len(_CHINESE.findall(text)) > unspaced / 2 else 9
    if unspaced > longest_mean * len(words):
        yield (
            f"Note: {name} looks like text without spaces between words, such as Chinese, "
            "Japanese or Thai, so a whole sentence is read as one word. Segment it first, for "
            "example with jieba, MeCab or PyThaiNLP, or put a space between all characters."
        )
