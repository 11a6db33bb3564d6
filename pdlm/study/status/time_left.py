"""Estimating the time that runs still need, from the pace of those that have trained."""

import heapq
from collections.abc import Sequence

from pdlm.config import Config, settings
from pdlm.study.points import RATE
from pdlm.study.status.standing import UNFINISHED, Pace, Standing
from pdlm.training import can_join

_RECENT_GROUPS = 16  # among which a run's company is sought, so that a huge sweep stays quick

# The fields that leave the cost of a step as it is.
_FREE = {RATE, *(one.name for one in settings(Config()) if not one.facts.is_compiled)}

_Likeness = frozenset[tuple[str, str]]  # the other fields that a point changes, with their values


class Paces:
    """The paces that a folder's runs have shown."""

    def __init__(self, runs: Sequence[Standing]) -> None:
        # Of runs that are alike the last wins, and a running one says most about this machine.
        in_order = sorted(runs, key=lambda run: run.status == "running")
        self._known = {_likeness(run): run.pace for run in in_order if run.pace}

    def of(self, run: Standing) -> Pace | None:
        """Returns a run's own pace, or else that of the run that is most like it."""
        if run.pace or not self._known:
            return run.pace
        own = _likeness(run)
        return self._known.get(own) or self._known[min(self._known, key=lambda x: len(x ^ own))]

    def seconds(self, run: Standing) -> float | None:
        """Returns the time that a run needs once it trains, or `None` if no pace is known."""
        if run.status not in UNFINISHED:
            return 0.0
        if pace := self.of(run):
            return max(pace.last_step(run.config) - run.step, 0) * pace.seconds_per_step
        return None


def seconds_for_all(runs: Sequence[Standing], paces: Paces) -> float | None:
    """Returns the time until the last run ends, if the present workers go on, or else one.

    The runs of one process train together, so it is busy until the longest of them ends. Each
    group of the others then goes to the worker that is free first.
    """
    left = [run for run in runs if run.status in UNFINISHED]
    if any(run.seconds_left is None for run in left):
        return None
    of_process: dict[str, list[Standing]] = {}
    for run in left:
        if run.process:
            of_process.setdefault(run.process, []).append(run)
    free_at = sorted(map(_longest, of_process.values())) or [0.0]
    for group in _groups([run for run in left if not run.process], paces):
        heapq.heapreplace(free_at, free_at[0] + _longest(group))
    return max(free_at)


def _groups(queue: Sequence[Standing], paces: Paces) -> list[list[Standing]]:
    """Returns the runs that will train together, if as many do so as did before."""
    groups: list[list[Standing]] = []

    def has_room_for(run: Standing, group: list[Standing]) -> bool:
        pace = paces.of(group[0])
        is_open = pace is not None and len(group) < pace.together
        return is_open and can_join([member.config for member in group], run.config)

    for run in queue:
        recent = groups[-_RECENT_GROUPS:]
        if group := next((one for one in recent if has_room_for(run, one)), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def _longest(group: Sequence[Standing]) -> float:
    return max(run.seconds_left or 0.0 for run in group)


def _likeness(run: Standing) -> _Likeness:
    return frozenset((name, repr(x)) for name, x in run.fields.items() if name not in _FREE)
