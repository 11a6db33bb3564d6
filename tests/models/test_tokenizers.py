"""Published tokenizers, against `transformers`."""

import json

import pytest
import tokenizers
import transformers

from pdlm.errors import UserError
from pdlm.models.published import ModelFiles
from pdlm.models.published.tokenizer import read_tokenizer

LINES = ["The unbelievably naïve cat didn't sit on Zürich's mat .", "the covid 日本 hello zurich"]
WORDS = [*" ".join(LINES).split(), "Covid19", "xcovid19s", "[MASK]", "a[SEP]b", "[mask]", "[E1]"]
WORDS += ["<mask>", "<s>", "a</s>b", "<unk>", "[UNK]", "ﬁ", "New York", "§"]
CLASSES = {
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "camembert": "CamembertTokenizer",
}
ROWS = 400


def write_vocabulary(folder, kind):
    """Writes a model's `config.json`, and the least of a tokenizer that transformers opens."""
    (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if kind == "bert":
        learner = tokenizers.BertWordPieceTokenizer(lowercase=False)
        learner.train_from_iterator(LINES, 90, 1, show_progress=False)
        learner.save_model(str(folder))
    elif kind == "roberta":
        learner = tokenizers.ByteLevelBPETokenizer()
        learner.train_from_iterator(LINES, 290, 1, False, specials)
        learner.save_model(str(folder))
    else:
        learner = tokenizers.SentencePieceUnigramTokenizer()
        learner.train_from_iterator(LINES, 60, False, specials, unk_token="<unk>")
        learner.save(str(folder / "tokenizer.json"))
    return folder


def resave(folder, **options):
    """Saves the tokenizer as transformers does, with an added and a special token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    tokenizer.add_tokens(["covid19"])
    tokenizer.add_special_tokens({"extra_special_tokens": ["[E1]"]})
    tokenizer.save_pretrained(folder)


def change(path, **changes):
    before = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(before | changes))


def read(folder, kind="bert", rows=ROWS):
    return read_tokenizer(ModelFiles(str(folder)), CLASSES[kind], rows)


def assert_agrees(folder, kind="bert"):
    ours = read(folder, kind)
    theirs = transformers.AutoTokenizer.from_pretrained(folder, add_prefix_space=True)
    for word, ids in zip(WORDS, ours(WORDS), strict=True):
        expected = theirs([word], is_split_into_words=True)["input_ids"]
        assert [ours.first, *ids, ours.last] == expected, word


@pytest.mark.parametrize("kind", CLASSES)
def test_special_and_added_tokens_are_kept_whole(tmp_path, kind):
    assert_agrees(write_vocabulary(tmp_path, kind), kind)
    resave(tmp_path)
    assert_agrees(tmp_path, kind)
    assert [len(ids) for ids in read(tmp_path, kind)(["covid19", "[E1]"])] == [1, 1]


@pytest.mark.parametrize("is_saved_lower", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"do_lower_case": True},
        {"do_lower_case": False},
        {"do_lower_case": False, "strip_accents": True},
        {"do_lower_case": True, "strip_accents": False, "tokenize_chinese_chars": False},
        {"split_special_tokens": True},
        {"cls_token": "[MASK]", "unk_token": "[PAD]"},
        {"tokenizer_class": "BertTokenizerFast", "do_lower_case": True},
        {"tokenizer_class": "DistilBertTokenizer", "do_lower_case": False},
        {"tokenizer_class": "ElectraTokenizer", "do_lower_case": False},
        {"tokenizer_class": "PreTrainedTokenizerFast", "do_lower_case": True},
    ],
    ids=str,
)
def test_options_that_differ_from_tokenizer_json(tmp_path, is_saved_lower, options):
    resave(write_vocabulary(tmp_path, "bert"), do_lower_case=is_saved_lower)
    change(tmp_path / "tokenizer_config.json", **options)
    assert_agrees(tmp_path)


@pytest.mark.parametrize("is_in_options", [False, True])
def test_added_tokens_in_the_files_of_older_versions(tmp_path, is_in_options):
    size = len((write_vocabulary(tmp_path, "bert") / "vocab.txt").read_bytes().splitlines())
    change(tmp_path / "added_tokens.json", **{"[E1]": size + 1, "covid19": size})
    change(tmp_path / "special_tokens_map.json", additional_special_tokens=["[E1]"])
    if is_in_options:
        token = {"content": "covid19", "single_word": True, "normalized": False, "special": False}
        change(tmp_path / "tokenizer_config.json", added_tokens_decoder={str(size): token})
    assert_agrees(tmp_path)
    assert read(tmp_path)(["covid19"]) == [[size]]


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapanese"),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["a.B", None]}}, "auto_map"),
        ("tokenizer_config.json", {"tokenizer_class": "RobertaTokenizer"}, "BPE.*WordPiece"),
        ("tokenizer_config.json", {"do_lower_case": "no"}, "damaged"),
        ("tokenizer.json", {"model": 1}, "damaged"),
    ],
)
def test_a_tokenizer_that_cannot_be_matched_is_refused(tmp_path, file, changes, message):
    resave(write_vocabulary(tmp_path, "bert"))
    change(tmp_path / file, **changes)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_an_added_token_without_a_row_is_refused(tmp_path):
    size = read(write_vocabulary(tmp_path, "bert")).size
    change(tmp_path / "added_tokens.json", covid19=size)
    with pytest.raises(UserError, match="resize_token_embeddings"):
        read(tmp_path, rows=size)
