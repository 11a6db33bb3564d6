"""Progress and notes. They go to standard error, which leaves standard output to results."""

import os
import sys
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """Prints a line without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def reserve_stdout() -> None:
    """Sends what native libraries print, as Gloo does on connecting, to standard error."""
    sys.stdout.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)


def progress_bar(description: str, total: int | None, **options: Any) -> tqdm:
    """A bar that vanishes when done, and redraws rarely in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 20.0
    return tqdm(
        desc=description,
        total=total,
        leave=False,
        dynamic_ncols=True,
        mininterval=interval,
        maxinterval=2 * interval + 10,
        **options,
    )


def number(value: float | None, digits: int) -> str:
    """A figure that stays short when it is huge. `None` is JSON's stand-in for infinity."""
    if value is None:
        return "inf"
    return f"{value:.{digits}f}" if abs(value) < 1e9 else f"{value:.2e}"
