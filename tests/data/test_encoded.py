"""`pdlm.read_corpus`, and the tokenizer of words."""

import collections
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pdlm
from tests.support import write_corpus


def test_a_corpus_as_ids_vocabulary_and_counts(tmp_path):
    texts = {"train": "The cat sat\nthe dog\nthe cat\n", "valid": "the bird\n", "test": "dog\n"}
    corpus = pdlm.read_corpus(
        write_corpus(tmp_path, **texts), lowercase=True, min_count=2, guard_splits=False
    )
    assert corpus.vocabulary == ("<eos>", "the", "<unk>", "cat")
    assert corpus.counts.tolist() == [3, 3, 2, 2]
    assert corpus.ids["train"].tolist() == [1, 3, 2, 0, 1, 2, 0, 1, 3, 0]
    assert corpus.ids["valid"].tolist() == [1, 2, 0]
    assert corpus.unknown["valid"].tolist() == [False, True, False]
    assert corpus.tokenizer.decode(corpus.ids["train"]) == "the cat <unk>\nthe <unk>\nthe cat\n"


def test_it_reads_what_a_run_reads(corpus, trained):
    read, model = pdlm.read_corpus(corpus), pdlm.load(trained)
    text = (corpus / "test.txt").read_text(encoding="utf-8")
    assert read.vocabulary == model.words
    np.testing.assert_array_equal(model.tokenizer.encode(text).ids, read.ids["test"])
    counted = collections.Counter((corpus / "train.txt").read_text(encoding="utf-8").split())
    assert all(read.counts[read.vocabulary.index(word)] == n for word, n in counted.items())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lower": True}, "data.lowercase"),
        ({"min_count": 0}, "data.min_count"),
        ({"word_dropout": True}, "word_dropout"),
    ],
)
def test_a_bad_option_is_named(corpus, options, cause):
    with pytest.raises(pdlm.UserError, match=cause):
        pdlm.read_corpus(corpus, **options)


def test_offsets_point_into_the_text_as_written(corpus):
    tokenizer = pdlm.read_corpus(corpus, lowercase=True, split_punctuation=True).tokenizer
    text = "\ufeffCAFE\u0301,  w1\r\n\nnew"
    ids, offsets, unknown = tokenizer.encode(text)
    assert [text[a:b] for a, b in offsets] == ["CAFE\u0301", ",", "w1", "\r\n", "\n", "new", ""]
    assert unknown.tolist() == [False, True, False, False, False, True, False]
    assert tokenizer.decode(ids) == "café <unk> w1\n\n<unk>\n"
    with pytest.raises(ValueError, match="ids must be"):
        tokenizer.decode([-1])


@pytest.mark.parametrize("splits", [False, True])
def test_each_token_is_the_text_at_its_offsets(corpus, splits):
    tokenizer = pdlm.read_corpus(corpus, split_punctuation=splits).tokenizer

    @given(st.text("ae\u0301 \t\n\r\ufeff\xa0\x1c\u2028.,;\u037e<>’", max_size=30))
    def check(text):
        (line,) = tokenizer.read_lines([text], "text")
        for token, (start, end) in zip(line.tokens, tokenizer.encode(text).offsets, strict=True):
            written = unicodedata.normalize("NFC", text[start:end].replace("\ufeff", ""))
            assert written.strip("\r\n") == token.replace("\ufeff", "").replace("<eos>", "")

    check()
