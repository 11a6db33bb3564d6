"""Scoring every run of a sweep as word vectors, over seeds."""

import os

from pdlm.config import Config
from pdlm.errors import UserError
from pdlm.objective import describe_objective
from pdlm.study import agreement, points
from pdlm.study.folder import StudyFolder
from pdlm.study.plan import JsonObject
from pdlm.training import Kind
from pdlm.vectors import Benchmarks, load


def score_sweep(
    workdir: str | os.PathLike[str], benchmarks: Benchmarks, limit: int | None
) -> list[JsonObject]:
    """Scores the vectors of a sweep's finished runs.

    Returns:
        For each group of runs that differ only in their seed, its `name`, its `fields`, and its
        `results` by seed.
    """
    folder = StudyFolder(workdir)
    plan = folder.plan()
    finished = [point for point in plan.points if folder.status(point) == "finished"]
    if not finished:
        raise UserError(f"No run in {folder.path} has finished. Let `pdlm sweep` go on.")
    agreement.check_inputs(folder, plan, finished)
    groups = []
    for seeds in points.by_point(finished, lambda point: point.fields):
        results = {}
        for point in seeds:
            vectors = load(folder.run(point).path, limit=limit)
            results[plan.config(point).seed] = benchmarks.score(vectors)
        fields = points.without_seed(seeds[0].fields)
        name = _group_name(plan.config(seeds[0]), fields)
        groups.append({"name": name, "fields": fields, "results": results})
    return groups


def _group_name(config: Config, fields: points.Fields) -> str:
    kind = Kind.of(config)
    method = describe_objective(config.loss) if kind.reads("loss.divergence") else kind.name
    others = [f"{name}={value}" for name, value in fields.items() if name not in points.OBJECTIVE]
    return ", ".join([method, *others])
