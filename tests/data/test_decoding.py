"""Bytes become the text that was saved, or a message."""

import gzip
import io

import pytest
from xopen import xopen

from pdlm import limits
from pdlm.data import decoding
from pdlm.errors import UserError


def decoded(content, stated="utf-8"):
    return "".join(decoding.decode(io.BytesIO(content), "a.txt", stated, "data.encoding"))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("我们 的 学校 目录", "gbk"),
        ("un café", "cp1252"),
        ("学校", "utf-16-le"),  # These bytes are ASCII too.
        ("学校\n", "utf-16-be"),
        ("да", "utf-16-le"),
        ("a b", "utf-16-be"),
        ("日本語 です", "iso2022_jp"),
        ("a\x01\x02 b", "utf-8"),
        ("PAR1 is a gene", "utf-8"),
        ("é", "raw_unicode_escape"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_a_text_in_its_stated_encoding_is_read_in_it(text, encoding, capsys):
    assert decoded(text.encode(encoding), encoding) == text
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "saved", "stated"),
    [
        ("学校 目录", "utf-8", "gbk"),
        ("café noir", "utf-8", "gbk"),
        ("żółw €", "utf-8", "cp1252"),
        ("the cat sat\n", "utf-8", "utf-16-le"),
        ("word", "utf-8", "utf-16"),
        ("le café est prêt\n", "utf-16-be", "utf-8"),
        ("é", "utf-32", "latin-1"),
    ],
)
def test_a_text_that_is_plainly_unicode_is_read_so_with_a_note(text, saved, stated, capsys):
    assert decoded(text.encode(saved), stated) == text
    note = capsys.readouterr().err
    assert f"a.txt is read as {saved}, not as {stated}" in note and "data.encoding" in note


def test_gbk_that_is_valid_utf8_too_is_not_overruled_in_silence(capsys):
    decoded("学校 目录".encode("gbk"), "gbk")
    note = capsys.readouterr().err
    assert "read as utf-8, not as gbk" in note and "save it as UTF-8" in note


@pytest.mark.parametrize("stated", ["cp1252", "gbk", "mac-roman"])
def test_a_first_block_of_ascii_does_not_overrule_the_stated_encoding(stated):
    text = "the cat sat\n" * 100_000 + "café"
    assert decoded(text.encode(stated), stated) == text


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_the_content_tells_the_compression_and_damage_is_named(tmp_path, suffix):
    text = "".join(f"line {number}\n" for number in range(999))
    path = tmp_path / f"a.{suffix}"
    with xopen(path, "wt", threads=0) as file:
        file.write(text)
    packed = path.read_bytes()
    assert decoded(packed) == text
    with pytest.raises(UserError, match=r"a\.txt is damaged"):
        decoded(packed[:-20])
    path.write_text(text)
    assert "".join(decoding.decode_file(path, "utf-8", "option")) == text


def test_a_line_past_the_limit_is_refused_before_its_end():
    endless = gzip.compress(b"x" * 2**20) * 4096  # 4 GB
    stream = io.BytesIO(gzip.compress(b"a\nb\n") + endless)
    lines = decoding.numbered_lines(decoding.decode(stream, "a.gz", "utf-8", "option"), "a.gz")
    with pytest.raises(UserError, match=f"a.gz, line 3: .* {limits.LINE_CHARACTERS:,} characters"):
        list(lines)
    assert stream.tell() < len(endless) / 4


def test_a_line_at_the_limit_is_read():
    blocks = ["a\nx", "x" * (limits.LINE_CHARACTERS - 1), "\nb"]
    lengths = [(number, len(line)) for number, line in decoding.numbered_lines(blocks, "a")]
    assert lengths == [(1, 1), (2, limits.LINE_CHARACTERS), (3, 1)]
