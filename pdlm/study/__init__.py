"""Many runs at once: sweeps, the search for a power, and their reports."""

from pdlm.study.folder import StudyFolder
from pdlm.study.grid import parse_grid
from pdlm.study.named import config_for
from pdlm.study.points import changed
from pdlm.study.statistics import over_seeds

__all__ = [
    "StudyFolder",
    "changed",
    "config_for",
    "over_seeds",
    "parse_grid",
    "points",
    "statistics",
]
