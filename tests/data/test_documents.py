"""Every format gives the text that was saved in it, from a file or from standard input."""

import csv
import gzip
import io
import sys

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm import limits
from pdlm.config import DataConfig
from pdlm.data import ReadOptions, csv_records, open_inputs, text
from pdlm.data.records import Column
from pdlm.errors import UserError
from tests.data.saving import as_conllu, as_csv, as_json_lines, as_parquet

LINES = ["my card, sadly, is lost", '"No," he said; twice', "le café | text"]
WORDS = [line.split() for line in LINES]
SHEET = as_csv(LINES, ("Id", " Text ", "Label"), delimiter=";")
SAVED = {
    "plain.csv": as_csv(LINES, ("text", "label")),
    "quoted.csv": as_csv(LINES, quoting=csv.QUOTE_ALL),
    "pandas.csv": as_csv(LINES, ("", "text"), lineterminator="\n"),
    "sheet.csv": "\ufeffsep=;\r\nCards, by text;;\r\n;;\r\n" + SHEET + ";;\r\n\r\n",
    "titled.csv": "Text,\n\n" + as_csv(LINES),
    "fenced.csv": "```csv\n" + as_csv(LINES, ("text", "id")) + "```\n",
    "bars.CSV": as_csv(LINES, delimiter="|"),
    "joined.csv": as_csv(LINES[:1]) + "\ufeff" + as_csv(LINES[1:]),
    "one_column.csv": as_csv(LINES, ("TEXT",)),
    "one_column_with_semicolons.csv": as_csv(LINES, ("text",), delimiter=";"),
    "unicode_text.tsv": as_csv(LINES, delimiter="\t").encode("utf-16"),
    "unquoted.tsv": "text\tlabel\n" + "".join(f"{line}\t1\n" for line in LINES),
    "a.jl": as_json_lines(LINES),
    "a.jsonl.gz": gzip.compress(as_json_lines(LINES, "Text").encode()),
    "a.conll": as_conllu(LINES),
    "a.parquet": as_parquet({"url": ["x"] * 3, "text": LINES}, row_group_size=2),
    "only.parquet": as_parquet({"sentence": LINES, "label": [1, 2, 3]}),
    "codes.parquet": as_parquet({"Text": pa.array(LINES).dictionary_encode()}),
    "a.parquet.gz": gzip.compress(as_parquet({"text": [line.encode() for line in LINES]})),
}


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def lines_in(source, format=None, text_field=None):
    data = DataConfig()
    documents = open_inputs(source, ReadOptions.of_input(data, None, format, text_field))
    return [line[:-1] for document in documents for line in text.lines_of(document, data)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(name, content, **options):
        if name == "-":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(as_bytes(content))))
            return lines_in("-", **options)
        (tmp_path / name).write_bytes(as_bytes(content))
        return lines_in(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_text_that_was_saved(read, name):
    assert read(name, SAVED[name]) == WORDS


@pytest.mark.parametrize(
    "name", ["a.jl", "a.jsonl.gz", "plain.csv", "unquoted.tsv", "a.conll", "a.parquet"]
)
def test_the_start_of_standard_input_tells_its_format(read, name):
    assert read("-", SAVED[name]) == WORDS


@pytest.mark.parametrize("name", ["-", "a.csv"])
@pytest.mark.parametrize("title", ["My corpus;;\n;;", "Exported;2020;Text"])
def test_a_title_does_not_hide_the_header(read, name, title):
    assert read(name, f"{title}\nID;Text;Label\n1;a b;x\n2;c;y\n") == [["a", "b"], ["c"]]


@pytest.mark.parametrize("first", ["text, images and more", "{ a brace }", "1\tone", "text"])
def test_prose_on_standard_input_stays_prose(read, first):
    assert read("-", f"{first}\nand more\n") == [first.split(), ["and", "more"]]


def test_the_format_and_the_column_can_be_stated(read, capsys):
    assert read("a.txt", SAVED["plain.csv"], format="csv") == WORDS
    assert read("a.csv", "a,b c\n", format="text") == [["a,b", "c"]]
    assert read("-", as_json_lines(LINES, "body"), format="json", text_field="body") == WORDS
    assert not capsys.readouterr().err


def test_a_text_file_that_looks_like_another_format_gets_a_note(read, capsys):
    assert read("a.txt", '{"text": "a"}\n') == [['{"text":', '"a"}']]
    note = capsys.readouterr().err
    assert "looks like JSON Lines" in note and "--format=jsonl" in note


@given(
    texts=st.lists(st.text('ab ,;"\n', min_size=1, max_size=8).filter(str.strip), max_size=6),
    separator=st.sampled_from(",;|"),
    header=st.permutations(["text", "id", "label"]),
    cut=st.integers(0, 60),
)
def test_a_table_gives_back_any_text_that_the_csv_module_writes(texts, separator, header, cut):
    content = as_csv(texts, header, delimiter=separator, lineterminator="\n")
    blocks = [content[:cut], content[cut:]]
    rows = csv_records.read(blocks, "a", Column("text", "option"), "format").rows
    assert [found for _, found in rows] == texts


def test_a_tsv_file_may_quote_line_ends_or_leave_quotes_open(read):
    assert read("a.tsv", 'id\ttext\n1\t"a\nb"\n') == [["a", "<eos>", "b"]]
    unquoted = 'id\ttext\n1\t"Open\n2\tand shut"\n3\t"Never\n4\tshut\n'
    assert read("a.tsv", unquoted) == [['"Open'], ["and", 'shut"'], ['"Never'], ["shut"]]


def test_a_long_cell_is_read_and_the_limit_of_the_csv_module_is_restored(read):
    before = csv.field_size_limit()
    assert read("a.csv", as_csv(["a, " * 100_000])) == [["a,"] * 100_000]
    assert csv.field_size_limit() == before


def test_a_missing_value_is_an_empty_text(read):
    assert read("a.parquet", as_parquet({"text": ["a", None, "b"]})) == [["a"], ["b"]]
    assert read("a.jsonl", as_json_lines(["a", None, "b"])) == [["a"], ["b"]]


def test_a_skipped_title_gets_a_note(read, capsys):
    assert read("a.csv", "Cards, lost\n\nid,text\n1,a\n") == [["a"]]
    assert "is line 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "premise,hypothesis\na,b\n", "'premise', 'hypothesis'.* --text_field"),
        ("a.csv", "body,kind\na,image\nb,text\nc,text\n", "line 1, .* or line 3, .* --text_field"),
        ("a.csv", "a sentence\nanother\n", "--format=text"),
        ("a.csv", "Text,TEXT\na,b\n", "'Text'.* and 'TEXT'.* --text_field"),
        ("a.csv", "text,label\na,1\nb, c,2\n", "line 3: the row has 3 cells"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3: the row has 1 cells"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quoted cell"),
        ("a.csv", as_csv(["a", "x" * 10_001]), "line 3: a token is longer"),
        ("a.jsonl", '{"title": "a", "body": "b"}', "--text_field.* 'title', 'body'"),
        ("a.conll", "EU NNP B-NP B-ORG\n", "line 1: .*global.columns"),
        ("a.parquet", as_parquet({"en": ["a"], "fr": ["b"]}), "--text_field.* 'en', 'fr'"),
        ("a.parquet", as_parquet({"text": [1]}), "no column of text"),
        ("a.parquet", as_parquet({"text": LINES})[:-9], r"a\.parquet is damaged"),
        ("a.parquet", "some words\n", "no Parquet file"),
        ("a.parquet", as_parquet({"text": [b"a", b"\xff"]}, row_group_size=1), "row 2, is damaged"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_is_ambiguous_or_damaged_is_named(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_damage_within_a_parquet_file_is_named_with_its_row(read):
    lines = [f"line {number}" for number in range(1, 301)]
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    content = as_parquet({"text": lines}, row_group_size=100, **options)
    with pytest.raises(UserError, match=r"a\.parquet, from row 201, is damaged"):
        read("a.parquet", content.replace(b"line 250", b"lino 250"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'id,text\n1,"' + "a b\n" * 30),
        ("a.csv", "id,text\n1," + "a " * 50),
        ("a.jsonl", as_json_lines(["a " * 50])),
        ("a.conllu", "#" * 101),
        ("a.parquet", as_parquet({"text": ["a " * 51]})),
    ],
    ids=range(5),
)
def test_a_record_past_the_limit_is_refused(read, monkeypatch, name, content):
    monkeypatch.setattr(limits, "LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match=f"{name}, (line|row) .*100"):
        read(name, content)


def test_a_pattern_is_read_in_name_order(tmp_path):
    for number in (10, 2, 1):
        (tmp_path / f"part{number}.txt").write_text(f"w{number}")
    assert lines_in(tmp_path / "*.txt") == [["w1"], ["w2"], ["w10"]]
    with pytest.raises(UserError, match=r"No file matches .*\*\.csv"):
        lines_in(tmp_path / "*.csv")
