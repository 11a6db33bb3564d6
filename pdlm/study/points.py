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

from pdlm.config import Config, LossConfig, checked
from pdlm.data import sources
from pdlm.errors import UserError
from pdlm.fields import find, settings
from pdlm.training.pretrained import located, located_model

Fields = Mapping[str, Any]  # values by dotted name
_Run = TypeVar("_Run")

RATE = "optimizer.learning_rate"
OBJECTIVE = ("loss.estimator", "loss.divergence", "loss.power")
# Gamma's limit at power 1 is not kl under these.
_BINARY = ("nce", "blackout", "negative_sampling")
_SAMPLING = ("loss.samples", "loss.noise", "loss.distortion", "loss.per_token", "loss.mask_hits")
_MOST_POINTS = 100_000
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
    if (size := math.prod(map(len, grid.values()))) > _MOST_POINTS:
        raise UserError(f"The grid has {size:,} points. Keep it under {_MOST_POINTS:,}.")
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def changed(base: Config, fields: Fields) -> Config:
    """A checked copy of `base` with these fields."""
    config = copy.deepcopy(base)
    for name, value in fields.items():
        find(config, name).assign(value)
    return checked(config)


def canonical(base: Config, fields: Fields) -> Config:
    """The config of a point, the same for all ways of asking for one run."""
    config = changed(base, fields)
    if "data.source" in fields:
        config.data.source = sources.resolve(config.data).source
    config.model.vectors = located(config.model.vectors)
    config.tagger.encoder = located_model(config.tagger.encoder)
    if is_kl(config.loss):
        config.loss.divergence, config.loss.power = "kl", 1.0
    for name in _unused(config):
        find(config, name).assign(find(base, name).value)
    return config


def is_kl(loss: LossConfig) -> bool:
    """Whether the objective is kl, under that name or as a family at power 1."""
    own_limit = loss.divergence == "gamma" and loss.estimator in _BINARY
    return loss.divergence == "kl" or (loss.power == 1 and not own_limit)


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
    loss, hidden = config.loss, {*OBJECTIVE, "seed", *_unused(config)}
    family = "kl" if loss.divergence == "kl" else f"{loss.divergence}-{loss.power:g}"
    parts = ["counts" if config.model.kind == "counts" else f"{loss.estimator}-{family}"]
    for one in settings(config):
        if one.name in shown and one.name not in hidden:
            is_path = one.name in ("data.source", "model.vectors", "tagger.encoder")
            value = PurePath(str(one.value)).name if is_path else one.value
            parts.append(f"{one.field.name}={value}")
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", ",".join([*parts, f"seed={config.seed}"]))
    if len(name) > _LONGEST_NAME or name.lower() in taken:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(ascii(config).encode()).hexdigest()[:8]}"
    return name


def _unused(config: Config) -> tuple[str, ...]:
    if config.loss.estimator == "exact":
        return _SAMPLING
    return ("loss.distortion",) if config.loss.noise in ("uniform", "log_uniform") else ()
