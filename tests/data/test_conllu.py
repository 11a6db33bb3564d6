"""CoNLL-U: what counts as a word, and what is refused."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdlm.data import conllu
from pdlm.errors import UserError


def line(index, form, head="_"):
    return f"{index}\t{form}\t_\t_\t_\t_\t{head}\tdep\t_\t_\n"


TEXT = "".join(
    [
        *("# text = du pain\n", line("1-2", "du"), line(1, "de", 3), line(2, "le", 3)),
        *(line("2.1", "gone"), line(3, "#pain", 0), " \n\n", line(1, "10 000")),
    ]
)


@given(st.integers(0, len(TEXT)))
def test_only_syntactic_words_are_read_wherever_a_block_ends(cut):
    sentences = conllu.sentences([TEXT[:cut], TEXT[cut:]], "f")
    assert [[(word.form, word.head) for word in words] for words in sentences] == [
        [("de", 3), ("le", 3), ("#pain", 0)],
        [("10 000", None)],
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (line(2, "b").replace("\t", " "), "has 10 columns"),
        (line(1, "b"), "where 2 is due"),
        (line(2, ""), "FORM is empty"),
        (line(2, "b", "x"), "HEAD is 'x'"),
        (line(2, "b", 3), "the sentence has 2 words"),
    ],
)
def test_a_malformed_line_gets_its_number(second, message):
    with pytest.raises(UserError, match=f"f, line 2: .*{message}"):
        list(conllu.sentences([line(1, "a"), second], "f"))


@pytest.mark.parametrize(
    ("columns", "rows", "tag_column"),
    [
        ("ID FORM UPOS PARSEME:MWE", "1-2\tdu\t_\t*\n1\t#de\tADP\t*\n2\tle\tDET\t1:VID", 2),
        ("FORM UPOS", "#de\tADP\nle\tDET", 1),
        ("upos id form", "ADP\t1\t#de\nDET\t2\tle", 0),
    ],
)
def test_conllu_plus_names_its_own_columns(columns, rows, tag_column):
    (words,) = conllu.sentences([f"# global.columns = {columns}\n# text = du\n{rows}\n"], "f")
    assert [(word.form, word.tag) for word in words] == [("#de", "ADP"), ("le", "DET")]
    assert {word.tag_column for word in words} == {tag_column}


def test_conllu_plus_needs_forms():
    with pytest.raises(UserError, match=r"f, line 1: .*FORM"):
        list(conllu.sentences(["# global.columns = ID UPOS\n1\tADP\n"], "f"))
