"""The rows that time runs in one population against the same runs alone."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import launches, sides
from benchmarks.machine import Machine
from benchmarks.steps import Row
from benchmarks.turns import take_turns

RUNS = 8


def together(machine: Machine) -> Iterator[Row]:
    """Yields the speed of the steps alone, and on a CPU that of whole sweeps."""
    if machine.device == "cpu":
        yield population("small", {}, steps=40)
        yield from _whole_commands("small")
    else:
        yield population("paper_ptb", {}, steps=30)


def population(preset: str, fields: sides.Fields, steps: int, rounds: int = 8) -> Row:
    """Returns the tokens a second of `RUNS` seeds together, against those of one run."""
    timed = take_turns(
        {
            "one": partial(sides.training, preset, fields, steps),
            "all": partial(sides.training, preset, fields, steps, RUNS),
        },
        rounds,
    )
    return (
        f"{RUNS} `{preset}` runs together, steps",
        f"{timed['all'].against(timed['one'])} the tokens a second of one run: "
        f"{timed['all'].rate:,.0f} against {timed['one'].rate:,.0f}",
    )


def _whole_commands(preset: str) -> Iterator[Row]:
    """Times `RUNS` seeds from launch to results, in three ways."""
    config, seeds = f"--config={preset}", ",".join(map(str, range(RUNS)))
    sweep = ["sweep", config, f"--grid=seed={seeds}"]
    at_once = _seconds([[*sweep, f"--together={RUNS}"]])
    others = {
        f"{RUNS} launches": [["train", config, f"--config.seed={seed}"] for seed in range(RUNS)],
        "`--together=1`": [[*sweep, "--together=1"]],
    }
    for name, commands in others.items():
        seconds = _seconds(commands)
        yield (
            f"{RUNS} `{preset}` runs together, against {name}",
            f"{seconds / at_once:.2f}× as fast: {at_once:.0f} s against {seconds:.0f}",
        )


def _seconds(commands: list[list[str]]) -> float:
    """Times `pdlm` commands in turn. They share a compile cache that starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        start = time.perf_counter()
        for index, command in enumerate(commands):
            launches.output(["-m", "pdlm", *command, f"--workdir={folder}/{index}"], environment)
        return time.perf_counter() - start
