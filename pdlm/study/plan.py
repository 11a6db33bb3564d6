"""What a sweep or a search has been asked to run. It only ever grows."""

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
    by_point,
    canonical,
    changed,
    differences,
    name_for,
)
from pdlm.training import Kind, corpus_for


@dataclasses.dataclass(frozen=True)
class Follower:
    """A run that will take the learning rate of the best among some trials."""

    fields: dict[str, Any]
    trials: list[str]  # the names of points


@dataclasses.dataclass
class Plan:
    """The content of `study.json`."""

    base: Config
    studies: list[str] = dataclasses.field(default_factory=list)
    search: dict[str, Any] | None = None  # the options of a search; none for a sweep
    points: list[Point] = dataclasses.field(default_factory=list)
    followers: list[Follower] = dataclasses.field(default_factory=list)
    released: list[Follower] = dataclasses.field(default_factory=list)  # now among the points

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Plan":
        points = [Point(**point) for point in stored["points"]]
        if any(set(point.name) & set("/\\\0") or not point.name.strip(".") for point in points):
            raise ValueError("a point's name leaves the folder")
        followers = [[Follower(**one) for one in stored[key]] for key in ("followers", "released")]
        return cls(
            from_dict(stored["base"]), stored["studies"], stored["search"], points, *followers
        )

    @property
    def size(self) -> int:
        """The number of runs, with those that wait for their rate."""
        return len(self.points) + len(self.followers)

    @property
    def has_powers(self) -> bool:
        """Whether any run is not kl, so that kl's temperatures are needed as its baseline."""
        names = {p.fields.get("loss.divergence", self.base.loss.divergence) for p in self.points}
        return not all(Family.named(name).is_kl for name in names)

    def config(self, point: Point) -> Config:
        return changed(self.base, point.fields)

    def add(self, wanted: Iterable[Fields]) -> list[Point]:
        """The point for each of `wanted`, added unless the plan has that very run."""
        known = {repr(self.config(point)): point for point in self.points}
        taken, checksum = {point.name.lower() for point in self.points}, _checksums()
        found = []
        for fields in wanted:
            config = canonical(self.base, fields)
            if repr(config) not in known:
                departures = differences(self.base, config)
                shown = [name for name in fields if name in departures or name == RATE]
                point = Point(name_for(config, shown, taken), departures, checksum(config))
                known[repr(config)] = point
                taken.add(point.name.lower())
                self.points.append(point)
            found.append(known[repr(config)])
        return found

    def add_tuned(self, wanted: Sequence[Fields], rates: Sequence[float]) -> None:
        """Tries every rate on the first seed of each; the other seeds follow the best."""
        # Each run once, however many of `wanted` ask for it.
        runs: dict[str, tuple[Fields, dict[str, Any]]] = {}
        for fields in wanted:
            departures = differences(self.base, canonical(self.base, fields))
            runs.setdefault(repr(departures), (fields, departures))
        groups = by_point(runs.values(), lambda run: run[1])
        trials = iter(self.add({**first[0], RATE: r} for first, *_ in groups for r in rates))
        for _, *others in groups:
            names = [next(trials).name for _ in rates]
            for _, departures in others:
                follower = Follower(_as_json(departures), names)
                if follower not in self.followers + self.released:
                    self.followers.append(follower)

    def adopt(self, base: Config, where: str) -> None:
        """Takes `base` as the base config, if it would give the same runs."""
        changes = differences(self.base, base)
        stored = differences(base, self.base)
        listed = [
            f"{name}={value} (was {stored[name]})"
            for name, value in changes.items()
            if find(base, name).facts.on_resume != "free"
        ]
        if listed:
            raise UserError(
                f"{where} was started with other settings: {', '.join(listed)}. Choose a new "
                "--workdir, or leave out the --config flags to keep the stored ones."
            )
        self.base, checksum = copy.deepcopy(base), _checksums()
        for point in self.points:
            if checksum(config := self.config(point)) != point.corpus:
                raise UserError(
                    f"The content of {Kind.of(config).describe_inputs(config)} is not what {where} "
                    "was started on. Restore that, or choose a new --workdir."
                )


def _as_json(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: list(x) if isinstance(x, tuple) else x for name, x in fields.items()}


def _checksums() -> Callable[[Config], str]:
    """Reads each corpus once, which also finds a bad source before any run starts."""
    found: dict[str, str] = {}

    def checksum(config: Config) -> str:
        model, sections = config.model, (config.data, config.characters, config.bert, config.tagger)
        if (key := repr((model.kind, model.vectors, sections))) not in found:
            found[key] = corpus_for(config).checksum
        return found[key]

    return checksum
