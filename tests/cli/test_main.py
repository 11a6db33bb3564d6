"""How a command ends: on a signal, a closed pipe or a full disk."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pdlm
from pdlm.cli import main
from pdlm.system import deferred_signals
from tests.support import metrics, start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("library", ["passes it on", "swallows it", "rewords it"])
def test_a_signal_gives_its_exit_status(cli, monkeypatch, number, library):
    def work(arguments):
        try:
            signal.raise_signal(number)
        except KeyboardInterrupt as stop:
            if library == "passes it on":
                raise
            if library == "rewords it":
                raise ImportError("initialization failed") from stop
        with deferred_signals() as received:
            seen.extend(received)

    seen, handler = [], signal.getsignal(number)
    monkeypatch.setattr(main, "_dispatch", work)
    assert cli() == (128 + number, "", "Interrupted.\n")
    assert seen == ([number] if library == "swallows it" else [])
    assert signal.getsignal(number) == handler


def test_a_signal_during_a_garbage_collection_still_stops_the_command(cli, monkeypatch):
    def work(arguments):
        gc.callbacks.append(lambda *_: (gc.callbacks.pop(), signal.raise_signal(signal.SIGTERM)))
        gc.collect(0)
        time.sleep(30)
        print("not stopped")

    monkeypatch.setattr(main, "_dispatch", work)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # restored after the test
    main._handle_unraisable_errors.cache_clear()
    assert cli() == (143, "", "Interrupted.\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_standard_output_on_a_full_disk_gets_a_message():
    with Path("/dev/full").open("w") as full:
        process = start(["--help"], stdout=full)
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and "standard output: No space left" in line


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(("argument", "status"), [("--help", 141), ("trian", 1)])
def test_a_closed_pipe_leaves_the_exit_status_meaningful(closed_pipe, argument, status):
    assert start([argument], stdout=closed_pipe, stderr=subprocess.STDOUT).wait() == status


def test_training_goes_on_when_its_notes_meet_a_closed_pipe(run_copy, closed_pipe, monkeypatch):
    with (
        open(closed_pipe, "w", buffering=1, closefd=False) as stream,
        monkeypatch.context() as patch,
    ):
        patch.setattr(sys, "stderr", stream)
        pdlm.train(pdlm.load_config(run_copy / "config.json", {"epochs": 4}), run_copy)
        main.drop_unwritable(stream)
    assert len(metrics(run_copy)) == 4


@pytest.mark.parametrize("command", ["train", "sweep", "search", "report", "vectors train"])
def test_an_address_is_refused_as_a_workdir(cli, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli(*command.split(), "--workdir=gs://bucket/run")
    assert status == 1 and "--workdir=gs://bucket/run" in err and "Mount the bucket" in err
    assert not list(tmp_path.iterdir())
