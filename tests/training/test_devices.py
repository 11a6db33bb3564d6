"""Devices and hosts change nothing but speed."""

import json
import socket
import time

import chex
import pytest

import pdlm
from tests.conftest import GAMMA
from tests.support import (
    ON_CPU,
    RECIPE,
    finish,
    latest,
    metrics,
    small_config,
    start,
    tolerance,
    train_flags,
)


@pytest.mark.device
@pytest.mark.parametrize(
    "fields",
    [
        {"loss.divergence": "beta", "loss.power": 1.1},
        # A patience of 0 is an empty array, on which JAX 0.11's compiler crashes with two devices.
        RECIPE | GAMMA | {"optimizer.learning_rate": 2, "optimizer.patience": 1},
        GAMMA
        | {
            "loss.noise": "bigram",
            "optimizer.updates": "rows",
            "optimizer.name": "sgd",
            "optimizer.learning_rate": 1,
        },
    ],
    ids=["exact", "sampled", "per token, by rows"],
)
def test_two_devices_give_the_parameters_of_one(corpus, tmp_path, fields):
    fields = {"epochs": 1} | fields
    pdlm.train(small_config(corpus, fields), tmp_path / "one")
    out, err = finish(start([*train_flags(corpus, tmp_path / "two", fields), "--json"], devices=2))
    assert "Back end cpu, 2 devices" in err
    chex.assert_trees_all_close(
        latest(tmp_path / "one").arrays, latest(tmp_path / "two").arrays, atol=tolerance(2e-5)
    )
    # What two devices wrote, one device reads.
    assert pdlm.evaluate(tmp_path / "two")["perplexity"] == pytest.approx(
        json.loads(out)["valid"]["perplexity"], rel=tolerance(1e-5, 1e-4)
    )


def test_every_ptb_token_is_counted_on_devices_that_do_not_divide_the_streams(tmp_path):
    fields = {
        "max_steps": 1,
        "batch_size": 6,
        "model.features": 2,
        "eval.streams": 16,
        "data.max_vocabulary": 100,
    }
    results = json.loads(finish(start([*train_flags("ptb", tmp_path, fields), "--json"], 3))[0])
    for split, tokens in {"valid": 73_760, "test": 82_430}.items():
        rows = [*results[split]["buckets"], results[split]["unknown"]]
        assert results[split]["tokens"] == sum(row["tokens"] for row in rows) == tokens


def test_a_batch_that_the_devices_do_not_divide_is_refused(corpus, tmp_path):
    process = start(train_flags(corpus, tmp_path / "run"), devices=3)
    message = "Error: batch_size=4 cannot be split evenly over 3 devices. "
    message += "Use a multiple of 3, such as 3.\n"
    assert (process.communicate()[1], process.returncode) == (message, 1)
    assert not (tmp_path / "run").exists()


def start_hosts(arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"]
    return [start([*arguments, *cluster, f"--process_id={i}"], env=ON_CPU) for i in range(2)]


def test_two_processes_train_as_two_devices_do_and_resume_after_a_kill(corpus, tmp_path):
    fields = GAMMA | {"epochs": 4, "model.input_dropout": 0.1}
    finish(start(train_flags(corpus, tmp_path / "devices", fields), devices=2))

    arguments = train_flags(corpus, tmp_path / "hosts", fields)
    hosts = start_hosts(arguments)
    try:
        deadline = time.monotonic() + 200
        while not list((tmp_path / "hosts").glob("checkpoints/step-*")):
            assert time.monotonic() < deadline and hosts[0].poll() is None, hosts[0].stderr.read()
            time.sleep(0.01)
        hosts[1].kill()
        assert "Traceback" not in hosts[0].communicate(timeout=200)[1] and hosts[0].returncode != 0

        hosts = start_hosts(arguments)
        (out, err), (other_out, _) = map(finish, hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "2 devices (cpu) in 2 processes" in err and "Resuming from step" in err
    assert out.startswith("Perplexity") and "Perplexity" not in other_out
    chex.assert_trees_all_equal(
        latest(tmp_path / "hosts").arrays, latest(tmp_path / "devices").arrays
    )
    assert metrics(tmp_path / "hosts") == metrics(tmp_path / "devices")
