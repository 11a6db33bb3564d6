"""The public interface as plain data, and what a later one would break of it.

`python -m tests.release.interface` stores today's as `interfaces/VERSION.json`.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import pkgutil
import re
import sys
from inspect import Parameter
from pathlib import Path

import pdlm
import pdlm.config
from pdlm.cli.commands import COMMANDS
from pdlm.presets import PRESETS
from tests.support import ROOT

INTERFACES = Path(__file__).parent / "interfaces"
MODULES = ["pdlm", "pdlm.losses", "pdlm.noise", "pdlm.optim", "pdlm.vectors", "pdlm.encoders"]
OPERATORS = ["__call__", "__contains__", "__getitem__", "__iter__", "__len__"]
SOURCES = ["ptb", "wikitext2", "other"]  # Some studies choose their points by corpus.


def describe():
    """Today's interface, by section and item, as JSON would give it back."""
    defaults = values_of(pdlm.Config())
    interface = {
        "names": dict(_names()),
        "lists": {name: getattr(pdlm.losses, name) for name in ("DIVERGENCES", "ESTIMATORS")},
        "commands": {name: _flags(command) for name, command in COMMANDS.items()},
        "scripts": {path.name: "script" for path in sorted(ROOT.glob("launch/*.*"))},
        "fields": defaults,
        "presets": {name: _departures(pdlm.load_config(name), defaults) for name in PRESETS},
        "studies": dict(_studies()),
    }
    return json.loads(json.dumps(interface))


def values_of(section, prefix=""):
    """A config's values by dotted name."""
    values = {}
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            values |= values_of(value, f"{prefix}{field.name}.")
        else:
            values[prefix + field.name] = value
    return values


def arguments_of(function):
    """Its arguments as a `def` lists them, such as `["config", "*", "workers=1"]`."""
    listed = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name.startswith("_"):
            continue
        text = str(parameter.replace(annotation=Parameter.empty))
        if parameter.kind == Parameter.KEYWORD_ONLY and not any(x[0] == "*" for x in listed):
            listed.append("*")
        if parameter.kind == Parameter.POSITIONAL_ONLY:
            listed = [*listed[:-1], text, "/"]  # The slash follows the last of them.
        else:
            listed.append(text)
    return listed


def _names():
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in map(importlib.import_module, MODULES)
        for name in module.__all__
    }
    for name, value in inspect.getmembers(pdlm.config, dataclasses.is_dataclass):
        public[f"pdlm.config.{name}"] = value
    public["pdlm.presets.load_config"] = pdlm.presets.load_config

    for path, value in public.items():
        if inspect.ismodule(value):
            yield path, "module"
        elif inspect.isclass(value):
            yield from _class(path, value)
        else:
            yield path, arguments_of(value) if callable(value) else "constant"


def _class(path, cls):
    if issubclass(cls, Exception):
        yield path, "exception"
    elif cls is pdlm.noise.Noise:
        yield path, "class"  # Its fields are not public.
    else:
        yield path, arguments_of(cls)
    for name, member in inspect.getmembers(cls):
        if name.startswith("_") and name not in OPERATORS:
            continue
        if isinstance(member, property | functools.cached_property):
            yield f"{path}.{name}", "property"
        elif inspect.isfunction(member) or inspect.ismethod(member):
            yield f"{path}.{name}", arguments_of(member)


def _flags(command):
    return {
        flag.name: [flag.kind.__name__, "required" if flag.required else flag.default]
        for flag in command.flags
    }


def _departures(config, defaults):
    """With these alone, a preset that sets a newer field differs from its released self."""
    return {name: value for name, value in values_of(config).items() if value != defaults[name]}


def _studies():
    for found in pkgutil.iter_modules(importlib.import_module("pdlm._presets").__path__):
        study = importlib.import_module(f"pdlm._presets.{found.name}")
        if not hasattr(study, "get_points"):
            continue
        takes = {key: getattr(study, key, None) for key in ("PRESET", "SOURCE")}
        yield found.name, takes
        sources_by_points = {}
        for source in SOURCES:
            config = pdlm.load_config(takes["PRESET"] or "quick", {"data.source": source})
            points = tuple(
                " ".join(f"{name}={value}" for name, value in point.items())
                for point in study.get_points(config)
            )
            sources_by_points.setdefault(points, []).append(source)
        for points, sources in sources_by_points.items():
            for number, point in enumerate(points, 1):
                yield f"{found.name} on {'/'.join(sources)}, {number} of {len(points)}", point


def breaks(released, today):
    """A sentence for each thing that worked with `released` and would not with `today`."""
    compare = {"names": _name_breaks, "lists": _list_breaks, "commands": _flag_breaks}
    compare["studies"] = _study_breaks
    released, today = _with_lists_of_points(released), _with_lists_of_points(today)
    found = []
    for section in today:
        for item, old in released[section].items():
            if item not in today[section]:
                found.append(f"{section}: {item} is gone")
            else:
                problems = compare.get(section, _changes)(old, today[section][item])
                found += [f"{section}: {item}: {problem}" for problem in problems]
    return found


def _with_lists_of_points(interface):
    """Joins the items "noise on ptb, 1 of 22" and so on into one list."""
    studies = {}
    for item, value in interface.get("studies", {}).items():
        if numbered := re.fullmatch(r"(.*), \d+ of \d+", item):
            studies.setdefault(numbered[1], []).append(value)
        else:
            studies[item] = value
    return interface | {"studies": studies} if studies else interface


def _study_breaks(old, new):
    """A study may gain points."""
    return _list_breaks(old, new) if isinstance(old, list) else _changes(old, new)


def _changes(old, new):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            was, now = old.get(key, "the default"), new.get(key, "the default")
            if was != now:
                yield f"{key} was {was}, and is {now}"
    elif old != new:
        yield f"was {old}, and is {new}"


def _list_breaks(old, new):
    if [member for member in new if member in old] != old:
        yield f"must keep {old} in this order, and is {new}"


def _flag_breaks(old, new):
    for name, (kind, default) in old.items():
        if name not in new:
            yield f"--{name} is gone"
        elif new[name][0] != kind or default not in ("required", new[name][1]):
            yield f"--{name} was {old[name]}, and is {new[name]}"
    for name, (_, default) in new.items():
        if name not in old and default == "required":
            yield f"--{name} is new and required"


def _name_breaks(old, new):
    if not (isinstance(old, list) and isinstance(new, list)):
        yield from _changes(old, new)
        return
    old, new = _parsed(old), _parsed(new)
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
        elif was.position not in (None, now.position):
            yield f"{name} is no longer positional argument {was.position + 1}"
        elif was.by_keyword and not now.by_keyword:
            yield f"{name} can no longer be given by keyword"
        elif was.default not in (None, now.default):
            yield f"{name} had the default {was.default}, and has {now.default or 'none'}"
    for name, now in new.items():
        if name not in old and now.default is None and not name.startswith("*"):
            yield f"{name} is new and required"


@dataclasses.dataclass
class _Argument:
    position: int | None  # none if it is keyword-only
    by_keyword: bool
    default: str | None


def _parsed(listed):
    arguments, has_position = {}, True
    for text in listed:
        if text == "/":
            for argument in arguments.values():
                argument.by_keyword = False
        elif text == "*":
            has_position = False
        else:
            name, _, default = text.partition("=")
            position = len(arguments) if has_position and not name.startswith("**") else None
            arguments[name] = _Argument(position, True, default or None)
            has_position = has_position and not name.startswith("*")
    return arguments


def _choices():
    """The names that each field takes, as the refusal of another lists them."""
    choices = {}
    for field in values_of(pdlm.Config()):
        try:
            pdlm.load_config("tiny", {field: "?"})
        except pdlm.UserError as error:
            if listed := re.search(r"Use one of: (.*)\.", str(error)):
                choices[field] = listed[1].split(", ")
    assert "loss.divergence" in choices, "The refusal has a new wording."
    return choices


def main():
    target = INTERFACES / f"{pdlm.__version__}.json"
    if target.exists():
        sys.exit(f"{target} exists, and a released interface never changes.")
    sections = []
    for name, items in (describe() | {"choices": _choices()}).items():
        # A line an item, so that a diff can be read.
        lines = ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in items.items())
        sections.append(f'  "{name}": {{\n{lines}\n  }}')
    INTERFACES.mkdir(exist_ok=True)
    target.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    main()
