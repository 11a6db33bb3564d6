"""The points of a sweep: which fields each sets, which are one and the same run, and its name."""

import copy
import dataclasses
import hashlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

from pdlm.config import Config, LossConfig, checked, find, settings
from pdlm.data import sources
from pdlm import limits
from pdlm.errors import UserError
from pdlm.losses import KL, Family
from pdlm.objective import family_label, is_kl
from pdlm.training import Kind, located, located_model

Fields = Mapping[str, Any]  # values by dotted name
_Run = TypeVar("_Run")

RATE = "optimizer.learning_rate"
OBJECTIVE = ("loss.estimator", "loss.divergence", "loss.power")
_LONGEST_NAME = 120


@dataclasses.dataclass(frozen=True)
class Point:
    """One run of a sweep or a search."""

    name: str  # of its folder
    fields: dict[str, Any]  # where it departs from the base config
    corpus: str  # its corpus's checksum


def parse_grid(flags: Iterable[str]) -> dict[str, list[str]]:
    """`FIELD=V1,V2` flags as a grid. A value in brackets keeps its commas.

    >>> parse_grid(["seed=0,1", "eval.buckets=5,[100,10]"])
    {'seed': ['0', '1'], 'eval.buckets': ['5', '100,10']}
    """
    grid: dict[str, list[str]] = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        values = re.findall(r"\s*(?:\[([^\]]*)\]\s*(?:,|$)|([^,]+))", text)
        if not equals or not values:
            raise UserError(
                f"--grid={flag} is not valid: write FIELD=V1,V2, as in --grid=loss.power=0.9,1.1."
            )
        name = name.strip().removeprefix("config.")
        grid.setdefault(name, []).extend(listed or plain.strip() for listed, plain in values)
    return grid


def product(grid: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of the grid's values."""
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise UserError(f"The grid's {name}={values!r} is not valid: give a list of values.")
    if (size := math.prod(map(len, grid.values()))) > limits.GRID_POINTS:
        raise UserError(f"The grid has {size:,} points. Keep it under {limits.GRID_POINTS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def changed(base: Config, fields: Fields) -> Config:
    """Returns a checked copy of `base` with these fields."""
    config = copy.deepcopy(base)
    for name, value in fields.items():
        find(config, name).assign(value)
    return checked(config)


def canonical(base: Config, fields: Fields) -> Config:
    """Returns the config of a point, which is the same for all ways of asking for one run."""
    config = changed(base, fields)
    if "data.source" in fields:
        config.data.source = sources.resolve(config.data).source
    config.model.vectors = located(config.model.vectors)
    config.tagger.encoder = located_model(config.tagger.encoder)
    for one in [one for one in settings(config) if not one.has_effect]:
        one.assign(find(base, one.name).value)
    simplify_family(config.loss)
    return config


def simplify_family(loss: LossConfig) -> None:
    """Gives the name kl to a family's limit that is kl, and the power 1 to a family without one."""
    if is_kl(loss):
        loss.divergence = KL.name
    if not Family.named(loss.divergence).has_power:
        loss.power = 1.0


def objective_name(config: Config) -> str:
    """Returns the start of a run's name, such as "nce-gamma-1.5"."""
    loss, kind = config.loss, Kind.of(config)
    if not kind.reads("loss.divergence"):
        return kind.name
    return f"{loss.estimator}-{family_label(loss.divergence, loss.power, '-')}"


def differences(base: Config, config: Config) -> dict[str, Any]:
    """The fields in which `config` departs from `base`."""
    pairs = zip(settings(base), settings(config), strict=True)
    return {new.name: new.value for old, new in pairs if new.value != old.value}


def without_seed(fields: Fields) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != "seed"}


def by_point(runs: Iterable[_Run], fields_of: Callable[[_Run], Fields]) -> list[list[_Run]]:
    """The runs that differ only in their seed, together."""
    found: dict[str, list[_Run]] = {}
    for run in runs:
        found.setdefault(repr(sorted(without_seed(fields_of(run)).items())), []).append(run)
    return list(found.values())


def name_for(config: Config, shown: Iterable[str], taken: set[str]) -> str:
    """A folder name that any file system takes, and that is not in `taken`, in any case."""
    parts = [objective_name(config)]
    for one in settings(config):
        if one.name in shown and one.name not in (*OBJECTIVE, "seed") and one.has_effect:
            value = PurePath(str(one.value)).name if one.facts.is_path else one.value
            parts.append(f"{one.field.name}={value}")
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", ",".join([*parts, f"seed={config.seed}"]))
    if len(name) > _LONGEST_NAME or name.lower() in taken:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(ascii(config).encode()).hexdigest()[:8]}"
    return name
