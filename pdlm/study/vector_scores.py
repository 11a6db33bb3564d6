"""Scoring every run of a sweep as word vectors, over seeds."""

import os
from typing import Any

from pdlm import objective
from pdlm.errors import UserError
from pdlm.study import points
from pdlm.study.folder import StudyFolder
from pdlm.vectors import load
from pdlm.vectors._evaluation import Benchmarks


def score_sweep(
    workdir: str | os.PathLike[str], benchmarks: Benchmarks, limit: int | None
) -> list[dict[str, Any]]:
    """For each point, seeds aside: its `name`, its `fields`, and its `results` by seed."""
    folder, groups = StudyFolder(workdir), dict[str, Any]()
    plan = folder.plan()
    for point in plan.points:
        if folder.status(point) != "finished":
            continue
        config = plan.config(point)
        fields = {name: value for name, value in point.fields.items() if name != "seed"}
        others = [f"{n}={value}" for n, value in fields.items() if n not in points.OBJECTIVE]
        what = "counts" if config.model.kind == "counts" else objective.describe(config.loss)
        blank = {"name": ", ".join([what, *others]), "fields": fields, "results": {}}
        results = groups.setdefault(repr(fields), blank)["results"]
        results[config.seed] = benchmarks.score(load(folder.run(point).path, limit=limit))
    if not groups:
        raise UserError(f"No run in {folder.path} has finished. Let `pdlm sweep` go on.")
    return list(groups.values())
