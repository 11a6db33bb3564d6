"""Finding a study: by name, or a Python file."""

import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pdlm.config import PRESETS, Config, checked, load_config, running
from pdlm.data import sources
from pdlm.errors import UserError, did_you_mean
from pdlm.study.points import Fields
from pdlm.training import located

STUDIES = ("table2", "table3", "table5", "figure1", "figure4", "mnih_teh", "noise")
_DEFAULT = "quick"


@dataclasses.dataclass(frozen=True)
class Study:
    """A list of points that is no product of values."""

    name: str
    points: Callable[[Config], list[Fields]]
    source: str | None = None  # the corpus that it gives a preset
    preset: str = _DEFAULT  # the config that it takes if none is given


def load_study(name: str | os.PathLike[str]) -> Study:
    """A named study, or a file that defines `get_points(config)`."""
    name = os.fspath(name)
    if name in STUDIES:
        module = importlib.import_module(f"pdlm._presets.{name}")
        source, preset = getattr(module, "SOURCE", None), getattr(module, "PRESET", _DEFAULT)
        return Study(name, module.get_points, source, preset)
    if not name.endswith(".py"):
        hint = did_you_mean(name, STUDIES, f"Use one of {', '.join(STUDIES)}, or a .py file.")
        raise UserError(f"There is no study {name!r} for --study. {hint}")
    path = Path(name).expanduser()

    def points(config: Config) -> list[Fields]:
        with running(path, "study") as defined:
            found = list(defined().get("get_points", lambda config: [])(config))
        if not found or not all(isinstance(point, Mapping) for point in found):
            raise UserError(
                f"The study file {path} must define get_points(config), returning a list such as "
                '[{"loss.divergence": "beta", "loss.power": 1.1}].'
            )
        return found

    return Study(path.stem, points)


def config_for(
    study: str | os.PathLike[str] | None, name: str | None, overrides: Mapping[str, Any]
) -> Config:
    """`load_config`, but a preset takes the study's corpus unless `overrides` name one."""
    chosen = None if study is None else load_study(study)
    if name is None:
        name = chosen.preset if chosen else _DEFAULT
    source = chosen.source if chosen and name in PRESETS else None
    return load_config(name, {**({"data.source": source} if source else {}), **overrides})


def base_config(config: Config | str | None, study: str | os.PathLike[str] | None = None) -> Config:
    """A checked config, whose source can be found from any working directory."""
    base = checked(config) if isinstance(config, Config) else config_for(study, config, {})
    base.data.source = sources.resolve(base.data).source
    base.model.vectors = located(base.model.vectors)
    return base
