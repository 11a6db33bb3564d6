"""Which runs a grid or a study asks for, and what they are called."""

import importlib.util
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pdlm
from pdlm import losses
from pdlm.config import LossConfig
from pdlm.data.named import fetch
from pdlm.study import named, points
from pdlm.study.plan import Plan
from pdlm.study.points import combinations, parse_grid
from tests.support import small_config


def objectives(corpus, wanted):
    plan = Plan(small_config(corpus))
    plan.add(wanted)
    configs = map(plan.config, plan.points)
    return [(c.loss.estimator, c.loss.divergence, c.loss.power) for c in configs]


def test_power_one_runs_once_unless_it_differs_from_kl(corpus):
    grid = {
        "loss.estimator": ["exact", "blackout"],
        "loss.divergence": ["kl", "beta", "gamma"],
        "loss.power": ["1", 1.0, "1.10"],
    }
    assert objectives(corpus, combinations(grid)) == [
        *[("exact", "kl", 1), ("exact", "beta", 1.1), ("exact", "gamma", 1.1)],
        *[("blackout", "kl", 1), ("blackout", "beta", 1.1)],
        *[("blackout", "gamma", 1), ("blackout", "gamma", 1.1)],
    ]


@pytest.mark.parametrize("estimator", [name for name in losses.ESTIMATORS if name != "exact"])
def test_what_counts_as_kl_has_kls_loss(estimator):
    options = {"target_log_q": -2.0, "noise_log_q": np.array([-1.0, -3.0])}
    options = dict(
        list(options.items())[{"importance": 1, "negative_sampling": 2}.get(estimator, 0) :]
    )
    loss = getattr(losses, f"{estimator}_loss")
    kl, gamma = (
        loss(0.5, np.array([1.0, -1]), divergence=d, power=1, **options) for d in ("kl", "gamma")
    )
    same = points.is_kl(LossConfig(divergence="gamma", estimator=estimator))
    assert same == np.isclose(kl, gamma, rtol=1e-4)


def test_exact_runs_once_whatever_the_noise(corpus):
    grid = {"loss.estimator": ["exact", "nce"], "loss.samples": [4, 16]}
    assert [o[0] for o in objectives(corpus, combinations(grid))] == ["exact", "nce", "nce"]


@given(st.lists(st.text("ab1. -/", min_size=1).map(str.strip).filter(bool), min_size=1))
def test_a_grid_flag_gives_back_its_values(values):
    flags = [f"data.source={', '.join(values)}", "config.data.source=[x,y]"]
    assert parse_grid(flags) == {"data.source": [*values, "x,y"]}


@given(st.lists(st.text(min_size=1, max_size=300), min_size=2, max_size=4, unique=True))
def test_names_are_distinct_and_safe_on_any_file_system(texts):
    config, taken = pdlm.Config(), set()
    for text in texts:
        config.data.text_field = text
        name = points.name_for(config, ["data.text_field"], taken)
        assert re.fullmatch(r"[a-z][\w.,=+-]{1,140}", name, re.ASCII) and name.lower() not in taken
        taken.add(name.lower())


def study_objectives(corpus, name, source):
    config = pdlm.load_config("tiny", {"data.source": source})
    return objectives(corpus, named.load_study(name).points(config))


@pytest.mark.parametrize(
    ("name", "source", "runs"),
    [
        ("table2", "ptb", 3 + 3 * (4 + 6 + 6)),
        ("table3", "wikitext2", 51),
        ("figure1", "mine", 7),
        ("figure4", "ptb", 18),
        ("figure4", "wikitext2", 18),
        ("figure4", "mine", 34),
        ("table5", "mine", 35),
        ("pairings", "ptb", 24),
        ("pairings", "mine", 36),
    ],
)
def test_a_study_has_the_runs_that_its_header_says(corpus, name, source, runs):
    assert len(study_objectives(corpus, name, source)) == runs


@pytest.mark.parametrize(
    ("source", "chosen"),
    [
        ("ptb", [("sampled_softmax", "alpha", 0.95), ("blackout", "beta", 1.1)]),
        ("wikitext2", [("sampled_softmax", "gamma", 1.075), ("blackout", "alpha", 1.1)]),
    ],
)
def test_table5_is_the_papers_and_figure4_holds_its_powers(corpus, source, chosen):
    kl = [(estimator, "kl", 1) for estimator in ("exact", "sampled_softmax", "blackout")]
    assert study_objectives(corpus, "table5", source) == 5 * (kl + chosen)
    assert set(kl[1:] + chosen) <= set(study_objectives(corpus, "figure4", source))


@pytest.mark.parametrize(
    ("name", "fields", "runs"),
    [("losses", {}, 36), ("distillation", {"distill.teacher": "runs/teacher"}, 48)],
)
def test_a_study_of_answers_has_six_seeds_of_distinct_runs(name, fields, runs):
    wanted = named.load_study(name).points(named.config_for(name, None, fields))
    assert len({tuple(point.items()) for point in wanted}) == runs
    assert {point["seed"] for point in wanted} == set(range(6))


@pytest.mark.parametrize(
    ("name", "preset", "missing"),
    [("losses", "tiny", "answers.checker"), ("distillation", "paths", "distill.teacher")],
)
def test_a_study_names_the_field_that_it_lacks(name, preset, missing):
    with pytest.raises(pdlm.UserError, match=missing):
        named.load_study(name).points(pdlm.load_config(preset))


def test_the_study_of_losses_takes_no_teacher():
    config = named.config_for("losses", None, {"distill.teacher": "runs/teacher"})
    with pytest.raises(pdlm.UserError, match=r"Drop distill\.teacher"):
        named.load_study("losses").points(config)


def test_a_preset_takes_the_studys_corpus_unless_one_is_given():
    assert named.config_for("table3", "tiny", {}).data.source == "wikitext2"
    assert named.config_for("table3", "tiny", {"data.source": "ptb"}).data.source == "ptb"
    assert named.config_for("table5", "wt2", {}).data.source == "wikitext2"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("treebank"), reason="needs the extra pdlm[ptb]")
def test_a_copy_of_ptb_is_known_however_it_was_saved(tmp_path):
    def benchmark():
        config = pdlm.load_config("ptb", {"data.source": tmp_path})
        return named.BENCHMARKS.get(pdlm.prepare(config)["checksum"])

    for split, path in fetch("ptb").items():
        (tmp_path / f"{split}.txt").write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert benchmark() == "the Penn Treebank"

    lines = (tmp_path / "valid.txt").read_bytes().splitlines(keepends=True)
    (tmp_path / "valid.txt").write_bytes(b"".join(reversed(lines)))
    assert benchmark() is None
