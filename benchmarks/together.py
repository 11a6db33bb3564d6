"""The rows that time runs in one population against the same runs alone."""

import os
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import launches, sides
from benchmarks.machine import Machine
from benchmarks.steps import Row
from benchmarks.turns import Lap, Laps, take_turns

RUNS = 8


def together(machine: Machine) -> Iterator[Row]:
    """Yields the speed of the steps alone, and on a CPU that of whole sweeps."""
    if machine.device == "cpu":
        yield population("small", {}, steps=40)
        yield _sweeps("small")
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


def _sweeps(preset: str) -> Row:
    """Times `pdlm sweep` of `RUNS` seeds. Each launch has the text encoded, and must compile."""
    seeds = ",".join(map(str, range(RUNS)))
    timed = {RUNS: Laps([]), 1: Laps([])}
    for size in (RUNS, 1, 1, RUNS):  # A steady drift falls on both alike.
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
            flags = [f"--config={preset}", f"--grid=seed={seeds}", f"--together={size}"]
            start = time.perf_counter()
            launches.output(
                ["-m", "pdlm", "sweep", f"--workdir={folder}/runs", *flags], environment
            )
            timed[size].laps.append(Lap(1, time.perf_counter() - start))
    return (
        f"{RUNS} `{preset}` runs together, whole sweep",
        f"{timed[RUNS].against(timed[1])} as fast as one after another: "
        f"{1 / timed[RUNS].rate:.0f} s against {1 / timed[1].rate:.0f}",
    )
