"""Typed settings: how a dataclass's fields are declared, named, parsed and checked."""

import dataclasses
import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pdlm.errors import UserError, did_you_mean


class Rule(NamedTuple):
    """A condition on a number, and how a message words it."""

    holds: Callable[[Any], bool]
    wording: str


POSITIVE = Rule(lambda x: 0 < x < math.inf, "a finite number above 0")
NOT_NEGATIVE = Rule(lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
RATE = Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")

_WORDS: dict[str, Any] = {
    "true": True,
    "1": True,
    "yes": True,
    "false": False,
    "0": False,
    "no": False,
}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def require(name: str, value: Any, rule: Rule) -> None:
    """Refuses an argument that breaks its rule."""
    if not rule.holds(value):
        raise UserError(f"{name}={value} is not valid: it must be {rule.wording}.")


def setting(default: Any, doc: str, rule: Rule | Sequence[str] | None = None) -> Any:
    """A field with its one-line description, and a rule or the names that it takes."""
    return dataclasses.field(default=default, metadata={"doc": doc, "rule": rule})


class Section:
    """A dataclass of settings, which refuses a misspelt one instead of growing it."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__:
            hint = did_you_mean(name, self.__dataclass_fields__)
            raise UserError(f"{type(self).__name__} has no field {name!r}. {hint}")
        super().__setattr__(name, value)


class Setting(NamedTuple):
    """One field of a config, by its dotted name."""

    name: str
    section: Section
    field: dataclasses.Field[Any]

    @property
    def value(self) -> Any:
        return getattr(self.section, self.field.name)

    @property
    def kinds(self) -> tuple[Any, ...]:
        """The types that the field takes."""
        kind = self.field.type
        return typing.get_args(kind) if isinstance(kind, types.UnionType) else (kind,)

    def assign(self, value: Any) -> None:
        """Checks and stores a value, which may be given as text."""
        # "none" is no value before it is any text.
        for kind in sorted(self.kinds, key=lambda kind: kind is str):
            try:
                converted = _convert(value, kind)
                break
            except (KeyError, TypeError, ValueError):
                continue
        else:
            wanted = [
                _KINDS.get(k, "none" if k is types.NoneType else "a list like 100,10")
                for k in self.kinds
            ]
            raise UserError(
                f"{self.name}={value!r} is not valid: it must be {' or '.join(wanted)}."
            )

        rule = self.field.metadata["rule"]
        if isinstance(rule, Rule):
            if converted is not None and not rule.holds(converted):
                raise UserError(f"{self.name}={value} is not valid: it must be {rule.wording}.")
        elif rule is not None and converted not in rule:
            raise UserError(f"{self.name}={value!r} is not known. {did_you_mean(converted, rule)}")
        setattr(self.section, self.field.name, converted)


def settings(section: Section, prefix: str = "") -> Iterator[Setting]:
    """Every field below `section`."""
    for field in section.__dataclass_fields__.values():
        value = getattr(section, field.name)
        if "doc" in field.metadata:
            yield Setting(prefix + field.name, section, field)
        elif isinstance(value, typing.cast(type, field.type)):
            yield from settings(typing.cast(Section, value), f"{prefix}{field.name}.")
        else:
            raise UserError(
                f"{field.name}={value!r} is not valid: it is a section, so set its fields."
            )


def find(section: Section, name: str) -> Setting:
    """The field with that dotted name."""
    known = {setting.name: setting for setting in settings(section)}
    if name not in known:
        hint = did_you_mean(name, known, "`pdlm train --helpfull` lists the fields.")
        raise UserError(f"There is no config field {name}. {hint}")
    return known[name]


def _convert(value: Any, kind: Any) -> Any:
    """`value` as a `kind`, or an error if it is none."""
    text = value.strip().lower() if isinstance(value, str) else None
    if kind is types.NoneType and (value is None or text in ("none", "auto")):
        return None
    if kind is str:
        return os.fspath(value)
    if kind is bool:
        return value if isinstance(value, bool) else _WORDS[str(value).strip().lower()]
    if typing.get_origin(kind) is tuple:
        items = value if text is None else text.strip("()[]").rstrip(", ").split(",")
        return tuple(_convert(item, int) for item in items)
    number = numbers.Integral if kind is int else numbers.Real
    if kind in (int, float) and not isinstance(value, bool) and isinstance(value, (str, number)):
        return kind(value)
    raise TypeError(kind)
