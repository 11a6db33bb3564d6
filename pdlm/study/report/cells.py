"""Figures over seeds, as the text of a table's cell."""

import math

from pdlm.study.report.groups import Group, Measure
from pdlm.study.statistics import Estimate
from pdlm.system import number

NONE = "–"


def plain(value: float | None, digits: int) -> str:
    return NONE if value is None or math.isnan(value) else number(value, digits)


def mean(group: Group | None, measure: Measure, digits: int, split: str = "valid") -> str:
    """The mean and standard deviation over seeds, or why there is none."""
    if group is None:
        return NONE
    if not group.counted:
        return group.runs[0].status
    found = group.over_seeds(measure, split)
    text = plain(found.mean, digits)
    text += f" ± {number(found.spread, digits)}" if math.isfinite(found.spread) else ""
    return text + (f" ({len(group.counted)}/{len(group.runs)})" if _is_partial(group) else "")


def difference(found: Estimate, digits: int) -> str:
    """A paired difference with its 95% interval."""
    if math.isnan(found.mean):
        return NONE
    text = ("−" if found.mean < 0 else "+") + number(abs(found.mean), digits)
    return text + (f" ± {number(found.margin, digits)}" if math.isfinite(found.margin) else "")


def _is_partial(group: Group) -> bool:
    return len(group.counted) < len(group.runs)
