"""Sweeps: training every point of a grid, with one worker or several."""

from pdlm.study.sweep.run import sweep
from pdlm.study.sweep.vector_scores import score_sweep

__all__ = ["score_sweep", "sweep"]
