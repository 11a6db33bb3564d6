"""Contextual vectors of the encoders that pdlm trains."""

import json

import numpy as np
import pytest

import pdlm
from pdlm.errors import UserError
from tests.support import finish, start

SHORT = ["w1", "café", "w3"]
LONG = [f"w{n % 28}" for n in range(7)]


@pytest.fixture(scope="module", params=["elmo", "bert"])
def encoder(request, finished):
    return pdlm.encoders.load(finished(request.param)[2])


@pytest.mark.device
def test_a_sentence_is_the_same_alone_in_a_batch_and_on_a_second_call(encoder):
    (alone,) = encoder.encode([SHORT], layer="all")
    _, padded, empty = encoder.encode([LONG, SHORT, []], layer="all")
    assert alone.shape == (3, encoder.layers, encoder.features) and len(empty) == 0
    np.testing.assert_allclose(padded, alone, atol=1e-5)
    assert np.array_equal(encoder.encode(" ".join(SHORT), layer="all")[0], alone)


def test_only_the_upper_layers_have_context(encoder):
    one, other = encoder.encode([SHORT, ["w1", "café", "w4"]], layer="all")
    gaps = np.abs(one - other)[0].max(-1)
    assert gaps[0] == 0 and gaps[1:].min() > 1e-4


def test_layers_are_chosen_or_mixed(encoder):
    (every,) = encoder.encode([SHORT], layer="all")
    weights = [3, 1, 0][: encoder.layers]
    mixed = 0.75 * every[:, 0] + 0.25 * every[:, 1]
    np.testing.assert_allclose(encoder.encode([SHORT], layer=weights)[0], mixed, atol=1e-6)
    np.testing.assert_allclose(encoder.encode([SHORT])[0], every[:, -1], atol=1e-6)
    for wrong in (encoder.layers, "top", [1], [0] * encoder.layers, 1.5):
        with pytest.raises(UserError, match="is not valid for this encoder"):
            encoder.encode([SHORT], layer=wrong)


def test_odd_words_get_a_vector_each(encoder):
    (vectors,) = encoder.encode([["", " ", "\u200b", "[SEP]", "日本", "a b", "w1" * 99]])
    assert vectors.shape == (7, encoder.features) and np.isfinite(vectors).all()
    assert encoder.encode([]) == [] and encoder.encode_sentences([]).shape == (0, encoder.features)
    with pytest.raises(UserError, match="Sentence 2 is not valid"):
        encoder.encode(["a", [1]])


def test_neither_direction_of_elmo_sees_the_other_side(finished):
    elmo = pdlm.encoders.load(finished("elmo")[2])
    one, other = elmo.encode([SHORT, ["w1", "naïve", "w3"]], layer="all")
    changed = np.abs(one - other).reshape(3, 3, 2, 16).max((1, 3)) > 0
    assert changed.tolist() == [[False, True], [True, True], [True, False]]


def test_a_sentence_over_the_limit_is_windowed(finished):
    bert = pdlm.encoders.load(finished("bert")[2])
    words = [f"w{n % 10}" for n in range(100)]
    whole, head, tail = bert.encode([words, words[:16], words[-16:]])
    assert len(whole) == 100
    np.testing.assert_allclose(whole[:8], head[:8], atol=1e-5)
    np.testing.assert_allclose(whole[-2:], tail[-2:], atol=1e-5)


@pytest.mark.slow
def test_the_command_prints_utf_8_in_any_locale_and_writes_an_archive(finished, cli, tmp_path):
    workdir, text = finished("bert")[2], tmp_path / "text.txt"
    text.write_bytes("w1 café w3\r\n\r\nw2".encode())
    command = ["encoder", "encode", f"--workdir={workdir}", f"--text={text}", "--piece=last"]
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    rows = [json.loads(line) for line in finish(start(command, 2, env=locale))[0].splitlines()]
    assert [row["words"] for row in rows] == [SHORT, [], ["w2"]]
    (expected,) = pdlm.encoders.load(workdir).encode([SHORT], piece="last")
    np.testing.assert_allclose(rows[0]["vectors"], expected, atol=1e-4)

    assert cli(*command, f"--output={tmp_path}/out.npz")[0] == 0
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["offsets"].tolist() == [0, 3, 3, 4] and saved["words"][1] == "café"
        np.testing.assert_allclose(saved["vectors"][:3], expected, atol=1e-5)
        np.testing.assert_allclose(saved["sentences"], [r["sentence"] for r in rows], atol=1e-4)
