"""Scoring every run of a sweep as word vectors, over seeds."""

import os
from typing import Any

from pdlm.errors import UserError
from pdlm.objective import describe_objective
from pdlm.study import points
from pdlm.study.folder import StudyFolder
from pdlm.training import Kind
from pdlm.vectors import Benchmarks, load


def score_sweep(
    workdir: str | os.PathLike[str], benchmarks: Benchmarks, limit: int | None
) -> list[dict[str, Any]]:
    """For each point, seeds aside: its `name`, its `fields`, and its `results` by seed."""
    folder = StudyFolder(workdir)
    plan, groups = folder.plan(), []
    finished = [point for point in plan.points if folder.status(point) == "finished"]
    if not finished:
        raise UserError(f"No run in {folder.path} has finished. Let `pdlm sweep` go on.")
    for seeds in points.by_point(finished, lambda point: point.fields):
        config, fields = plan.config(seeds[0]), points.without_seed(seeds[0].fields)
        others = [f"{n}={value}" for n, value in fields.items() if n not in points.OBJECTIVE]
        kind = Kind.of(config)
        what = describe_objective(config.loss) if kind.reads("loss.divergence") else kind.name
        results = {
            plan.config(point).seed: benchmarks.score(load(folder.run(point).path, limit=limit))
            for point in seeds
        }
        groups.append({"name": ", ".join([what, *others]), "fields": fields, "results": results})
    return groups
