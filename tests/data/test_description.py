"""A corpus says what it was read from, and warns of text that is not words."""

import pytest

import pdlm
from pdlm.config import DataConfig
from pdlm.data import corpus as corpora
from tests.data.saving import as_csv
from tests.support import write_corpus


def described(source, **options):
    return corpora.load_corpus(DataConfig(source=str(source), **options)).describe()


def test_the_files_and_their_reading_are_described_from_the_cache_too(tmp_path, monkeypatch):
    content = as_csv(["my card, sadly, is lost"] * 40, ("Text", "label")).encode("utf-16")
    (tmp_path / "first.csv").write_bytes(content)
    (tmp_path / "cards.csv").write_bytes(content)
    described(tmp_path / "first.csv")
    monkeypatch.setattr(corpora, "_encode", None)
    description = described(tmp_path / "cards.csv")
    assert f"train: {tmp_path / 'cards.csv'} (CSV, utf-16, column 'Text')" in description
    assert "my card, sadly, is lost <eos> my" in description
    assert "valid and test: held out" in description
    assert "read as utf-16, not as utf-8" in description and "first.csv" not in description


def test_a_file_that_no_split_reads_gets_a_note(tmp_path):
    write_corpus(tmp_path)
    for name in ("eval.txt", "README.txt", "notes.md"):
        (tmp_path / name).write_text("a b\n")
    assert described(tmp_path).endswith(f"no split reads {tmp_path / 'eval.txt'}.")


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "no bytes"), ("version https://git-lfs.github.com/spec/v1\nsize 9\n", "Git LFS")],
)
def test_a_shard_that_was_not_fetched_is_named(tmp_path, content, cause):
    (tmp_path / "train-0-of-2.txt").write_text("a b c\n" * 99)
    (tmp_path / "train-1-of-2.txt").write_text(content)
    with pytest.raises(pdlm.UserError, match=rf"train-1-of-2\.txt.*{cause}"):
        described(tmp_path)


def test_prepare_prints_what_it_read(corpus, cli):
    status, _, err = cli("prepare", f"--config.data.source={corpus}")
    assert status == 0
    for split in corpora.SPLITS:
        first_words = " ".join((corpus / f"{split}.txt").read_text(encoding="utf-8").split()[:3])
        assert f"{split}.txt (plain text, utf-8)\n  starts: {first_words}" in err


@pytest.mark.parametrize(
    ("train", "look"),
    [
        ("<html><body>\n<p>The cat sat.</p>\n</body></html>\n", "HTML"),
        ("A fine film.<br /><br />See it.\n", "HTML"),
        ("我们今天去学校。\n他在图书馆看书。\n", "without spaces"),
        ("วันนี้เราไปโรงเรียนด้วยกัน\n", "without spaces"),
        ("我们 今天 去 学校 。\n他 在 图书馆 看 书 。\n", None),
        ("วันนี้ เรา ไป โรงเรียน\n", None),
        ("<s> the <unk> sat </s>\n<s> a < b > c </s>\n", None),
    ],
    ids=range(7),
)
def test_text_that_is_not_words_gets_a_note(tmp_path, capsys, train, look):
    description = described(write_corpus(tmp_path, train=train))
    pdlm.read_corpus(tmp_path)
    for printed in (description, capsys.readouterr().err):
        assert look in printed if look else "Note" not in printed
