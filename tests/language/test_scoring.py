"""Scores to rank by: context, temperature, unknown words and CSV."""

import csv
import io

import numpy as np
import pytest

import pdlm


@pytest.fixture(scope="module")
def model(trained):
    return pdlm.load(trained)


def test_a_context_is_read_and_not_scored(model):
    (whole,) = model.score(["w1 w2 w3 w4"], per_token=True)
    (rest,) = model.score(["w3 w4"], per_token=True, context="w1 w2")
    assert rest["tokens"] == 3
    np.testing.assert_allclose(rest["log_probs"], whole["log_probs"][2:], 1e-5)

    (two_lines,) = model.score(["w1 w2\nw3 w4"], per_token=True)
    (second,) = model.score(["w3 w4"], per_token=True, context="w1 w2\n")
    np.testing.assert_allclose(second["log_probs"], two_lines["log_probs"][3:], 1e-5)


def test_a_temperature_takes_a_power_of_each_distribution(model):
    words = [word for word in model.words if word != "<eos>"]

    def first_word(**options):
        rows = model.score([*words, ""], per_token=True, context="w1", **options)
        return np.exp([row["log_probs"][0] for row in rows])

    roots = np.sqrt(first_word())
    np.testing.assert_allclose(first_word(temperature=2), roots / roots.sum(), 1e-4)


def test_unknown_words_are_counted_and_penalised(model):
    lines = ["w7 w2 w20 w11 w27 w5 w14", "xq zzt"]
    rows = model.score(lines, unknown_penalty=0)
    assert [row["unknown_tokens"] for row in rows] == [0, 2]
    penalised = model.score(lines, unknown_penalty=10)
    drops = [old["log_prob"] - new["log_prob"] for old, new in zip(rows, penalised, strict=True)]
    assert drops == pytest.approx([0, 20])


def test_csv_keeps_words_as_text(trained, model, tmp_path, cli):
    lines = ['=cmd() "w1", w2', "", "w3 <b>"]
    (tmp_path / "lines.txt").write_text("\n".join(lines) + "\n")
    command = ["score", f"--workdir={trained}", f"--text={tmp_path / 'lines.txt'}", "--csv"]
    rows = list(csv.DictReader(io.StringIO(cli(*command)[1])))
    assert [row["text"] for row in rows] == ["'" + lines[0], *lines[1:]]
    assert [row["unknown_tokens"] for row in rows] == ["2", "0", "1"]
    expected = [row["log_prob"] for row in model.score(lines)]
    assert [float(row["log_prob"]) for row in rows] == pytest.approx(expected)

    tokens = list(csv.DictReader(io.StringIO(cli(*command, "--per_token")[1])))
    assert [row["line"] for row in tokens] == list("11112333") and tokens[0]["word"] == "'=cmd()"


@pytest.mark.parametrize("flag", ["--temperature=0", "--unknown_penalty=-1", "--json"])
def test_bad_options_are_refused_by_name(trained, corpus, cli, flag):
    status, out, err = cli(
        "score", f"--workdir={trained}", f"--text={corpus}/test.txt", "--csv", flag
    )
    assert status == 1 and not out and flag.strip("-") in err
