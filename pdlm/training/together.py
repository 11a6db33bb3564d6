"""Taking several runs to their results at once. Each has an ordinary run folder."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from pdlm.config import Config
from pdlm.data import Corpus
from pdlm.errors import OutOfMemory, UserError
from pdlm.runs import RunFolder
from pdlm.system import parallel
from pdlm.training import alike, notes
from pdlm.training.launch import Launch, held
from pdlm.training.ledger import Ledger
from pdlm.training.loop import Loop
from pdlm.training.population import Population, TooMany
from pdlm.training.run import evaluate_best, finish
from pdlm.training.task import Results


class Member(NamedTuple):
    """A run that may train with others."""

    config: Config
    corpus: Corpus
    folder: RunFolder
    on_end: Callable[[Results | UserError], None]  # is called once the folder is unlocked


class _Held(NamedTuple):
    member: Member
    launch: Launch
    lock: contextlib.ExitStack

    def end(self, outcome: Results | UserError) -> None:
        with contextlib.suppress(UserError), self.lock:
            if isinstance(outcome, UserError):
                raise outcome  # The folder notes an error that passes its lock.
        self.member.on_end(outcome)

    def end_with(self, work: Callable[[], Results]) -> None:
        try:
            outcome: Results | UserError = work()
        except UserError as error:
            outcome = error
        self.end(outcome)


def train_together(members: Sequence[Member], splits: Sequence[str]) -> None:
    """Trains and evaluates each member. An error of one member's own ends only that one."""
    with jax.enable_x64(False), contextlib.ExitStack() as locks:
        groups: list[list[_Held]] = []
        for member in members:
            lock = locks.enter_context(contextlib.ExitStack())
            try:
                launch = lock.enter_context(held(member.config, member.corpus, member.folder))
            except UserError as error:
                member.on_end(error)
                continue
            # A stored run may have settled its dtype or its horizon otherwise than the rest.
            if not (group := next((one for one in groups if _can_join(one, launch)), None)):
                groups.append(group := [])
            group.append(_Held(member, launch, lock))
        for group in sorted(groups, key=len):
            if len(group) == 1:
                group[0].end_with(functools.partial(_finish_alone, group[0].launch, splits))
            else:
                _train(group, splits)


def _can_join(group: list[_Held], launch: Launch) -> bool:
    first = group[0].launch
    return (
        not (first.has_no_steps_left or launch.has_no_steps_left)
        and first.corpus.checksum == launch.corpus.checksum
        and alike.can_join([one.launch.config for one in group], launch.config)
    )


def _finish_alone(launch: Launch, splits: Sequence[str]) -> Results:
    with parallel.explained_failures():
        return finish(launch, splits)


def _train(group: list[_Held], splits: Sequence[str]) -> None:
    runs: dict[Ledger, _Held] = {}

    def end(run: Ledger) -> None:
        if run.error:
            runs[run].end(run.error)
            return
        notes.tell(f"{run.label}finished.")
        task = run.trainer.task
        runs[run].end_with(lambda: evaluate_best(task, run.folder, splits, run.validated))

    try:
        with parallel.explained_failures():
            population = Population([one.launch.config for one in group], group[0].launch.corpus)
            with notes.without_repeats():
                for place, (one, trainer) in enumerate(
                    zip(group, population.trainers, strict=True)
                ):
                    one.launch.label = f"{one.launch.folder.path.name}: "
                    run = one.launch.ledger(trainer)
                    runs[run] = one
                    try:
                        population[place] = one.launch.start(run)
                    except UserError as error:
                        run.error = error
            Loop(list(runs), population, end).run()
    except OutOfMemory:
        cause = f"The device ran out of memory with {len(group)} of these runs together."
        raise TooMany(cause, fitting=len(group) // 2) from None
