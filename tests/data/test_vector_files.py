"""Vector files, however they were saved, and against gensim."""

import gzip
import pickle
import zipfile

import numpy as np
import pytest
from gensim.models import KeyedVectors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pdlm.data import vector_files
from pdlm.errors import UserError

WORDS = ["the", "café", "new\u00a0york", "1984", "語", "#", "a\u2028b"]
MATRIX = np.random.default_rng(0).normal(size=(len(WORDS), 6)).astype(np.float32)
TEXT = "2 2\ncafé 0.5 -1\nb 2 3e0\n"
WORD = st.text(st.characters(min_codepoint=0x21, exclude_categories=["Cs"]), min_size=1, max_size=8)


def assert_holds(path, words, matrix):
    found_words, found = vector_files.read(path)
    assert found_words == words and found.tobytes() == np.asarray(matrix, np.float32).tobytes()


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("name", ["v.txt", "v.vec.gz", "v.bin", "v.bin.bz2"])
def test_gensim_and_pdlm_read_each_others_files(tmp_path, name, header):
    path, binary, peer = tmp_path / name, ".bin" in name, KeyedVectors(6)
    peer.add_vectors(WORDS, MATRIX)
    peer.save_word2vec_format(str(path), binary=binary, write_header=header)
    assert_holds(path, WORDS, MATRIX)
    vector_files.write(path, WORDS, MATRIX, header=header)
    assert_holds(path, WORDS, MATRIX)
    if header or not binary:  # gensim does not read the fourth kind.
        peer = KeyedVectors.load_word2vec_format(str(path), binary=binary, no_header=not header)
        assert peer.index_to_key == WORDS and peer.vectors.tobytes() == MATRIX.tobytes()


@given(
    st.data(), st.lists(WORD, min_size=1, max_size=5, unique=True), st.sampled_from(["txt", "bin"])
)
def test_what_is_written_is_read_back_exactly(tmp_path_factory, data, words, suffix):
    floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
    matrix = data.draw(
        arrays(np.float32, (len(words), data.draw(st.integers(1, 5))), elements=floats)
    )
    path = tmp_path_factory.mktemp("vectors") / f"v.{suffix}"
    vector_files.write(path, words, matrix)
    assert_holds(path, words, matrix)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", " \r\n").encode("utf-8-sig"),
        TEXT.replace(" ", "\t").encode("utf-16"),
        TEXT.replace("\n", "\n\n").replace(" ", "  ").encode(),
        TEXT[4:].replace("café", '"café"').replace("b", '"b"').encode(),
        gzip.compress(TEXT[4:-1].encode(), mtime=0),  # Workers must collect the same names.
    ],
)
def test_other_ways_of_saving(tmp_path, content):
    (tmp_path / "v").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "v.zip", "w") as archive:
        archive.writestr("v", content)
    for name in ("v", "v.zip"):
        assert_holds(tmp_path / name, ["café", "b"], [[0.5, -1], [2, 3]])


@pytest.mark.parametrize("corner", ["", "word"])
def test_numbered_columns_are_a_heading(tmp_path, corner):
    rows = [[corner, *range(9)], ["a", *[0.5] * 9]]
    (tmp_path / "v").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    assert_holds(tmp_path / "v", ["a"], [[0.5] * 9])


def test_a_binary_files_words_take_the_encoding(tmp_path, capsys):
    (tmp_path / "v").write_bytes(b"1 1\ncaf\xe9 \0\0\x80?")
    assert vector_files.read(tmp_path / "v", encoding="cp1252")[0] == ["café"]
    assert vector_files.read(tmp_path / "v")[0] == ["caf\ufffd"]
    assert "Set --encoding" in capsys.readouterr().err


def test_gloves_words_may_hold_spaces(tmp_path):
    (tmp_path / "v").write_text("a 1 2\n. . . 3 4\n")
    assert_holds(tmp_path / "v", ["a", ". . ."], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no vectors"),
        (b"0.5 1 2\n-1.5 3 4\n", "numbers but no words"),
        (b"a 1 2\nb 3\n", "line 2: expected a word and 2 numbers"),
        (b"a 1 2\nb 3 4 5\n", "line 2: expected a word and 2 numbers"),
        (b"a 1 2\nb 3 4,5\n", "line 2: '4,5' is no number"),
        (b"a 1 2\n\nb nan 4\n", "line 3: 'b' has a NaN"),
        (b"3 2\na 1 2\n", "line 2: the file ends after 1 vectors"),
        (b"a 1 2\ncaf\xe9 1 2\n", "line 2: byte 0xe9"),
        (b"2 2\na \0\0\x80?\0\0\x80?\nb \0\0", "entry 2 of 2"),
        (pickle.dumps({"a": [1, 2]}), "gensim or fastText model"),
    ],
)
def test_a_malformed_file_gets_its_line(tmp_path, content, message):
    (tmp_path / "v").write_bytes(content)
    with pytest.raises(UserError, match=message):
        vector_files.read(tmp_path / "v")
