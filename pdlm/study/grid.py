"""A sweep's grid: reading it from flags, and listing its combinations."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from pdlm import limits
from pdlm.errors import UserError
from pdlm.study.points import Fields, Value

Grid = Mapping[str, Sequence[Value]]  # the values of each field, by dotted name

# One value of a flag: either in brackets, or up to the next comma.
_VALUE = re.compile(r"\s*(?:\[([^\]]*)\]\s*(?:,|$)|([^,]+))")


def parse_grid(flags: Iterable[str]) -> dict[str, list[str]]:
    """Returns the grid that `FIELD=V1,V2` flags describe. A value in brackets keeps its commas.

    >>> parse_grid(["seed=0,1", "eval.buckets=5,[100,10]"])
    {'seed': ['0', '1'], 'eval.buckets': ['5', '100,10']}
    """
    grid: dict[str, list[str]] = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        values = [bracketed or plain.strip() for bracketed, plain in _VALUE.findall(text)]
        if not equals or not values:
            raise UserError(
                f"--grid={flag} is not valid: write FIELD=V1,V2, as in --grid=loss.power=0.9,1.1."
            )
        name = name.strip().removeprefix("config.")
        grid.setdefault(name, []).extend(values)
    return grid


def check_size(runs: int) -> None:
    """Refuses a sweep that asks for too many runs."""
    if runs > limits.GRID_POINTS:
        raise UserError(
            f"The sweep asks for {runs:,} runs, and the limit is {limits.GRID_POINTS:,}. Give "
            "--grid, --study or --rates fewer values."
        )


def combinations(grid: Grid) -> list[Fields]:
    """Returns every combination of the grid's values."""
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise UserError(f"The grid's {name}={values!r} is not valid: give a list of values.")
    check_size(math.prod(len(values) for values in grid.values()))
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
