"""Benchmarks and dictionaries, as they are published and as spreadsheets save them."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm.data import word_lists
from pdlm.errors import UserError

WORD = st.text("abcé-'", min_size=1, max_size=6)


@pytest.mark.parametrize(
    "text",
    [
        "# A comment\n# Word 1\tWord 2\tHuman (mean)\ncafé\ttea\t7.5\nsun\tnull\t1\n",
        "Word 1,Word 2,Human (mean)\r\ncafé,tea,7.5\r\n,,\r\nsun,null,1",
        "word1\tword2\tPOS\tSimLex999\tconc\ncafé\ttea\tN\t7.5\t2\nsun\tnull\tA\t1\t3\n",
        "sep=;\ncafé;tea;7,5\nsun;null;1\n",
        '"","a","b","score"\n"1","café","tea",7.5\n"2","sun","null",1\n',
        "cafe\u0301  tea 7.5 \n\nsun\tnull 1\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_similarities(tmp_path, text, encoding):
    (tmp_path / "f").write_bytes(text.encode(encoding))
    found = word_lists.similarities(tmp_path / "f", "utf-8")
    assert found == [("café", "tea", 7.5), ("sun", "null", 1)]


@given(
    st.lists(st.tuples(WORD, WORD), min_size=1, max_size=5),
    st.sampled_from(" \t,;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_dictionary_is_read_as_csv_wrote_it(tmp_path_factory, pairs, delimiter, quoting):
    path = tmp_path_factory.mktemp("lists") / "f"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(pairs)
    assert word_lists.dictionary(path, "utf-8") == pairs


def test_analogies_keep_their_sections(tmp_path):
    (tmp_path / "f").write_text("a b c d\n: big cities\ne f g h\n")
    found = word_lists.analogies(tmp_path / "f", "utf-8")
    assert found == [("", tuple("abcd")), ("big cities", tuple("efgh"))]


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (word_lists.similarities, "a b 1\n\nc d high\n", "line 3: expected two words and a score"),
        (word_lists.similarities, "a b 1\nc d nan\n", "line 2"),
        (word_lists.analogies, ": s\na b c d\na b c\n", "line 3: expected four words"),
        (word_lists.dictionary, "a b\nc\n", "line 2: expected a word and its translation"),
        (word_lists.dictionary, "\n", "is empty"),
    ],
)
def test_a_malformed_file_gets_its_line(tmp_path, read, text, message):
    (tmp_path / "f").write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / "f", "utf-8")
