"""Any text stays text."""

import csv
import io
import re

from hypothesis import given
from hypothesis import strategies as st

from pdlm.study.report import formats

TEXT = st.text(st.characters() | st.sampled_from("\\{}$&#%_^~=+-@\"',;\n\r\t []"), max_size=30)


@given(st.lists(TEXT, min_size=1, max_size=4))
def test_a_csv_cell_is_never_a_formula_or_a_new_row(texts):
    written = formats.csv_text([{"name": text, "value": -1.5} for text in texts])
    rows = list(csv.DictReader(io.StringIO(written), quoting=csv.QUOTE_NONNUMERIC))
    assert len(written.encode().splitlines()) == 1 + len(texts)
    for row, text in zip(rows, texts, strict=True):
        assert row["value"] == -1.5 and not re.match(r"\s*[=+\-@]", row["name"])
        assert not text.isprintable() or row["name"] in (text, f"'{text}")


@given(TEXT)
def test_latex_holds_no_command_but_ours(text):
    ours = (
        r"\\text(backslash|asciitilde|asciicircum|less|greater|bar)\{\}|\\[#$%&_{}]|\{[\[\]*`']\}"
        r"|\\texttt\{\\char34\}|\$(\\pm|-)\$|-\{\}|\\ifdefined\\Umathchar |\\else |\\fi\{\}"
    )
    assert not re.search(r"[\\{}$&#%_^~\[\]\n\r]", re.sub(ours, "", formats.latex_text(text)))
