"""Figures over seeds, as the text of a table's cell."""

import math

from pdlm.study.report.groups import Group, Measure
from pdlm.study.statistics import Estimate
from pdlm.system import number

NONE = "–"


def plain(value: float | None, digits: int) -> str:
    """Returns one figure, or a dash if there is none."""
    return NONE if value is None or math.isnan(value) else number(value, digits)


def mean(group: Group | None, measure: Measure, digits: int, split: str = "valid") -> str:
    """Returns the mean and standard deviation over seeds, or the reason why there is none."""
    if group is None:
        return NONE
    if not group.counted:
        return group.runs[0].status
    found = group.over_seeds(measure, split)
    text = plain(found.mean, digits)
    if math.isfinite(found.spread):
        text += f" ± {number(found.spread, digits)}"
    if len(group.counted) < len(group.runs):
        text += f" ({len(group.counted)}/{len(group.runs)})"
    return text


def difference(found: Estimate, digits: int) -> str:
    """Returns a paired difference, with the half-width of its 95% interval."""
    if math.isnan(found.mean):
        return NONE
    sign = "−" if found.mean < 0 else "+"
    text = sign + number(abs(found.mean), digits)
    if math.isfinite(found.margin):
        text += f" ± {number(found.margin, digits)}"
    return text
