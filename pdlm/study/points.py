"""The points of a study. A point is one run, given by the fields that it sets in a base config.

This file lists the points of a grid, finds those that are the same run, and names their folders.
"""

import copy
import dataclasses
import hashlib
import itertools
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, TypeAlias, TypeVar

from pdlm import limits
from pdlm.config import Config, LossConfig, Rule, all_fields, checked_copy, find
from pdlm.data import sources
from pdlm.errors import UserError
from pdlm.losses import KL, Family
from pdlm.objective import family_label, is_kl
from pdlm.training import Kind, absolute_path, locate_model, locate_sources

Value: TypeAlias = Any  # of a config field, as the user or a JSON file gives it
Fields = Mapping[str, Value]  # values by dotted name
Grid = Mapping[str, Sequence[Value]]  # the values of each field, by dotted name
_Run = TypeVar("_Run")

RATE = "optimizer.learning_rate"
SCALE = "model.output_scale"
OBJECTIVE = ("loss.estimator", "loss.divergence", "loss.power")
TEACHER = "distill.teacher"
OTHER_TEXT = "eval.other"
# The fields that name what a run reads besides its corpus: a model's weights, or another text.
SOURCES = ("init_from", TEACHER, OTHER_TEXT)
_LONGEST_NAME = 120
# The fields, and the whole sections, that can change a corpus's checksum.
_CORPUS_FIELDS = (
    "model.kind",
    "model.vectors",
    "data.",
    "characters.",
    "bert.",
    "tagger.",
    "corruption.",
    "init_from",
)
# One value of a flag: either in brackets, or up to the next comma.
_VALUE = re.compile(r"\s*(?:\[([^\]]*)\]\s*(?:,|$)|([^,]+))")


@dataclasses.dataclass(frozen=True)
class Point:
    """One run of a sweep or a search."""

    name: str  # of its folder
    fields: dict[str, Value]  # those in which it differs from the base config
    corpus: str  # its corpus's checksum
    # The checksums of its `SOURCES`, by their field.
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    # Its `limits_of`. The plan fills them in, and does not store them.
    limits: Fields = dataclasses.field(default_factory=dict, compare=False)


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


def whole_number(least: int, most: float = math.inf) -> Rule:
    """Returns the rule for an option that counts something."""
    text = f"a whole number from {least}" + (f" to {most:,}" if most < math.inf else "")
    return Rule(lambda x: isinstance(x, numbers.Integral) and least <= int(x) <= most, text)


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


def with_fields(base: Config, fields: Fields) -> Config:
    """Returns a checked copy of `base` with these fields."""
    config = copy.deepcopy(base)
    for name, value in fields.items():
        find(config, name).assign(value)
    config.origin = config.origin._replace(given=config.origin.given.union(fields))
    return checked_copy(config)


def canonical_config(base: Config, fields: Fields) -> Config:
    """Returns the config of a point, which is the same for all ways of asking for one run."""
    config = with_fields(base, fields)
    if "data.source" in fields:
        config.data.source = sources.resolve(config.data).source
    config.model.vectors = absolute_path(config.model.vectors)
    config.tagger.encoder = locate_model(config.tagger.encoder)
    locate_sources(config)
    without_effect = [field for field in all_fields(config) if not field.has_effect]
    for field in without_effect:
        field.assign(find(base, field.name).value)
    simplify_family(config.loss)
    return config


def simplify_family(loss: LossConfig) -> None:
    """Renames a family to kl where it equals kl, and sets an unused power to 1."""
    if is_kl(loss):
        loss.divergence = KL.name
    if not Family.named(loss.divergence).has_power:
        loss.power = 1.0


def differences(base: Config, config: Config) -> dict[str, Value]:
    """Returns the fields in which `config` differs from `base`, with the values of `config`."""
    pairs = zip(all_fields(base), all_fields(config), strict=True)
    return {new.name: new.value for old, new in pairs if new.value != old.value}


def differing_fields(first: Config, second: Config) -> dict[str, list[Value]]:
    """Returns both values of each field in which two runs differ, and that can matter."""
    return {
        one.name: [one.value, other.value]
        for one, other in zip(all_fields(first), all_fields(second), strict=True)
        if one.value != other.value and (one.has_effect or other.has_effect)
    }


def own_fields(base: Config, config: Config) -> dict[str, Value]:
    """Returns the fields that a plan stores for the point with this config."""
    fields = differences(base, config)
    if "init_from" in fields and SCALE in config.origin.given - base.origin.given:
        fields[SCALE] = config.model.output_scale  # Left out, it would be that of its model.
    return fields


def fixed_changes(old: Config, new: Config) -> str:
    """Returns, as text, the changes that would give other results. It is empty without any."""
    return ", ".join(
        f"{name}={value} (was {find(old, name).value})"
        for name, value in differences(old, new).items()
        if find(new, name).facts.on_resume != "free"
    )


def limits_of(config: Config) -> dict[str, Value]:
    """Returns the fields that end a run and may be raised, such as `epochs`. `None` is no limit."""
    return {one.name: one.value for one in all_fields(config) if one.facts.on_resume == "grow"}


def raised_limits(old: Fields, new: Fields) -> dict[str, Value]:
    """Returns those of the `new` limits that are above the `old` ones."""
    return {
        name: value for name, value in new.items() if (value or math.inf) > (old[name] or math.inf)
    }


def corpus_key(fields: Fields) -> str:
    """Returns a key that is the same for the points of a plan that have the same corpus.

    `fields` are those in which a point differs from the plan's base config.
    """
    return key_without({name: fields[name] for name in fields if name.startswith(_CORPUS_FIELDS)})


def sources_of(config: Config) -> dict[str, str]:
    """Returns the `SOURCES` that a run has, by their field."""
    return {field: name for field in SOURCES if (name := find(config, field).value)}


def is_gone(model: str) -> bool:
    """Returns whether a located source is a path that does not exist."""
    return Path(model).is_absolute() and not Path(model).exists()


def as_stored(fields: Fields) -> dict[str, Value]:
    """Returns the fields as they are read back from a file, so that the two compare equal."""
    return {
        name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()
    }


def key_without(fields: Fields, *names: str) -> str:
    """Returns a key that is the same for runs that differ only in the named fields."""
    return repr(sorted(item for item in as_stored(fields).items() if item[0] not in names))


def by_point(runs: Iterable[_Run], fields_of: Callable[[_Run], Fields]) -> list[list[_Run]]:
    """Groups the runs that differ only in their seed."""
    groups: dict[str, list[_Run]] = {}
    for run in runs:
        groups.setdefault(key_without(fields_of(run), "seed"), []).append(run)
    return list(groups.values())


def name_for(config: Config, shown: Collection[str], taken: set[str]) -> str:
    """Returns a name for a run's folder that any file system accepts.

    Args:
        config: The run's config.
        shown: The fields that the name gives, besides the objective and the seed.
        taken: The names of other runs, in lower case, since some file systems ignore case.
    """
    loss = config.loss
    objective = f"{loss.estimator}-{family_label(loss.divergence, loss.power, '-')}"
    parts = [objective if Kind.of(config).reads("loss.divergence") else config.model.kind]
    for field in all_fields(config):
        is_given_anyway = field.name in (*OBJECTIVE, "seed")
        if field.name in shown and field.has_effect and not is_given_anyway:
            value = PurePath(str(field.value)).name if field.facts.is_path else field.value
            parts.append(f"{field.short_name}={value}")
    parts.append(f"seed={config.seed}")
    name = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", ",".join(parts))
    if len(name) > _LONGEST_NAME or name.lower() in taken:
        digest = hashlib.sha256(ascii(config).encode()).hexdigest()
        name = f"{name[:_LONGEST_NAME]}-{digest[:8]}"
    return name
