"""The arithmetic behind the benchmarks' figures. No test times anything."""

import pdlm
from benchmarks import profile, sides
from benchmarks.turns import Lap, Laps


def test_the_operations_of_a_ptb_token():
    lstm = 4 * (1550 * 1150 + 2300 * 1150 + 1550 * 400)
    exact, sampled = (pdlm.load_config("ptb", {"loss.estimator": e}) for e in ("exact", "nce"))
    assert sides.operations(exact, 10_000) == 6 * (lstm + 400 * 10_000)
    assert sides.operations(sampled, 10_000) == 6 * (lstm + 400 * 1025)
    assert sides.operations(sampled, 10_000, training=False) == 2 * (lstm + 400 * 10_000)


def test_a_ratio_is_of_totals_with_the_quartiles_of_turns():
    ours, theirs = Laps([Lap(6, 1), Lap(6, 2), Lap(6, 3)]), Laps([Lap(6, 6)] * 3)
    assert ours.against(theirs) == "3.00× (2.50-4.50)"


def test_operations_that_overlap_share_the_wall_time():
    events = [profile.Event("a", 0, 4), profile.Event("b", 2, 6), profile.Event("a", 7, 8)]
    assert profile.own_times(events) == {"a": 4, "b": 3, "": 1}
