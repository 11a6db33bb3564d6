"""`pdlm search`: finding a family and a power, then checking them."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Sequence

from pdlm import kinds
from pdlm.config import Config, LossConfig
from pdlm.errors import UserError
from pdlm.losses import KL
from pdlm.objective import is_kl
from pdlm.study import agreement, named, source_models
from pdlm.study.company import Company
from pdlm.study.fair import has_untrained_unk
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import JsonObject, Plan
from pdlm.study.search.confirmation import confirm
from pdlm.study.search.exploration import best_trial, budgeted_steps, explore
from pdlm.study.search.options import Options
from pdlm.study.search.records import TrialRecord
from pdlm.study.search.target import Target
from pdlm.study.search.trials import Trials
from pdlm.study.search_file import SearchFile
from pdlm.system import files, say, time_box, to_json
from pdlm.training import check_new_run


def search(
    config: Config | str | None,
    workdir: str | os.PathLike[str],
    *,
    budget: float | None = None,
    families: Sequence[str] | None = None,
    powers: Sequence[float] | None = None,
    bucket: int | None = None,
    cap: float | None = None,
    seeds: int | None = None,
    together: int | None = None,
    max_minutes: float | None = None,
) -> JsonObject:
    """Finds the best family and power on validation, and tests them against kl on fresh seeds.

    Kl gets as many trials as its challengers, for its learning rate and its output scale.
    An argument that is `None` keeps the folder's value, or else takes the default.

    Args:
        config: All but the family and the power: a `Config`, or a name that `load_config` takes.
        workdir: The search's folder. A second call continues it.
        budget: The number of runs to spend on the first kl and on the challengers. The default
            is 10.
        families: Those to try, a plug-in's too. The default is alpha, beta and gamma.
        powers: The lowest and the highest to try. The default is 0.5 and 2.
        bucket: Minimises this bucket's raw cross-entropy, not the tempered perplexity.
            0 is the most frequent, and -1 the rarest.
        cap: With `bucket`, the nats by which the overall cross-entropy may exceed kl's.
            The default is 0.02.
        seeds: The number of fresh seeds on which the winner meets kl. The default is 5.
        together: The most runs that train as one population. At the first launch it also sets how
            many trials are chosen at once, which is otherwise 1. By default, only the confirming
            runs train together, as in `sweep`.
        max_minutes: Stops in that time, with checkpoints. The same call then continues the search.

    Returns:
        What `search.json` holds: the `trials`, the `winner`, the `verdict` and a `summary`.
        If the time ran out first, it has only the `trials` that have ended.
    """
    arguments: JsonObject = {
        "budget": budget,
        "families": families,
        "powers": powers,
        "bucket": bucket,
        "cap": cap,
        "seeds": seeds,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    folder = StudyFolder(workdir)
    state: JsonObject = {}
    with time_box.limited(max_minutes):
        _start(config, folder, given, Company(together, folder.path), state)
    return json.loads(to_json(state))


def _start(
    config: Config | str | None,
    folder: StudyFolder,
    given: JsonObject,
    company: Company,
    state: JsonObject,
) -> None:
    """Checks the options that were `given` against the folder's, and searches."""
    stored = folder.find_plan()
    if stored and stored.search is None:
        raise UserError(f"--workdir={folder.path} holds a sweep. Choose another for a search.")
    base = named.base_for(stored, config)
    kinds.require_figure(base, "A search")
    base.loss.divergence = KL.name
    base.loss.power = 1.0

    kept = Options(**stored.search) if stored and stored.search else None
    options = dataclasses.replace(kept or Options(round_size=company.together or 1), **given)
    options.check(base.seed, kept)
    if kept:
        options.check_extends(kept, str(folder.path))
    if "cap" in given and options.bucket is None:
        raise UserError(
            f"cap={options.cap} limits a search for a bucket. Give --bucket too, or drop --cap."
        )

    plan = copy.deepcopy(stored) or Plan(base)
    source_models.recall_teachers(folder, plan)
    plan.adopt(base, f"the search in {folder.path}")
    if stored is None:
        check_new_run(base)
    plan.search = _as_stored(options)
    plan.add([{}])  # kl on the config's seed, which every search starts with
    agreement.check_folder(folder, plan, stored)
    search_file = SearchFile(folder)
    earlier = search_file.try_to_read() if stored else None
    trials = Trials(folder, plan, company, earlier)
    target = Target.of(base, options, trials.bucket_tokens)
    with _lock(folder):
        if stored is None:
            search_file.start()
        has_ended = earlier is not None and "verdict" in earlier
        if earlier and has_ended and plan.search != _as_stored(kept):
            has_ended = False  # The old verdict goes first, so that no crash leaves it standing.
            search_file.write({key: earlier[key] for key in ("target", "steps_per_run", "trials")})
        with folder.editing_plan(plan) as saved:
            saved.base = plan.base
            saved.search = plan.search
            saved.give_sources(plan.model_checksums())
        is_settled = all(folder.is_settled(x) or x.name in trials.pruned for x in plan.points)
        if earlier and has_ended and is_settled:
            state.update(earlier)
            return
        try:
            _search(folder, trials, target, options, state)
        except time_box.OutOfTime:
            raise time_box.OutOfTime(f"Trials that have ended: {len(state['trials'])}.") from None


def _as_stored(options: Options | None) -> JsonObject | None:
    return json.loads(json.dumps(dataclasses.asdict(options))) if options else None


def _search(
    folder: StudyFolder, trials: Trials, target: Target, options: Options, state: JsonObject
) -> None:
    """Runs the trials and the confirmation. It fills `state`, and stores it after each trial."""
    say(
        f"Searching for the best validation {target.name} in {options.budget:g} runs. Kl gets as "
        f"many trials on top. Confirming a winner then takes {2 * options.seeds} runs."
    )
    records: list[TrialRecord] = []
    state.update(target=target.name, steps_per_run=trials.steps, trials=records)
    first = folder.plan().points[0]
    result = trials.result(first)
    if result is None:
        raise UserError(
            "kl itself diverged, so there is nothing to compare with. Lower "
            "optimizer.learning_rate, and search in a new --workdir."
        )
    untrained_unk = has_untrained_unk(folder.run(first))
    target = target.after(result, untrained_unk)
    state.update(target=target.name, untrained_unk=untrained_unk)

    apart_from_kl = [
        family
        for family in options.families
        if not is_kl(LossConfig(divergence=family, power=1.0, estimator=trials.loss.estimator))
    ]
    search_file = SearchFile(folder)
    for record in explore(trials, target, options, apart_from_kl):
        records.append(record)
        search_file.write(state)
    state["steps"] = trials.steps + budgeted_steps(records)
    state["kl_steps"] = sum(record["steps"] for record in records) - state["steps"]
    state["winner"] = best_trial(records, target)
    state.update(confirm(trials, target, records, options.seeds))
    tried = {record["family"] for record in records}
    if untried := [family for family in options.families if family not in tried]:
        state["summary"] += f" The budget ended before any trial of {' or '.join(untried)}."
    search_file.write(state)


def _lock(folder: StudyFolder) -> contextlib.AbstractContextManager[object]:
    """Takes the lock that keeps a second search out of the folder."""
    if_taken = (
        f"Another process is searching in {folder.path}, and each trial depends on the last. Wait "
        "for it, or choose another --workdir."
    )
    with folder.writing():
        return files.exclusive(folder.search_lock, if_taken)
