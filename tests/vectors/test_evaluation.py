"""Scores, neighbours and alignment, against gensim and by hand."""

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from gensim.models import KeyedVectors

import pdlm
from pdlm.training import Lookup
from pdlm.vectors import Vectors, _alignment


def peer_of(vectors):
    peer = KeyedVectors(vectors.matrix.shape[1])
    peer.add_vectors(list(vectors.words), vectors.matrix.copy())
    return peer


def write(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    return path


def test_scores_and_coverage_are_gensims(random_vectors, tmp_path):
    rng = np.random.default_rng(1)
    # Some words come again in capitals, and some of the items' words have no vector.
    vectors = Vectors(
        [*random_vectors.words[:50], *(f"W{i}" for i in range(10))], random_vectors.matrix
    )
    peer, words = peer_of(vectors), [f"{'wW'[i % 2]}{i}" for i in range(53)]
    pairs = [(*rng.choice(words, 2, False), rng.integers(9)) for _ in range(200)]
    questions = [rng.choice(words, 4, False) for _ in range(3000)]
    (tmp_path / "q").write_text(": all\n" + "".join(" ".join(q) + "\n" for q in questions))
    similar, analogies = pdlm.vectors.evaluate(
        vectors, similarity=write(tmp_path / "p", pairs), analogies=tmp_path / "q"
    )
    _, spearman, missing = peer.evaluate_word_pairs(str(tmp_path / "p"))
    assert similar["spearman"] == pytest.approx(spearman.statistic, abs=1e-4)
    assert similar["covered"] == round(200 * (1 - missing / 100)) < 200
    accuracy, (section, _) = peer.evaluate_word_analogies(str(tmp_path / "q"))
    assert analogies["accuracy"] == accuracy > 0
    assert analogies["covered"] == len(section["correct"]) + len(section["incorrect"])


def test_an_item_is_in_the_bucket_of_its_rarest_word(tmp_path):
    angles = np.array([0, 0.1, 0.3, 0.6, 1.0])
    vectors = Vectors(list("abcde"), np.c_[np.cos(angles), np.sin(angles)], [50, 40, 30, 2, 1])
    pairs = write(tmp_path / "p", [("a", "b", 9), ("c", "a", 8), ("a", "d", 1), ("e", "a", 2)])
    for buckets in (2, [10]):
        (result,) = pdlm.vectors.evaluate(vectors, similarity=pairs, buckets=buckets)
        found = [(round(b["spearman"]), b["counts"]) for b in result["buckets"]]
        assert found == [(1, [30, 40]), (-1, [1, 2])]


def test_neighbours_of_a_sum_are_gensims(random_vectors):
    words, cosines = zip(*random_vectors.nearest("w1 - w2 + w3"), strict=True)
    expected = dict(peer_of(random_vectors).most_similar(["w1", "w3"], ["w2"]))
    assert list(words) == list(expected)
    assert cosines == pytest.approx(list(expected.values()), abs=1e-6)


@pytest.mark.parametrize(
    ("stored", "typed"),
    [("İstanbul", "istanbul"), ("istanbul", "İSTANBUL"), ("İstanbul".lower(), "istanbul")],
)
def test_a_dotted_capital_i_is_a_difference_of_case(tmp_path, capsys, stored, typed):
    vectors = Vectors([stored, "ankara", "sık"], [[1, 0], [1, 1], [0, 1]])
    assert [word for word, _ in vectors.nearest(typed)] == ["ankara", "sık"]
    assert repr(stored) in capsys.readouterr().err
    (tmp_path / "p").write_text(f"{typed} Ankara 9\nsik ankara 1\n", encoding="utf-8")
    assert pdlm.vectors.evaluate(vectors, similarity=tmp_path / "p")[0]["covered"] == 1
    assert Lookup(vectors.words)([typed, "sik"]).tolist() == [0, -1]


def languages(noise):
    rng = np.random.default_rng(0)
    x, rotation = rng.normal(size=(400, 16)), scipy.stats.ortho_group.rvs(16, random_state=0)
    y = (x + noise * rng.normal(size=x.shape)) @ rotation + 1
    return Vectors([f"s{i}" for i in range(400)], x), Vectors([f"t{i}" for i in range(400)], y)


def dictionary(path, numbers):
    return write(path, [(f"s{i}", f"t{i}") for i in numbers])


def test_alignment_is_procrustes_read_out_with_csls(tmp_path):
    known, test = dictionary(tmp_path / "a", range(60)), dictionary(tmp_path / "b", range(99, 401))
    found = pdlm.vectors.align(*languages(0.8), known, test=test, refine=0)
    x, y = found.source.matrix, found.target.matrix
    expected, _ = scipy.linalg.orthogonal_procrustes(x[:60] @ found.rotation.T, y[:60])
    np.testing.assert_allclose(found.rotation, expected, atol=1e-4)

    cosines = x @ y.T
    own, other = np.sort(cosines, 1)[:, -10:].mean(1), np.sort(cosines, 0)[-10:].mean(0)
    ranked = np.argsort(own[:, None] + other - 2 * cosines, 1)[99:]
    hits = ranked == np.arange(99, 400)[:, None]
    shares = {f"precision_at_{k}": hits[:, :k].any(1).mean() for k in (1, 5)}
    assert found.result["test"] == {"words": 302, "covered": 301} | shares


def test_words_of_the_training_dictionary_are_left_out_of_the_test(tmp_path):
    known = dictionary(tmp_path / "known", range(60))

    def tested(pairs):
        test = write(tmp_path / "test", pairs)
        return pdlm.vectors.align(*languages(0.8), known, test=test, refine=0).result["test"]

    fitted = [(f"S{i}", f"t{i}") for i in range(60)]
    others = [(f"s{i}", f"t{i}") for i in range(60, 99)]
    assert tested(fitted + others) == tested(others) | {"left_out": 60}
    with pytest.raises(pdlm.UserError, match=r"Every source word of .*test is in .*known"):
        tested(fitted)


def test_too_few_pairs_to_fix_a_rotation_need_a_test(tmp_path):
    with pytest.raises(pdlm.UserError, match=r"Only 15 pairs .* takes 16 .* --test"):
        pdlm.vectors.align(*languages(0.25), dictionary(tmp_path / "a", range(15)))


def test_precision_takes_one_pass_over_the_dictionary():
    class Counted(np.ndarray):
        compared = 0

        def __eq__(self, other):
            Counted.compared += self.size
            return np.asarray(self) == other

    x = np.eye(300, dtype=np.float32)
    # Each word has two translations. For two words of three, one of those is its nearest.
    pairs = np.array([(i, j) for i in range(300) for j in ((i + 1) % 300, i if i % 3 else 1)])
    found = _alignment._precision(x, x, np.unique(pairs, axis=0).view(Counted))
    assert found["precision_at_1"] == pytest.approx(2 / 3)
    assert Counted.compared <= 10 * len(pairs)


def test_refinement_makes_up_for_a_small_dictionary(tmp_path):
    known, test = dictionary(tmp_path / "a", range(15)), dictionary(tmp_path / "b", range(99, 400))
    plain, refined = (
        pdlm.vectors.align(*languages(0.25), known, test=test, refine=n).result["test"]
        for n in (0, 5)
    )
    assert plain["precision_at_1"] < 0.9 and refined["precision_at_1"] > 0.98
