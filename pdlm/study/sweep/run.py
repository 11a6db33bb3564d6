"""`pdlm sweep`: from a grid or a study to a plan, and on to its runs."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pdlm import kinds
from pdlm.config import POSITIVE, Config, require
from pdlm.errors import UserError
from pdlm.losses import KL, Family
from pdlm.study import named, points
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import Plan
from pdlm.study.sweep.pool import require_importable, work_together
from pdlm.study.sweep.timing import Timer
from pdlm.study.sweep.worker import release_followers, work
from pdlm.system import say
from pdlm.training import Kind


def sweep(
    config: Config | str | None,
    workdir: str | os.PathLike[str],
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    study: str | os.PathLike[str] | None = None,
    rates: Sequence[float] = (),
    workers: int = 1,
    retry: bool = False,
    dry_run: bool = False,
) -> list[dict[str, Any]]:
    """Trains every point of a grid or a study that `workdir` does not hold yet.

    Args:
        config: What the points share: a `Config`, or a name that `load_config` takes.
            `None` is the folder's own, or else the study's preset, or else `quick`.
        workdir: The sweep's folder. Other processes may work on it too.
        grid: Values by dotted field name. Every combination is a point.
        study: A named study, or a Python file. Each of its points meets each of the grid's.
        rates: Learning rates that each point tries on its first seed. The others take the best.
        workers: Processes to start, each with a GPU or a share of the cores.
        retry: Runs the points that failed again; not those that diverged.
        dry_run: Trains and stores nothing, and estimates the `seconds` that each run needs.

    Returns:
        For each run in the folder its `name`, the `fields` that it changes, its `status`
        (finished, diverged, failed, started or pending), and its `results` or `error`.
    """
    require("workers", workers, POSITIVE)
    folder = StudyFolder(workdir)
    stored = folder.find_plan()
    if stored and stored.search is not None:
        raise UserError(f"--workdir={folder.path} holds a search. Choose another for a sweep.")
    if not stored and not grid and study is None:
        raise UserError(
            f"--workdir={folder.path} holds no sweep yet, so give --grid=FIELD=V1,V2 or "
            f"--study=NAME, one of {', '.join(named.STUDIES)}."
        )
    if rates and not grid and study is None:
        raise UserError("--rates needs the points to try them on. Give --grid or --study too.")
    base = stored.base if stored and config is None else named.base_config(config, study)
    chosen = None if study is None else named.load_study(study)
    wanted = _wanted(base, grid or {}, chosen, rates)

    def extend(plan: Plan) -> Plan:
        plan.adopt(base, f"the sweep in {folder.path}")
        plan.add_tuned(wanted, rates) if rates else plan.add(wanted)
        plan.studies += [chosen.name] if chosen and chosen.name not in plan.studies else []
        return plan

    # A copy first, so that a mistake leaves no folder behind.
    plan = extend(copy.deepcopy(stored) or Plan(base))
    if workers > 1:
        require_importable(plan)
    _describe(plan, wanted)
    if wanted and not rates and (plan.followers or plan.released):
        say(f"Note: new points take {points.RATE} as it is set. To tune it, give --rates again.")
    if dry_run:
        return _estimated(folder, plan)
    with folder.changing(Plan(base)) as plan:
        extend(plan)
    for point in plan.points:
        if retry and folder.status(point) == "failed":
            folder.forget_failure(point)
    if workers > 1 and not all(map(folder.is_settled, release_followers(folder).points)):
        work_together(folder, workers)
    else:
        work(folder)
    return _outcomes(folder, folder.plan())


def _wanted(
    base: Config,
    grid: Mapping[str, Sequence[Any]],
    study: named.Study | None,
    rates: Sequence[float],
) -> list[points.Fields]:
    wanted: list[points.Fields] = []
    for fields in points.product(grid) if grid or study else []:
        own = study.points(points.changed(base, fields)) if study else [{}]
        wanted += [{**point, **fields} for point in own]
    if rates and any(points.RATE in fields for fields in wanted):
        raise UserError(f"Both --rates and the points set {points.RATE}. Keep one of the two.")
    for point in wanted if rates else ():
        config = points.canonical(base, point)
        if Kind.of(config).figure is None:
            kinds.require_perplexity(config, "--rates")
    return wanted


def _describe(plan: Plan, wanted: Sequence[points.Fields]) -> None:
    configs = [plan.config(point) for point in plan.points]
    corpora = ", ".join(sorted({config.data.source for config in configs}))
    models = ", ".join(sorted({config.model.kind for config in configs}))
    runs = f"{plan.size} run{'s' * (plan.size != 1)}"
    say(f"The sweep has {runs} of model.kind={models} on {corpora}.")
    varies_power = len({str(fields.get("loss.power")) for fields in wanted}) > 1
    if varies_power and not plan.has_powers:
        say("Note: kl has no power, so it runs once. Add --grid=loss.divergence=alpha,beta,gamma.")
    families = {Family.named(fields.get("loss.divergence", KL.name)) for fields in wanted}
    if not all(family.is_kl for family in families) and not plan.has_powers:
        say("Note: a family at power 1 is kl, which runs once. Add --grid=loss.power=0.9,1.1.")
    if "figure1" in plan.studies and corpora in ("ptb", "wikitext2"):
        say(f"Note: figure1 is about rare words, which {corpora} lacks. Try another data.source.")


def _outcomes(folder: StudyFolder, plan: Plan) -> list[dict[str, Any]]:
    rows = []
    for point in plan.points:
        status, failure = folder.status(point), folder.failure(point)
        rows.append(
            {
                "name": point.name,
                "fields": point.fields,
                "status": status,
                "results": folder.run(point).find_results([]),
                "error": failure.message if failure and status != "finished" else None,
            }
        )
    return rows


def _estimated(folder: StudyFolder, plan: Plan) -> list[dict[str, Any]]:
    say("Timing a few steps of each kind of run.")
    timer, rows = Timer(), _outcomes(folder, plan)
    taken = {row["name"].lower() for row in rows}
    configs = [plan.config(point) for point in plan.points]
    steps = [max((r["step"] for r in folder.run(p).metrics()), default=0) for p in plan.points]
    for follower in plan.followers:
        configs.append(points.changed(plan.base, follower.fields))
        steps.append(0)
        name = points.name_for(configs[-1], follower.fields, taken) + " at the best rate"
        blank = {"status": "pending", "results": None, "error": None}
        rows.append({"name": name, "fields": follower.fields} | blank)
    for row, config, done in zip(rows, configs, steps, strict=True):
        try:
            to_run = row["status"] in ("started", "pending")
            row["seconds"] = timer.seconds(config, done, plan.has_powers) if to_run else 0.0
        except UserError as error:
            row |= {"seconds": 0.0, "error": str(error)}
    return rows
