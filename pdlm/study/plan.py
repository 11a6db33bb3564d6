"""The plan of a sweep or a search: what it has been asked to run. A plan only ever grows."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from pdlm.config import Config, find, from_dict
from pdlm.errors import UserError
from pdlm.losses import Family
from pdlm.study.points import (
    RATE,
    Fields,
    Point,
    Value,
    by_point,
    canonical,
    changed,
    differences,
    name_for,
)
from pdlm.training import Kind, corpus_for

JsonObject = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class PendingRun:
    """A run that waits for its learning rate, which will be that of the best of some trials."""

    fields: dict[str, Value]
    trials: list[str]  # the names of points


@dataclasses.dataclass
class Plan:
    """The content of `study.json`."""

    base: Config  # what all runs share
    studies: list[str] = dataclasses.field(default_factory=list)
    search: JsonObject | None = None  # the options of a search; `None` for a sweep
    points: list[Point] = dataclasses.field(default_factory=list)
    pending: list[PendingRun] = dataclasses.field(default_factory=list)
    # The runs that were pending. They have their rate now, and are among the points.
    released: list[PendingRun] = dataclasses.field(default_factory=list)

    @classmethod
    def from_dict(cls, stored: JsonObject) -> "Plan":
        """Returns the plan that `to_dict` gave."""
        points = [Point(**point) for point in stored["points"]]
        if not all(_is_folder_name(point.name) for point in points):
            raise ValueError("a point's name leaves the folder")
        return cls(
            base=from_dict(stored["base"]),
            studies=stored["studies"],
            search=stored["search"],
            points=points,
            pending=[PendingRun(**run) for run in stored["followers"]],
            released=[PendingRun(**run) for run in stored["released"]],
        )

    def to_dict(self) -> JsonObject:
        """Returns the plan under the keys of `study.json`."""
        return {
            "followers" if name == "pending" else name: value
            for name, value in dataclasses.asdict(self).items()
        }

    @property
    def size(self) -> int:
        """The number of runs, pending ones included."""
        return len(self.points) + len(self.pending)

    @property
    def has_powers(self) -> bool:
        """Whether any run is not kl. Such runs are compared with kl at other temperatures."""
        usual = self.base.loss.divergence
        names = {point.fields.get("loss.divergence", usual) for point in self.points}
        return not all(Family.named(name).is_kl for name in names)

    def config(self, point: Point) -> Config:
        """Returns a point's whole config."""
        return changed(self.base, point.fields)

    def add(self, wanted: Iterable[Fields]) -> list[Point]:
        """Returns a point for each of `wanted`, and adds those that the plan lacks."""
        by_config = {repr(self.config(point)): point for point in self.points}
        taken = {point.name.lower() for point in self.points}
        checksum_of = _checksums()
        found = []
        for fields in wanted:
            config = canonical(self.base, fields)
            key = repr(config)
            if key not in by_config:
                own_fields = differences(self.base, config)
                shown = [name for name in fields if name in own_fields or name == RATE]
                point = Point(name_for(config, shown, taken), own_fields, checksum_of(config))
                by_config[key] = point
                taken.add(point.name.lower())
                self.points.append(point)
            found.append(by_config[key])
        return found

    def add_tuned(self, wanted: Sequence[Fields], rates: Sequence[float]) -> None:
        """Adds a trial of every rate on each point's first seed. Its other seeds become pending."""
        # Each run is taken once, however many of `wanted` ask for it.
        runs: dict[str, _WantedRun] = {}
        for fields in wanted:
            own_fields = differences(self.base, canonical(self.base, fields))
            runs.setdefault(repr(own_fields), _WantedRun(fields, own_fields))
        groups = by_point(runs.values(), lambda run: run.own_fields)

        first_seeds = [group[0].asked for group in groups]
        trials = iter(self.add({**fields, RATE: rate} for fields in first_seeds for rate in rates))
        for _, *other_seeds in groups:
            names = [next(trials).name for _ in rates]
            for run in other_seeds:
                pending = PendingRun(_as_json(run.own_fields), names)
                if pending not in self.pending + self.released:
                    self.pending.append(pending)

    def adopt(self, base: Config, where: str) -> None:
        """Takes `base` as the base config, and refuses it unless it gives the same runs.

        Args:
            base: The config of the command that continues this plan.
            where: How a message names the plan, such as "the sweep in runs/grid".
        """
        changes = [
            f"{name}={value} (was {find(self.base, name).value})"
            for name, value in differences(self.base, base).items()
            if find(base, name).facts.on_resume != "free"
        ]
        if changes:
            raise UserError(
                f"{where} was started with other settings: {', '.join(changes)}. Choose a new "
                "--workdir, or leave out the --config flags to keep the stored ones."
            )
        self.base = copy.deepcopy(base)
        checksum_of = _checksums()
        for point in self.points:
            config = self.config(point)
            if checksum_of(config) != point.corpus:
                raise UserError(
                    f"The content of {Kind.of(config).describe_inputs(config)} is not what {where} "
                    "was started on. Restore that, or choose a new --workdir."
                )


@dataclasses.dataclass(frozen=True)
class _WantedRun:
    asked: Fields  # as the grid or the study gives them
    own_fields: dict[str, Value]  # those in which the run really differs from the base config


def _is_folder_name(name: str) -> bool:
    return bool(name.strip(".")) and not set(name) & set("/\\\0")


def _as_json(fields: Fields) -> dict[str, Value]:
    """Returns the fields as they are read back from a file, so that the two compare equal."""
    return {
        name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()
    }


def _checksums() -> Callable[[Config], str]:
    """Reads each corpus once, which also finds a bad source before any run starts."""
    found: dict[str, str] = {}

    def checksum(config: Config) -> str:
        model, sections = config.model, (config.data, config.characters, config.bert, config.tagger)
        if (key := repr((model.kind, model.vectors, sections))) not in found:
            found[key] = corpus_for(config).checksum
        return found[key]

    return checksum
