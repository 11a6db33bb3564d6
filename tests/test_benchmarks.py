"""The arithmetic behind the benchmarks' figures. No test times anything."""

import json
import math
import time
from functools import partial

import numpy as np
import pytest

from benchmarks import e2e_records, experiment, fresh_seeds, profile, random_models
from benchmarks.turns import Lap, Laps, Workers


def test_a_ratio_is_of_totals_with_the_quartiles_of_turns():
    ours = Laps([Lap(6, 1), Lap(6, 2), Lap(6, 3)])
    theirs = Laps([Lap(6, 6)] * 3)
    assert ours.compare(theirs) == "3.00× (2.50-4.50): 3 against 1 tokens/s"
    assert ours.compare_times(theirs) == "3.00× (2.50-4.50): 0.3 against 1.0 s"


@pytest.mark.slow
def test_a_side_that_hangs_is_given_up():
    with Workers({"stuck": partial(time.sleep, 600)}, seconds=0) as workers:
        assert workers.take_turns(["stuck"], 2) == {}
    assert "took over" in workers.failures["stuck"]


def test_a_step_takes_six_operations_for_each_weight_and_those_of_causal_attention():
    # Llama-3.2-1B's layers have 973,078,528 weights in their matrices, and GPT-2's 84,934,656.
    llama = 6 * (973_078_528 + 49_152 * 2048) + 6 * 16 * 2048 * 2048
    gpt2 = 6 * (84_934_656 + 50_257 * 768) + 6 * 12 * 1024 * 768
    assert random_models.LLAMA_1B.training_operations() == llama
    assert random_models.GPT2.training_operations() == gpt2


def test_operations_that_overlap_share_the_wall_time():
    events = [profile.Event("a", 0, 4), profile.Event("b", 2, 6), profile.Event("a", 7, 8)]
    assert profile.own_times(events) == {"a": 4, "b": 3, "": 1}


@pytest.mark.parametrize("best", [0.125, 1, 8])
def test_the_walk_finds_the_best_rate_on_either_side(best):
    assert experiment.best_rate(lambda rate: abs(math.log(rate / best)), 1, 2) == best


def test_an_interval_is_students():
    # The standard error is 1/√3, and t with two degrees of freedom is 4.303.
    assert experiment.with_interval([1, 2, 3]) == "+2.000 ± 2.484"


def test_a_stored_figure_is_not_measured_again(tmp_path):
    experiment.Figures(tmp_path / "figures.json").get("a", lambda: 1)
    assert experiment.Figures(tmp_path / "figures.json").get("a", lambda: 2) == 1


def outcome(name, fields, status="finished"):
    return {"name": name, "fields": fields, "status": status}


def test_the_seed_that_tuned_is_left_out_of_an_objective(tmp_path):
    gce = {"loss.divergence": "gce", "loss.power": 0.5, "optimizer.learning_rate": 0.01}
    outcomes = [
        outcome("gce2", gce | {"seed": 2}),
        outcome("gce0", gce, "diverged"),
        outcome("gce1", gce | {"seed": 1}),
        outcome("kl1", {"seed": 1}),
    ]
    assert fresh_seeds.fresh_objectives(tmp_path, outcomes) == {
        "gce 0.5": (0.01, [tmp_path / "runs" / "gce1", tmp_path / "runs" / "gce2"]),
        "kl": (None, [tmp_path / "runs" / "kl1"]),
    }
    with pytest.raises(RuntimeError, match="kl has not finished"):
        fresh_seeds.fresh_objectives(tmp_path, [outcome("kl1", {"seed": 1}, "diverged")])


def test_fresh_seeds_at_two_rates_are_not_pooled(tmp_path):
    outcomes = [
        outcome("low", {"seed": 1}),
        outcome("high", {"seed": 1, "optimizer.learning_rate": 0.01}),
    ]
    with pytest.raises(RuntimeError, match="several rates"):
        fresh_seeds.fresh_objectives(tmp_path, outcomes)


def test_objectives_are_averaged_on_each_seed_and_prompt():
    first = fresh_seeds.Scores(*[np.array([[0, 100], [100, 100]])] * 4)
    second = fresh_seeds.Scores(*[np.array([[0, 0], [100, 0]])] * 4)
    assert fresh_seeds.Scores.mean_of([first, second]).greedy.tolist() == [[0, 50], [100, 50]]


def test_e2e_holds_out_whole_inputs_and_corrects_only_those_of_training(tmp_path):
    for name in ("devel-fixed.no-ol.csv", "test-fixed.csv"):
        rows = [f'"name[{name[:4]}], n[{n}]",fixed,Try {name[:4]}.' for n in range(60)]
        (tmp_path / name).write_text("\n".join(["orig_mr,mr,ref", *rows]))
    folder = e2e_records.write_splits(tmp_path, "mr", tmp_path / "records")
    train, valid, test = (
        [json.loads(line) for line in (folder / f"{split}.jsonl").read_text().splitlines()]
        for split in ("train", "valid", "test")
    )
    inputs = [{record["orig_mr"] for record in split} for split in (train, valid, test)]
    assert all(inputs) and sum(map(len, inputs)) == 60  # The two files differ only in a name.
    assert {record["input"] for record in train} == {"fixed"}
    assert all(record["input"] == record["orig_mr"] for record in valid + test)
