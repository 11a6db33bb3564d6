"""Text with its white space kept, in passages of a bounded size, for sub-word tokenizers."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from pdlm.config import DataConfig
from pdlm.data import conllu, overlap
from pdlm.data.decoding import numbered_lines
from pdlm.data.documents import Document
from pdlm.errors import UserError

# A line, or so much of a long one. A held-out split may begin after any of these.
_LINE = re.compile(r"[^\n]{1,2000}\S*\n?|\n")
# The last place before a single space, where no usual tokenizer joins the two sides.
_UP_TO_A_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)
_JOINED_CHARACTERS = 2**15
_COMPARED_AT_ONCE = 2048  # passages
_LEAST_CHARACTERS = 10 * overlap.LEAST_TOKENS  # in a split that is held out


class Passage(NamedTuple):
    """A whole record, or a part of a plain file."""

    text: str
    prompt: str = ""  # comes before a record's text, and is not predicted
    is_record: bool = True
    continues: bool = False  # whether it goes on from the passage before it


ReadPassages = Callable[[], Iterator[Passage]]


def passages_of(document: Document) -> Iterator[Passage]:
    """Yields all the text of a file, but for records whose text is blank."""
    if document.rows is not None:
        yield from (record for record in lines_of(document) if record.text.strip())
        return
    parts = (match[0] for block in _blocks(document) for match in _LINE.finditer(block))
    for index, part in enumerate(parts):
        yield Passage(part, is_record=False, continues=index > 0)


def lines_of(document: Document) -> Iterator[Passage]:
    """Yields each line or record of a file by itself, blank ones too."""
    if document.rows is None:
        yield from (Passage(line) for _, line in numbered_lines(_blocks(document), document.name))
    elif document.prompts is None:
        yield from (Passage(text) for _, text in document.rows)
    else:
        # The rows' end closes the file, so the prompts must not be asked for theirs.
        for (_, text), (_, prompt) in zip(document.rows, document.prompts, strict=False):
            yield Passage(text, prompt)


def _blocks(document: Document) -> Iterator[str]:
    if document.format != "conllu":
        return document.blocks
    sentences = conllu.sentences(document.blocks, document.name)
    return (" ".join(word.form for word in words) + "\n" for words in sentences)


def joined(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Yields the same text with a plain file's parts joined, and cut only after a word."""
    waiting: Passage | None = None
    for passage in passages:
        if waiting is None or not passage.continues:
            yield from [waiting] if waiting else []
            waiting = passage
            continue
        waiting = waiting._replace(text=waiting.text + passage.text)
        if len(waiting.text) > _JOINED_CHARACTERS:
            word_end = _UP_TO_A_WORD_END.match(waiting.text)
            cut = word_end.end() if word_end else len(waiting.text)
            yield waiting._replace(text=waiting.text[:cut])
            waiting = passage._replace(text=waiting.text[cut:])
    yield from [waiting] if waiting else []


def with_held_out(
    given: Mapping[str, ReadPassages], data: DataConfig, name: str
) -> dict[str, ReadPassages]:
    """Returns all three splits. A missing one is cut from the end of `train`, between passages.

    The shares are of characters, so every tokenizer gets the same text.
    """
    shares = {"test": data.test_share, "valid": data.valid_share}
    missing = {split: share for split, share in shares.items() if split not in given}
    if not missing:
        return dict(given)

    def of_train(start: int, stop: int) -> ReadPassages:
        return lambda: itertools.islice(given["train"](), start, stop)

    ends = np.cumsum(np.fromiter((len(one.text) for one in given["train"]()), np.int64))
    found, stop = dict(given), len(ends)
    for split, share in missing.items():
        if stop < 2:
            raise UserError(
                f"{name} has too few lines or records to hold out a {split} split. Add text, or "
                "give a folder of splits."
            )
        start = min(int(np.searchsorted(ends, ends[stop - 1] - share * ends[-1])) + 1, stop - 1)
        if data.guard_splits:
            long_enough = int(np.searchsorted(ends, ends[stop - 1] - _LEAST_CHARACTERS))
            start = min(start, max(long_enough, 2 * stop // 3))
        found[split], stop = of_train(start, stop), start
    return found | {"train": of_train(0, stop)}


def guarded(
    texts: Mapping[str, ReadPassages], given: Collection[str], name: str
) -> tuple[dict[str, ReadPassages], list[str]]:
    """Takes the text of the splits that were cut from `train` out of it, and checks `given` ones.

    Returns:
        The splits, and lines on what it found.
    """
    texts = dict(texts)
    found = []
    if cut := [texts[split] for split in ("valid", "test") if split not in given]:
        held = (lines for read in cut for lines in _as_bytes(read))
        repeats = overlap.Overlap(held, overlap.OF_BYTES)
        dropped = np.concatenate([repeats.read(lines) for lines in _as_bytes(texts["train"])])
        if dropped.any():
            texts["train"] = functools.partial(_without, dropped, texts["train"])
            overlap.check_left(name, _characters(texts["train"]), min(map(_characters, cut)))
            found.append(overlap.describe_dropped(int(dropped.sum())))
    for split in ("valid", "test"):
        own = _as_bytes(texts[split])
        train = _as_bytes(texts["train"])
        are_records = next(texts[split]()).is_record
        if split in given:
            found.append(overlap.measure(split, own, train, overlap.OF_BYTES))
        # Short records stay in `train`, since a task may have only a few distinct ones.
        elif are_records and (share := overlap.share_in(train, own, overlap.OF_BYTES)):
            found.append(f"{split}: {share:.2%} of it is short records that train has too")
    return texts, found


def _as_bytes(read: ReadPassages) -> Iterator[overlap.Lines]:
    for are_records, alike in itertools.groupby(read(), lambda passage: passage.is_record):
        while block := list(itertools.islice(alike, _COMPARED_AT_ONCE)):
            encoded = [(passage.prompt + passage.text).encode() for passage in block]
            lengths = np.fromiter(map(len, encoded), np.int64)
            yield overlap.Lines(np.frombuffer(b"".join(encoded), np.uint8), lengths, are_records)


def _without(dropped: overlap.Mask, read: ReadPassages) -> Iterator[Passage]:
    continues = False  # A file whose start is left out starts at its first passage that is kept.
    for passage, is_dropped in zip(read(), dropped, strict=True):
        continues = continues and passage.continues
        if not is_dropped:
            yield passage._replace(continues=continues)
            continues = True


def _characters(read: ReadPassages) -> int:
    return sum(len(passage.text) for passage in read())
