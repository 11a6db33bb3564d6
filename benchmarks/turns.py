"""Timing several programs in turn, so that a machine's drift falls on all of them alike.

A side is one of the programs. A turn is one timed piece of its work, and a lap is the result.
"""

import contextlib
import dataclasses
import multiprocessing
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Lap(NamedTuple):
    """The work and the time of one turn."""

    work: float  # tokens, as a rule
    seconds: float


Turn = Callable[[], Lap]
Side = Callable[[], Turn]  # sets itself up, in a process of its own

_turn: Turn


@dataclasses.dataclass(frozen=True)
class Laps:
    """The laps of one side."""

    laps: list[Lap]

    @property
    def rate(self) -> float:
        return sum(lap.work for lap in self.laps) / sum(lap.seconds for lap in self.laps)

    @property
    def rates(self) -> list[float]:
        return [lap.work / lap.seconds for lap in self.laps]

    def against(self, other: "Laps") -> str:
        """Returns how many times faster this side is, with the quartiles of single turns."""
        ratios = [ours / theirs for ours, theirs in zip(self.rates, other.rates, strict=True)]
        low, _, high = statistics.quantiles(ratios, method="inclusive")
        return f"{self.rate / other.rate:.2f}× ({low:.2f}-{high:.2f})"


def take_turns(sides: Mapping[str, Side], rounds: int) -> dict[str, Laps]:
    """Times each side `rounds` times. All first set up, and take an untimed turn, at once."""
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in sides}
        for job in [workers[name].submit(_set_up, side) for name, side in sides.items()]:
            job.result()
        timed = {name: Laps([]) for name in sides}
        for _ in range(rounds):
            for name, worker in workers.items():
                timed[name].laps.append(worker.submit(_take_turn).result())
    return timed


def stopwatch(work: float, action: Callable[[], object]) -> Turn:
    """Returns a turn that is one call of `action`, which must wait for its device."""

    def turn() -> Lap:
        start = time.perf_counter()
        action()
        return Lap(work, time.perf_counter() - start)

    return turn


def _set_up(side: Side) -> None:
    global _turn
    _turn = side()
    _turn()


def _take_turn() -> Lap:
    return _turn()
