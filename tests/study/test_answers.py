"""Sweeps, searches and status that choose by answers, on models whose answers are planted."""

import json

import numpy as np
import pytest
import scipy.stats

import pdlm
from pdlm import kinds
from pdlm.runs import RunFolder, answers_file
from pdlm.study import StudyFolder
from pdlm.study.scores import is_only_temperature
from pdlm.study.statistics import Estimate, over_prompts_and_seeds
from tests.study import pretend
from tests.support import small_config

pytestmark = pytest.mark.usefixtures("undrawn")

RATE = "optimizer.learning_rate"
SEEDS = {"seed": [0, 1]}


@pytest.mark.parametrize(
    ("seeds", "prompts", "of_seed", "of_prompt", "most"),
    [
        (3, 100, 0.3, 0.0, 0.97),
        (3, 100, 0.1, 0.0, 0.98),
        (3, 100, 0.1, 1.0, 1.0),
        (3, 100, 0.0, 3.0, 0.99),
        (2, 30, 0.2, 0.5, 1.0),
        (10, 100, 0.0, 1.0, 0.98),
        (10, 10, 1.0, 1.0, 0.99),
    ],
)
def test_the_interval_covers_new_prompts_and_new_seeds(seeds, prompts, of_seed, of_prompt, most):
    """Each side's answer is right or wrong. By symmetry, the true difference is 0."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(3000):
        logits = rng.normal(0, of_seed, (2, seeds, 1)) + rng.normal(0, of_prompt, (2, 1, prompts))
        first, second = (logits + rng.normal(size=(2, seeds, prompts)) > 0).astype(float)
        covered.append(not over_prompts_and_seeds(first - second).is_significant)
    assert 0.935 <= np.mean(covered) <= most


def test_the_interval_is_the_paired_t_of_whichever_varies():
    values = np.array([0.1, 0.4, 0.3, -0.2])
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    for differences in (np.tile(values, (3, 1)), np.tile(values, (3, 1)).T):
        found = over_prompts_and_seeds(differences)
        assert [found.mean - found.margin, found.mean + found.margin] == pytest.approx(expected)
    assert not over_prompts_and_seeds(np.ones((1, 50))).is_significant


def test_seeds_whose_means_tie_by_luck_show_no_lead():
    differences = np.zeros((2, 60))
    differences[0, :11] = [1] * 7 + [-1] * 4
    differences[1, 20:27] = [1] * 5 + [-1] * 2
    found = over_prompts_and_seeds(differences)
    expected = scipy.stats.ttest_1samp(differences.mean(0), 0).confidence_interval()
    assert [found.mean - found.margin, found.mean + found.margin] == pytest.approx(expected)
    assert not found.is_significant


@pytest.mark.parametrize(("seeds", "prompts", "share"), [(2, 60, 0.03), (3, 300, 0.005)])
def test_sides_that_seldom_differ_seldom_seem_to(seeds, prompts, share):
    slips = np.random.default_rng(0).random((2000, 2, seeds, prompts)) < share
    found = [over_prompts_and_seeds(1.0 * first - second) for first, second in slips]
    assert np.mean([one.is_significant for one in found]) <= 0.05
    assert min(one.margin for one in found) > 0


def test_sides_that_agree_on_a_few_prompts_may_differ_on_others():
    margin = over_prompts_and_seeds(np.zeros((3, 8))).margin
    assert scipy.stats.binom.pmf(0, 8, margin) == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("at_one", "tuned", "expected"),
    [
        ((-23, 3), (-0.2, 3), True),
        ((-23, 3), (5, 3), True),
        ((-23, 3), (-2.5, 1), False),  # a small gain, but a real one
        ((-23, 3), (-2, 30), False),
        ((-23, 3), (-10, 11), False),
        ((-23, 30), (0, 3), False),
    ],
)
def test_a_lead_is_only_a_temperature_if_it_was_clear_and_is_gone(at_one, tuned, expected):
    both = (Estimate(mean / 100, 0, margin / 100, 3) for mean, margin in (at_one, tuned))
    assert is_only_temperature(*both) == expected


@pytest.fixture
def fields(tmp_path):
    return pretend.write_questions(tmp_path / "questions")


@pytest.fixture
def config(fields):
    return small_config(fields["data.source"], fields)


@pytest.fixture
def plant(monkeypatch):
    """Gives each run the answers of the model `of(config)`. Returns the configs that ran."""

    def install(of):
        ran = []

        def fit(config, workdir, splits=None):
            ran.append(config)
            return pretend.fit(config, workdir, **of(config))

        monkeypatch.setattr(kinds, "train", fit)
        monkeypatch.setattr(kinds, "fit", fit)
        return ran

    return install


def by_rate(config):
    """By perplexity 0.01 is best. 0.02 is most often right, but always gives one answer."""
    return {0.01: {"skill": -1}, 0.02: {"skill": 1, "sharpness": 1000}, 0.03: {}}[
        config.optimizer.learning_rate
    ]


@pytest.mark.parametrize(
    ("metric", "rate", "monitor"),
    [(None, 0.02, None), ("pass@16", 0.03, "pass@16"), ("perplexity", 0.01, None)],
)
def test_the_metric_chooses_the_rate(plant, config, tmp_path, metric, rate, monitor):
    def model(config):
        return by_rate(config) | (
            {"sharpness": 30} if config.optimizer.learning_rate == 0.01 else {}
        )

    ran = plant(model)
    pdlm.sweep(config, tmp_path / "sweep", grid=SEEDS, rates=[0.01, 0.02, 0.03], metric=metric)
    assert (ran[-1].seed, ran[-1].optimizer.learning_rate) == (1, rate)
    assert {config.monitor for config in ran} == {monitor}


def test_a_sweep_keeps_its_metric(plant, config, tmp_path):
    ran = plant(by_rate)
    workdir = tmp_path / "sweep"
    pdlm.sweep(config, workdir, grid={"seed": [0]}, rates=[0.02, 0.03], metric="pass@16")
    for seed, given in [(1, config), (2, None)]:
        pdlm.sweep(given, workdir, grid={"seed": [seed]})
        assert (ran[-1].seed, ran[-1].optimizer.learning_rate) == (seed, 0.03)
        assert ran[-1].monitor == "pass@16"
    with pytest.raises(pdlm.UserError, match="chooses by pass@16, not by --metric=greedy"):
        pdlm.sweep(config, workdir, metric="greedy")

    best = pdlm.status(workdir)["best"]
    assert best["figure"] == "pass@16" and "learning_rate=0.03" in best["run"]
    best = pdlm.status(workdir, metric="greedy")["best"]
    valid = RunFolder(workdir / "runs" / best["run"]).find_results([])["valid"]
    assert best["value"] == valid["answers"]["greedy"] and "learning_rate=0.02" in best["run"]


def test_the_users_monitor_stays(plant, config, tmp_path):
    ran = plant(lambda config: {})
    config.monitor = "last"
    pdlm.sweep(config, tmp_path / "sweep", grid={"seed": [0]}, metric="pass@4")
    assert ran[0].monitor == "last"


@pytest.mark.parametrize(
    ("changes", "metric", "cause"),
    [
        ({"answers.checker": None}, "greedy", "answers.checker"),
        ({"answers.checker": None}, "pass@4", "answers.checker"),
        ({"answers.samples": 8}, "pass@16", "answers.samples is 8"),
        ({}, "other", "eval.other"),
        ({}, "pass@2", "pass@1, pass@4"),
    ],
)
def test_a_metric_that_runs_would_lack_is_refused_first(fields, tmp_path, changes, metric, cause):
    config = small_config(fields["data.source"], fields | changes)
    with pytest.raises(pdlm.UserError, match=cause):
        pdlm.sweep(config, tmp_path / "study", grid=SEEDS, metric=metric)
    with pytest.raises(pdlm.UserError, match=cause):
        pdlm.search(config, tmp_path / "study", metric=metric)
    assert not (tmp_path / "study").exists()


def test_one_point_without_the_metric_is_refused(config, tmp_path):
    grid = {"answers.checker": ["exact", "none"]}
    with pytest.raises(pdlm.UserError, match="no checker"):
        pdlm.sweep(config, tmp_path / "sweep", grid=grid, metric="greedy")
    with pytest.raises(pdlm.UserError, match="--bucket=0 and --metric=greedy"):
        pdlm.search(config, tmp_path / "sweep", bucket=0, metric="greedy")
    assert not (tmp_path / "sweep").exists()


def test_a_missing_answer_field_is_refused_first(config, tmp_path):
    with pytest.raises(pdlm.UserError, match="solution"):
        pdlm.sweep(config, tmp_path / "sweep", grid={"answers.field": ["text", "solution"]})
    assert not (tmp_path / "sweep").exists()


def test_runs_that_were_asked_otherwise_are_not_ranked(plant, config, tmp_path):
    plant(lambda config: {})
    runs = pdlm.sweep(config, tmp_path / "sweep", grid={"answers.samples": [4, 16]})
    assert runs[0]["corpus"] != runs[1]["corpus"]
    assert pdlm.status(tmp_path / "sweep")["best"] is None


def test_rates_that_had_other_right_answers_are_refused(plant, config, tmp_path):
    plant(by_rate)
    workdir = tmp_path / "sweep"
    first, _ = pdlm.sweep(config, workdir, grid={"seed": [0]}, rates=[0.02, 0.03])
    path = answers_file(workdir / "runs" / first["name"], "valid")
    path.write_text(path.read_text().replace('["yes"], ', '["oui"], '))
    with pytest.raises(pdlm.UserError, match="other right answers"):
        pdlm.sweep(config, workdir, grid=SEEDS)


def search(plant, config, tmp_path, challenger, lucky_trial=0.0, **options):
    """A search in which every challenger is this model, and has more skill on the trials' seed."""

    def model(config):
        if config.loss.divergence == "kl":
            return {}
        luck = 0 if config.seed else lucky_trial
        return challenger | {"skill": challenger.get("skill", 0) + luck}

    plant(model)
    return pdlm.search(config, tmp_path / "search", budget=2, families=["alpha"], **options)


@pytest.mark.parametrize(
    ("challenger", "verdict"),
    [
        ({"sharpness": 4}, "only_temperature"),
        ({"skill": 0.001}, "within_noise"),  # the same model, with other luck
        ({"skill": 0.5}, "better"),
        ({"skill": 0.5, "sharpness": 4}, "better"),
        ({"skill": -0.5}, "worse"),
    ],
)
def test_a_search_judges_planted_models(plant, config, tmp_path, challenger, verdict):
    found = search(plant, config, tmp_path, challenger, lucky_trial=1.0, seeds=3)
    assert (found["verdict"], found["metric"]) == (verdict, "greedy")
    assert "greedy accuracy" in found["summary"] and "points (95% interval" in found["summary"]
    assert ("only a temperature" in found["summary"]) == (verdict == "only_temperature")


def test_a_search_that_kl_wins_names_the_lead_at_temperature_1(plant, config, tmp_path):
    found = search(plant, config, tmp_path, {"sharpness": 4, "skill": -0.1}, metric="pass@1")
    assert found["verdict"] == "nothing_found"
    assert "pass@1 at temperature 1, alpha" in found["summary"]
    assert StudyFolder(tmp_path / "search").plan().base.monitor == "pass@1"
    assert pdlm.search(config, tmp_path / "search") == found


def test_a_sweep_ends_with_its_verdict(plant, fields, tmp_path, cli):
    plant(lambda config: {} if config.loss.divergence == "kl" else {"sharpness": 4})
    flags = [f"--config.{name}={value}" for name, value in fields.items()]
    grid = ["--grid=loss.divergence=kl,alpha", "--grid=loss.power=0.5", "--grid=seed=0,1,2"]
    workdir = tmp_path / "sweep"
    status, out, _ = cli("sweep", f"--workdir={workdir}", "--config=tiny", *flags, *grid)
    *_, table, _, verdict, last = [part for part in out.split("\n\n") if "Warning" not in part]
    assert status == 0 and table.startswith("Validation answers")
    assert "temperature" in verdict and "greedy" in verdict
    assert last == f"The report is {workdir / 'report' / 'index.html'}\n"
    assert len(json.loads(cli("sweep", f"--workdir={workdir}", "--json")[1])) == 6
