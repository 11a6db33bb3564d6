"""A report's comparison of a student's own answers with fixed text, on planted results."""

from pdlm.study.report.on_policy import conclusions
from tests.study.report.test_verdict import RATE, at_two_rates, planted, ranked

FIXED = {"model.kind": "transformer", "distill.teacher": "teacher", "loss.estimator": "exact"}
OWN = FIXED | {"distill.on_policy": 1.0}
JSD = {"loss.divergence": "jsd", "loss.power": 0.5}


def test_each_objective_meets_its_twin_at_their_best_rates():
    (found,) = conclusions(
        ranked(
            at_two_rates(FIXED, 0),
            at_two_rates(FIXED | JSD, -0.1, luck=(0, 0, 0)),
            planted(OWN, 0.5),
            planted(OWN | {RATE: 0.5}, -0.02),
            planted(OWN | JSD, -0.18, luck=(0.004, -0.002, -0.002)),
        )
    )
    assert found.verdict == "better"
    assert found.text.startswith("With distill.on_policy=1 against 0: On average")
    assert "-1.98% (95% interval -1.98% to -1.98%) for kl" in found.text
    # By hand: the means are -0.048, -0.051 and -0.051, and t(2) times their error is 0.0043.
    assert "Their mean is -4.88% (95% interval -5.29% to -4.47%)" in found.text


def test_a_loser_that_tried_one_rate_has_not_lost():
    (found,) = conclusions(ranked(at_two_rates(FIXED, 0), planted(OWN, 0.05)))
    assert found.verdict == "one_rate" and "look worse" in found.text


def test_one_seed_shows_nothing():
    (found,) = conclusions(ranked(planted(FIXED, 0, seeds=1), planted(OWN, -1, seeds=1)))
    assert found.verdict == "within_noise"


def test_runs_that_differ_in_more_are_no_twins():
    assert not list(conclusions(ranked(planted(FIXED, 0), planted(OWN | {"epochs": 9}, -1))))
    assert not list(conclusions(ranked(planted(FIXED, 0), planted(OWN | JSD, -1))))
