"""A report's verdict, on planted results."""

import math

import pytest

import pdlm
from pdlm.study.report.groups import settings
from pdlm.study.report.ranking import rank
from pdlm.study.report.runs import Run
from pdlm.study.report.standings import fair_table
from pdlm.study.report.style import looks
from pdlm.study.report.verdict import conclude
from tests import support

RATE, SCALE = "optimizer.learning_rate", "model.output_scale"
KL, BETA = {}, {"loss.divergence": "beta", "loss.power": 1.2}
GAMMA = {"loss.divergence": "gamma", "loss.power": 1.5}
LUCK = (0.002, -0.001, -0.001)  # in nats, by seed


def planted(fields, tempered, calibrated=None, seeds=3, luck=LUCK):
    """Runs whose cross-entropy is so many nats above a level that depends on the seed."""
    runs = []
    for seed in range(seeds):
        level = 5 + 0.1 * seed + (luck[seed] if "loss.power" in fields else 0)
        result = {
            "tempered_perplexity": math.exp(level + tempered),
            "calibrated_perplexity": math.exp(
                level + (tempered if calibrated is None else calibrated)
            ),
        }
        config = pdlm.load_config("tiny", fields | {"seed": seed})
        runs.append(Run("", config, None, "finished", valid=result, test=result))
    return runs


def at_two_rates(fields, tempered, **options):
    """The runs of `planted`, and worse ones at a higher rate."""
    return planted(fields, tempered, **options) + planted(fields | {RATE: 1}, 1, **options)


def ranked(*groups):
    runs = [run for seeds in groups for run in seeds]
    for index, run in enumerate(runs):
        run.index = index
    return rank(settings(runs))


def concluded(*groups):
    (ranking,) = ranked(*groups)
    return conclude(ranking)


def test_a_real_gain():
    found = concluded(at_two_rates(KL, 0), planted({SCALE: 1.5}, -0.005), planted(BETA, -0.055))
    assert found.verdict == "better" and found.text.startswith("The winner is beta 1.2.")
    # By hand: the differences have a mean of -0.05, and t(2) times their standard error is 0.0043.
    assert "-4.88% (95% interval -5.29% to -4.47%)" in found.text


def test_an_anchor_and_smoothing_are_named_and_have_rows_of_their_own():
    (ranking,) = ranked(
        at_two_rates(KL, 0),
        planted({"loss.label_smoothing": 0.1}, -0.01),
        planted({"loss.label_smoothing": 0.3}, 0.2),
        planted(BETA, 0.1),
        planted(BETA | {"loss.anchor": 0.05}, -0.1),
    )
    assert conclude(ranking).headline == "The winner is beta 1.2 (anchor=0.05)."
    labels = ["kl", "kl (label_smoothing=0.1)", "beta 1.2", "beta 1.2 (anchor=0.05)"]
    assert [group.label() for group in ranking.shown] == labels
    assert [row[1] for row in fair_table(ranking, "fair").rows] == ["2", "2", "1", "1"]


def test_a_dozen_objectives_of_one_family_look_unlike():
    (ranking,) = ranked(*(planted(BETA | {"loss.power": 2 + i}, 0, seeds=1) for i in range(12)))
    assert len(set(looks(ranking.shown).values())) == 12


def test_a_gain_that_is_only_a_scale():
    found = concluded(planted(KL, 0), planted({SCALE: 1.5}, -0.029), planted(BETA, -0.03))
    assert found.verdict == "only_scale" and f"Keep kl, with {SCALE}=1.5" in found.text


def test_gamma_is_a_scale_even_if_kl_has_not_tried_one_unless_it_is_binary():
    found = concluded(planted(KL, 0), planted(GAMMA, -0.03))
    assert found.verdict == "only_scale" and f"Give kl {SCALE}=1.5" in found.text
    nce = {"loss.estimator": "nce"}
    assert concluded(at_two_rates(nce, 0), planted(nce | GAMMA, -0.03)).verdict == "better"


def test_a_gain_that_is_only_a_temperature():
    found = concluded(planted(KL, 0, calibrated=0.09), planted(BETA, 0.001, calibrated=0.03))
    assert found.verdict == "only_temperature" and "-5.82%" in found.text


def test_luck_and_a_loss():
    assert concluded(planted(KL, 0), planted(BETA, -0.003)).verdict == "within_noise"
    assert concluded(planted(KL, 0), at_two_rates(BETA, 0.03)).verdict == "worse"
    assert concluded(planted(KL, 0, seeds=2)).verdict is None


@pytest.mark.parametrize(
    ("loss", "leader", "loser"), [(-0.05, "beta 1.2", "kl"), (0.05, "kl", "beta")]
)
def test_at_one_rate_an_objective_only_leads(loss, leader, loser):
    found = concluded(planted(KL, 0), planted(BETA, loss))
    assert found.verdict == "one_rate" and "The winner is" not in found.text
    assert f"{leader} leads at {RATE}=0.01, but {loser}" in found.text
    assert "--rates=0.005,0.01,0.02" in found.text


def test_tuning_the_leader_alone_makes_no_winner():
    assert concluded(planted(KL, 0), at_two_rates(BETA, -0.05)).verdict == "one_rate"


@pytest.mark.parametrize("loss", [-0.02, 0.02])
def test_gamma_and_kl_at_its_scale_are_one_objective(loss):
    found = concluded(at_two_rates({SCALE: 1.5}, 0), at_two_rates(GAMMA, loss))
    assert found.verdict == "only_scale" and "one objective" in found.text


def test_no_winner_is_named_without_temperatures():
    older = at_two_rates(KL, 0)
    del older[0].valid["tempered_perplexity"]
    found = concluded(older, planted(BETA, -0.05))
    assert found.verdict == "no_fair_figure" and "no tempered perplexity" in found.text


def test_a_family_without_calibration_is_judged_only_tempered():
    dynamic = planted({"loss.divergence": "gce", "loss.power": 0}, -0.05, calibrated=3)
    kl = at_two_rates(KL, 0)
    assert concluded(kl, dynamic).verdict == "better"
    del kl[0].valid["tempered_perplexity"]
    found = concluded(kl, dynamic)
    assert found.verdict is None and "Nothing calibrates gce 0" in found.text


def test_the_winner_is_chosen_on_validation():
    lucky = planted(BETA | {"loss.power": 1.4}, 0.02)
    for run in lucky:
        run.test = dict.fromkeys(run.test, 2.0)
    assert "beta 1.4" not in concluded(planted(KL, 0), planted(BETA, -0.05), lucky).text


def test_contests_rows_and_ties_follow_the_plan():
    nce = {"loss.estimator": "nce"}
    betas = [planted(BETA | {"loss.power": power}, -0.05) for power in (1.4, 1.2)]
    first, second = ranked(planted(nce, 0), *betas, planted(KL, 0))
    assert (first.title, second.title) == ("loss.estimator=nce", "loss.estimator=exact")
    assert [row[0] for row in fair_table(second, "fair").rows] == ["kl", "beta 1.4", "beta 1.2"]
    assert second.rival.objective.power == 1.4


def test_runs_that_have_not_ended_are_no_part_of_a_verdict():
    unfinished = planted({RATE: 1}, -1)
    for run in unfinished:
        run.status = "started"
    done = [planted(KL, 0), planted(BETA, -0.05)]
    assert concluded(unfinished, *done) == concluded(*done)


def warnings(*runs):
    return " ".join(concluded(*runs).warnings)


def test_warnings():
    def beta(power, loss):
        return planted(BETA | {"loss.power": power}, loss)

    assert "One seed" in warnings(planted(KL, 0, seeds=1), planted(BETA, -0.05, seeds=1))
    at_edge = warnings(planted(KL, 0), beta(1.1, -0.02), beta(1.2, -0.05))
    assert "loss.power=1.2 is at the edge" in at_edge and "less tuning" in at_edge
    assert not warnings(planted(KL, 0), beta(1.2, 0.05))
    rates = [planted({RATE: rate}, loss) for rate, loss in [(0.005, 0.1), (0.01, 0), (0.02, 0.1)]]
    assert not warnings(*rates, beta(1.1, -0.05), beta(1.2, -0.02))
    assert f"{RATE}=0.01 is at the edge" in warnings(*rates[:2], beta(1.1, -0.05), beta(1.2, 0))

    unstable = beta(1.1, -0.05)
    unstable[2].status = "diverged"
    assert "1 of the 3 seeds of beta 1.1 diverged" in warnings(planted(KL, 0), unstable)


@pytest.mark.slow
def test_a_sweep_of_an_encoder_gets_a_page_that_opens_with_its_verdict(corpus, tmp_path, capsys):
    fields = {"data.source": corpus, "max_steps": 2, "model.features": 8, "model.hidden": 8}
    config = pdlm.load_config(
        "bert", fields | {"model.layers": 1, "bert.heads": 2, "bert.pieces": 60}
    )
    pdlm.sweep(config, tmp_path, grid={"loss.divergence": ["beta"], "loss.power": [1, 1.2]})
    page = pdlm.report(tmp_path).read_text(encoding="utf-8")
    assert page.index("On one seed, the test calibrated cross-entropy") < page.index("Runs: 2")
    assert "Warning: One seed" in capsys.readouterr().err
    valid = support.results(next((tmp_path / "runs").glob("*kl*")))["valid"]
    assert f"{valid['calibrated_cross_entropy']:.3f}" in page
    assert repr(valid["cross_entropy"]) in (tmp_path / "report" / "runs.csv").read_text()
