"""A report of runs with a checker, from planted answers."""

import csv
import json
import shutil

import numpy as np
import pytest

import pdlm
from pdlm import kinds
from pdlm.runs import RunFolder, answers_file
from pdlm.study.report import answers, examples, groups, runs, standings
from pdlm.study.report.ranking import rank
from pdlm.study.report.verdict import conclude
from tests.study import pretend
from tests.study.report.test_report import HOSTILE, Page

pytestmark = pytest.mark.usefixtures("undrawn")

SHARP = {"sharpness": 4.0}  # kl's model, at a quarter of the temperature
SKILLED = {"skill": 0.6}
TWO_RATES = {"optimizer.learning_rate": [0.01, 0.02]}


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return pretend.write_questions(tmp_path_factory.mktemp("questions"))


@pytest.fixture
def plant(questions, tmp_path, monkeypatch):
    """Sweeps kl, and gce at the powers of `rivals`, whose values are models for `pretend.answers`.

    A model may be a function of the config. `start` is the model that all began with.
    """

    def sweep(rivals, grid=None, fields=None, start=None, seeds=3, **options):
        def train(config, workdir):
            model = rivals.get(config.loss.power, {})
            model = model(config) if callable(model) else model
            results = pretend.fit(config, workdir, **model)
            for result in results.values():
                other = 50 if config.loss.divergence == "kl" else 44
                result |= {"other_perplexity": other + 10, "other_tempered_perplexity": other}
            if start is not None:
                add_start(config, workdir, results, start)
            RunFolder(workdir).write_results(results)
            return results

        monkeypatch.setattr(kinds, "train", train)
        config = pdlm.load_config("tiny", questions | (fields or {}))
        grid = {"seed": list(range(seeds))} | (grid or {})
        objectives = {"loss.divergence": ["gce"], "loss.power": [1, *rivals]}
        pdlm.sweep(config, tmp_path / "sweep", grid=objectives | grid, together=1, **options)
        return tmp_path / "sweep"

    return sweep


def add_start(config, workdir, results, model):
    before = {split: dict(result) for split, result in results.items()}
    first = pdlm.study.with_fields(config, {"seed": 99})
    (workdir / "before").mkdir()
    pretend.write_answers(first, workdir / "before", before, **model)
    for split, result in results.items():
        answers_file(workdir / "before", split).rename(answers_file(workdir, split, is_start=True))
        result["start"] = before[split] | {"other_perplexity": 41, "other_tempered_perplexity": 40}


def ranked(workdir, metric=None):
    return rank(groups.settings(runs.read(workdir).runs, metric))


def concluded(workdir, metric=None):
    (ranking,) = ranked(workdir, metric)
    return conclude(ranking)


def folder_of(workdir, family, seed=0):
    return next((workdir / "runs").glob(f"*-{family}*seed={seed}"))


def rewrite(path, change):
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(change(line)) + "\n" for line in lines))


def right(split, temperature, seed, **model):
    """Each prompt's share of right answers."""
    lines = pretend.answers(split, seed, **model)
    return np.array([np.mean(line.scores) for line in lines if line.temperature == temperature])


def test_one_model_at_two_temperatures(plant):
    workdir = plant({0.2: SHARP})
    lead = 100 * np.mean([right("test", 1, s, **SHARP) - right("test", 1, s) for s in range(3)])
    for metric in (None, "pass@1"):
        found = concluded(workdir, metric)
        assert found.verdict == "only_temperature"
        assert found.text.startswith("The lead of gce 0.2 is only a temperature.")
        assert f"at temperature 1, the difference is {lead:+.1f} points" in found.text
    assert "On 3 seeds and 200 prompts, the test greedy accuracy" in concluded(workdir).text
    # More tries favour the flatter model, but only at temperature 1.
    found = concluded(workdir, "pass@4")
    assert (
        found.verdict == "within_noise" and "lead of kl there is only a temperature" in found.text
    )


def test_two_seeds_of_one_config(plant):
    """The skill is too small to matter, but gives the rival other luck."""
    workdir = plant({0.5: {"skill": 0.001}})
    stored = runs.read(workdir).runs
    for metric in ("greedy", "pass@1", "pass@4", "pass@16"):
        found = conclude(*rank(groups.settings(stored, metric)))
        assert found.verdict == "within_noise" and "noise of prompts and seeds" in found.text
        assert "only a temperature" not in found.text


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_real_gain_wins_beside_a_larger_lead_that_is_only_a_temperature(plant, calibrated):
    rivals = {0.2: {"sharpness": 9.0}, 0.5: {"skill": 0.3}}
    found = concluded(plant(rivals, TWO_RATES, {"loss.calibrated": calibrated}))
    gains = [right("test", 0, seed, skill=0.3) - right("test", 0, seed) for seed in range(3)]
    assert found.verdict == "better" and found.text.startswith("The winner is gce 0.5.")
    assert f"by {100 * np.mean(gains):+.1f} points" in found.text
    assert "both decode greedily" in found.text and "There, gce 0.2" in found.text
    assert "The lead of gce 0.2 is only a temperature" in found.text


def test_a_gain_at_one_rate_or_on_one_seed_is_no_win(plant):
    assert concluded(plant({0.5: SKILLED}, seeds=1)).verdict == "one_seed"
    assert concluded(plant({0.5: SKILLED})).verdict == "one_rate"


def test_a_tie_between_rates_is_at_no_edge(plant):
    tied = " ".join(concluded(plant({0.5: SKILLED}, TWO_RATES)).warnings)
    assert "Every tuning of kl has the same validation greedy accuracy" in tied
    assert "edge" not in tied


def test_one_seed_cannot_show_that_a_lead_is_only_a_temperature(plant):
    found = concluded(plant({0.2: SHARP}, seeds=1))
    assert found.verdict == "one_seed" and "level" in found.text and "temperature 1" in found.text


def test_a_gain_on_the_same_few_prompts_of_every_seed_is_within_noise(plant):
    """Over seeds alone, its interval would have no width."""
    workdir = plant({0.5: {}})
    always_wrong = np.flatnonzero(sum(right("test", 0, seed) for seed in range(3)) == 0)
    lucky = [f"test {index}?" for index in always_wrong[:2]]

    def mend(line):
        return line | {"scores": [1.0] * len(line["scores"])} if line["prompt"] in lucky else line

    for seed in range(3):
        rewrite(answers_file(folder_of(workdir, "gce", seed), "test"), mend)
    found = concluded(workdir)
    # By hand: 2 of 200 differences are 1, so the standard error is 0.00705, and t(199) is 1.972.
    assert "+1.0 points (95% interval -0.4 to +2.4)" in found.text
    assert found.verdict == "within_noise"


@pytest.mark.slow
def test_the_rival_is_chosen_on_validation(plant):
    workdir = plant({0.2: {"skill": 0.3}, 0.5: SKILLED})
    for folder in (workdir / "runs").glob("*gce-0.2,*"):
        results = json.loads((folder / "results.json").read_text())
        results["test"]["answers"]["greedy"] = 1.0
        RunFolder(folder).write_results(results)
    assert ranked(workdir)[0].rival.objective.power == 0.5


@pytest.mark.slow
def test_the_metric_is_the_one_asked_for_or_else_the_studys(plant, capsys):
    workdir = plant({0.5: SKILLED}, metric="pass@4", fields={"answers.samples": 4})
    capsys.readouterr()
    assert "test tuned pass@4 of" in Page(pdlm.report(workdir)).text
    assert "test tuned pass@4 of" in capsys.readouterr().err
    page = pdlm.report(workdir, metric="perplexity")
    assert "test tempered perplexity of" in Page(page).text
    for metric, cause in [("pass@16", "samples"), ("other", "eval.other"), ("best", "unknown")]:
        with pytest.raises(pdlm.UserError, match=cause):
            pdlm.report(workdir, metric=metric)
    assert "test tempered perplexity of" in Page(page).text


@pytest.mark.slow
def test_each_share_of_wrong_records_has_its_own_contest(plant):
    def model(config):
        return SHARP if config.corruption.share else SKILLED

    workdir = plant({0.2: model}, {"corruption.share": [0, 0.3]})
    found = {ranking.title: conclude(ranking).verdict for ranking in ranked(workdir)}
    assert found == {"corruption.share=0.0": "one_rate", "corruption.share=0.3": "only_temperature"}
    text = Page(pdlm.report(workdir)).text
    assert all(f"Answers: {title}" in text and f"With {title}:" in text for title in found)


@pytest.mark.slow
def test_no_run_beats_the_starting_model(plant):
    workdir = plant({0.5: SKILLED}, TWO_RATES, start={"skill": 2.0})
    found = concluded(workdir)
    assert found.text.startswith("No run beats the starting model.")
    assert "Among the runs: The winner is gce 0.5." in found.text
    row = standings.fair_table(ranked(workdir)[0], "fair").rows[-1]
    expected = 100 * right("test", 0, 99, skill=2.0).mean()
    assert (row[0], row[4]) == ("starting model", f"{expected:.1f}")
    alone = Page(pdlm.report(folder_of(workdir, "kl"))).text
    assert "No run beats the starting model." in alone and "Among the runs" not in alone


@pytest.mark.slow
def test_a_start_that_is_level_is_not_beaten(plant):
    found = concluded(plant({0.5: {"skill": 0.001}}, start={}))
    assert found.text.startswith("No objective is shown to beat the starting model.")


@pytest.mark.slow
def test_forgetting(plant, tmp_path):
    (tmp_path / "other.txt").write_text("Some other text, of which nothing is trained.\n" * 20)
    fields = {"eval.other": str(tmp_path / "other.txt")}
    workdir = plant({0.5: {"skill": -0.5}}, fields=fields, start={"skill": -2.0})
    text = concluded(workdir).text
    assert "Training beats the starting model." in text
    assert "+25.00%" in text.partition("Forgetting")[2].partition("with kl")[0]
    rows = standings.forgetting_table(ranked(workdir)[0], "forgetting").rows
    assert [[cell.split()[0] for cell in row[1:]] for row in rows] == [
        ["60.00", "50.00", "+25.00%", "–"],
        ["54.00", "44.00", "+10.00%", "-12.00%"],
        ["41.00", "40.00", "–", "-20.00%"],
    ]
    text = concluded(workdir, "other").text
    assert "gce 0.5 leads" in text and "by -12.00%" in text
    assert "may forget less: their test greedy accuracy differs by -" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_text(""),
        lambda path: path.write_bytes(path.read_bytes()[:-50]),
        lambda path: path.write_text("".join(path.read_text().splitlines(True)[:450])),
        lambda path: rewrite(path, lambda line: line | {"prompt": line["prompt"] + "!"}),
    ],
    ids=["missing", "empty", "cut_in_a_line", "cut_between_lines", "other_prompts"],
)
def test_answers_that_cannot_be_paired_name_no_winner(plant, damage):
    workdir = plant({0.5: SKILLED}, seeds=2)
    damage(answers_file(folder_of(workdir, "gce"), "test"))
    assert concluded(workdir).verdict == "no_fair_figure"
    text = Page(pdlm.report(workdir)).text
    assert "4 finished" in text and ("test.jsonl" in text or "other prompts" in text)
    assert concluded(workdir, "perplexity").verdict == "one_rate"


@pytest.mark.slow
def test_a_search_is_reported_by_its_own_metric(questions, tmp_path, monkeypatch):
    def fit(config, workdir, splits=()):
        return pretend.fit(config, workdir, **({} if config.loss.power == 1 else SKILLED))

    monkeypatch.setattr(kinds, "train", fit)
    monkeypatch.setattr(kinds, "fit", fit)
    config = pdlm.load_config("tiny", questions)
    state = pdlm.search(config, tmp_path, budget=2, families=["alpha"], seeds=2, metric="pass@1")
    text = Page(pdlm.report(tmp_path)).text
    first = state["confirmation"][0]
    assert f"{100 * (first['winner'] - first['kl']):+.1f}" in text and "minus kl, points" in text
    assert "best validation tuned pass@1" in text
    with pytest.raises(pdlm.UserError, match="chose its trials by pass@1"):
        pdlm.report(tmp_path, metric="greedy")


def test_runs_in_training_have_a_report(plant):
    workdir = plant({0.5: SKILLED}, seeds=1, fields={"monitor": "calibrated"})
    for folder in (workdir / "runs").iterdir():
        (folder / "results.json").unlink()
        shutil.rmtree(folder / "answers")
    assert "No run has finished" in Page(pdlm.report(workdir)).text


def test_the_table_and_the_figures_give_the_planted_values(plant):
    workdir = plant({0.2: SHARP})
    (ranking,) = ranked(workdir)

    def percent(split, temperature, **model):
        return np.array([100 * right(split, temperature, s, **model).mean() for s in range(3)])

    table = answers.table(ranking, "answers")
    cells = dict(zip(table.columns, table.rows[1], strict=True))
    at_one = percent("test", 1, **SHARP)
    assert cells["pass@1", "at T = 1"] == f"{at_one.mean():.1f} ± {at_one.std(ddof=1):.1f}"

    accuracy, coverage = (plot.figure.axes[0] for plot in answers.plots(ranking, ""))
    expected = [[t, percent("valid", t).mean()] for t in (0, 0.25, 1, 4)]
    lines = {line.get_label(): line.get_xydata() for line in accuracy.lines}
    np.testing.assert_allclose(lines["kl"], expected)
    any_right = np.mean([right("valid", 1, seed) > 0 for seed in range(3)])
    lines = {line.get_label(): line.get_xydata() for line in coverage.lines}
    np.testing.assert_allclose(lines["kl"][2], [expected[2][1], 100 * any_right])
    np.testing.assert_allclose(
        lines["gce 0.2"][2], lines["kl"][1]
    )  # One path, a temperature apart.

    tuned, at_1 = standings.plot(ranking, "verdict").figure.axes[0].containers
    lead = (at_one - percent("test", 1)).mean() / 100
    assert [bar[0].get_xdata()[0] for bar in (tuned, at_1)] == pytest.approx([0, -lead])

    page = pdlm.report(workdir)
    shown = [attributes["alt"] for tag, attributes in Page(page).tags if tag == "img"]
    assert shown == ["Verdict", "Accuracy against temperature", "Pass@1 against pass@16"]
    with page.with_name("runs.csv").open(encoding="utf-8") as file:
        row = next(csv.DictReader(file))
    assert float(row["test_pass@1_at_1"]) == pytest.approx(right("test", 1, 0).mean())


def test_examples_are_chosen_by_their_place_and_marked(plant):
    (ranking,) = ranked(plant({0.5: SKILLED}))
    found = examples.choose(ranking, "examples").prompts
    places = [0, 50, 100, 149, 199]
    assert [example.prompt for example in found] == [f"test {place}?" for place in places]
    for column, model in enumerate([{}, SKILLED]):
        replies = [example.replies[column] for example in found]
        marks = ["right" if score else "wrong" for score in right("test", 0, 0, **model)[places]]
        assert [reply.greedy.mark for reply in replies] == marks
        assert [x.mean_score for x in replies] == right("test", 1, 0, **model)[places].tolist()


def test_answers_stay_text(plant):
    workdir = plant({0.5: SKILLED}, seeds=1)
    hostile = [*HOSTILE[:4], "=1+1\n</span>{{ 7 * 7 }}\ud800"]
    places = ["test 0?", "test 50?", "test 100?", "test 149?", "test 199?"]

    def replace(line):
        text = dict(zip(places, hostile, strict=True)).get(line["prompt"], "")
        count = len(line["answers"])
        changed = {"prompt": text, "references": [text], "answers": [text] * count}
        return line | changed | {"cut": [True] * count}

    for family in ("kl", "gce"):
        rewrite(answers_file(folder_of(workdir, family), "test"), replace)
    folder = pdlm.report(workdir).parent
    page = Page(folder / "index.html")
    assert "script" not in {tag for tag, _ in page.tags}
    assert all(text in page.text for text in (*HOSTILE[:4], r"</span>{{ 7 * 7 }}\ud800"))
    assert sum(tag.get("class") == "cut" for _, tag in page.tags) == 1 + 5 * 2 * 4
    links = [tag["href"] for _, tag in page.tags if tag.get("href", "#")[0] != "#"]
    assert all((folder / link).is_file() for link in links)
    with (folder / "tables" / "examples.csv").open(encoding="utf-8") as file:
        last = list(csv.DictReader(file))[-1]
    assert last["answer"].startswith("'=1+1") and last["prompt"].startswith("'=1+1")
    latex = (folder / "tables" / "examples.tex").read_text(encoding="utf-8")
    assert r"\input" not in latex and r"\$x\_\%\&\#" in latex and ", cut" in latex
