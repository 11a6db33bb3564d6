"""`pdlm search`: finding a family and a power, then checking them."""

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any

from pdlm import kinds
from pdlm.config import Config, LossConfig
from pdlm.errors import UserError
from pdlm.losses import KL
from pdlm.objective import is_kl
from pdlm.study import named
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.search.confirmation import confirm
from pdlm.study.search.exploration import explore
from pdlm.study.search.target import Options, Target
from pdlm.study.search.trials import Trials
from pdlm.system import files, say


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
) -> dict[str, Any]:
    """Finds the best family and power on validation, and tests them against kl on fresh seeds.

    An argument that is `None` keeps the folder's value, or else takes the default.

    Args:
        config: All but the family and the power: a `Config`, or a name that `load_config` takes.
        workdir: The search's folder. A second call continues it.
        budget: Training steps to spend before confirmation, in whole runs; 10.
        families: Those to try, a plug-in's too; alpha, beta and gamma.
        powers: The lowest and the highest to try; 0.5 and 2.
        bucket: Minimises this bucket's raw cross-entropy, not the monitored perplexity.
            0 is the most frequent, and -1 the rarest.
        cap: With `bucket`, the nats by which the overall cross-entropy may exceed kl's; 0.02.
        seeds: The fresh seeds on which the winner meets kl; 5.

    Returns:
        What `search.json` holds: the `trials`, the `winner`, the `verdict` and a `summary`.
    """
    folder = StudyFolder(workdir)
    stored = folder.find_plan()
    if stored and stored.search is None:
        raise UserError(f"--workdir={folder.path} holds a sweep. Choose another for a search.")
    base = stored.base if stored and config is None else named.base_config(config)
    kinds.require_perplexity(base, "A search")
    base.loss.divergence, base.loss.power = KL.name, 1.0
    given: dict[str, Any] = {"budget": budget, "families": families, "powers": powers}
    given |= {"bucket": bucket, "cap": cap, "seeds": seeds}
    kept = (stored.search or {}) if stored else {}
    options = Options(**kept | {name: x for name, x in given.items() if x is not None})
    options.check(base)
    if kept:
        _check_extends(options, Options(**kept), folder)
    if cap is not None and options.bucket is None:
        raise UserError(
            f"cap={cap} limits a search for a bucket. Give --bucket too, or drop --cap."
        )

    plan = copy.deepcopy(stored) or Plan(base)
    plan.adopt(base, f"the search in {folder.path}")
    plan.search = dataclasses.asdict(options)
    trials = Trials(folder, plan)
    target = Target.of(base, options.bucket, options.cap, trials.bucket_tokens)
    with _alone(folder):
        with folder.changing(plan) as saved:
            saved.base, saved.search = plan.base, plan.search
        return _search(folder, trials, target, options, base.loss.estimator)


def _check_extends(options: Options, stored: Options, folder: StudyFolder) -> None:
    """Refuses options that would replace the stored search's trials and verdict."""
    new, old = (json.loads(json.dumps(dataclasses.asdict(one))) for one in (options, stored))
    changes = [
        f"{name}={new[name]} (was {old[name]})"
        for name in new
        if new[name] != old[name] and not (name in ("budget", "seeds") and new[name] > old[name])
    ]
    if changes:
        raise UserError(
            f"The search in {folder.path} was started with other options: {', '.join(changes)}. "
            "Choose a new --workdir; only budget and seeds may grow."
        )


def _search(
    folder: StudyFolder, trials: Trials, target: Target, options: Options, estimator: str
) -> dict[str, Any]:
    say(
        f"Searching for the lowest validation {target.name} in {options.budget:g} runs' steps. "
        f"Confirming a winner then takes {2 * options.seeds} runs."
    )
    apart = [
        f for f in options.families if not is_kl(LossConfig(divergence=f, estimator=estimator))
    ]
    records: list[dict[str, Any]] = []
    state = {"target": target.name, "steps_per_run": trials.steps, "trials": records}
    for record in explore(trials, target, options, apart):
        records.append(record)
        folder.write_search(state)
    allowed = [
        r for r in records if r["status"] == "finished" and r["overall_minus_kl"] <= target.cap
    ]
    winner = min(allowed, key=lambda record: record["minus_kl"])
    state |= {"steps": sum(record["steps"] for record in records), "winner": winner}
    folder.write_search(state | confirm(trials, target, winner, options.seeds))
    return folder.find_search() or {}


def _alone(folder: StudyFolder) -> contextlib.AbstractContextManager[Any]:
    taken = (
        f"Another process is searching in {folder.path}, and each trial depends on the last. Wait "
        "for it, or choose another --workdir."
    )
    with folder.writing():
        return files.exclusive(folder.path / ".search.lock", taken)
