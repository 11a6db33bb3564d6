"""Typed settings: how a dataclass's fields are declared, named, parsed and checked."""

import contextlib
import dataclasses
import math
import numbers
import os
import typing
from collections.abc import Callable, Iterator, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple

from pdlm import limits, registry
from pdlm.errors import UserError, did_you_mean


class Rule(NamedTuple):
    """A condition on a value, and its description for messages."""

    holds: Callable[[Any], bool]
    wording: str


POSITIVE = Rule(lambda x: 0 < x < math.inf, "a finite number above 0")
NOT_NEGATIVE = Rule(lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
FINITE = Rule(math.isfinite, "a finite number")
RATE = Rule(lambda x: 0 <= x < 1, "at least 0 and below 1")


def between(least: int, most: int) -> Rule:
    """Returns the rule of a whole number that has a limit."""
    return Rule(lambda x: least <= x <= most, f"from {least} to {most:,}")


_BOOLEANS = {
    "true": True,
    "1": True,
    "yes": True,
    "false": False,
    "0": False,
    "no": False,
}
_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    NoneType: "none",
}


def require(name: str, value: object, rule: Rule) -> None:
    """Refuses an argument that breaks its rule."""
    if not rule.holds(value):
        raise UserError(f"{name}={value} is not valid: it must be {rule.wording}.")


class NotGiven(float):
    """A default that works as its number, and can be told from the same number that a user gave."""


@dataclasses.dataclass(frozen=True)
class Facts:
    """All that is known about a field, besides its type and its default."""

    doc: str  # one line, for `--helpfull`
    rule: Rule | Sequence[str] | None = None  # a condition, or the names that it takes
    _: dataclasses.KW_ONLY
    # When a run or a sweep continues: the field is "fixed", may "grow", or is "free" to change.
    # A free field cannot change the result, or changes it only through a stored checksum.
    on_resume: Literal["fixed", "grow", "free"] = "fixed"
    is_path: bool = False  # It may name a file, so that a label shows only its last part.
    is_size: bool = False  # A run's memory grows with it.
    is_inherited: bool = False  # The weights depend on it, so `init_from` decides it.
    can_be_auto: bool = False  # `None` means "decide for me", so "auto" may stand for it.
    is_compiled: bool = True  # False if runs that differ in it can share a compiled step.
    is_set_at_launch: bool = False  # The first launch decides `None`, and stores its choice.
    # Whether it has any effect, given its section. A sweep runs points once that differ in no more.
    has_effect: Callable[[Any], bool] = lambda section: True


def setting(default: Any, doc: str, rule: Rule | Sequence[str] | None = None, **facts: Any) -> Any:
    """Declares a field of a section. The arguments after `default` are those of `Facts`."""
    return dataclasses.field(default=default, metadata={"facts": Facts(doc, rule, **facts)})


def section(kind: type["Section"], *, is_optional: bool = False) -> Any:
    """Declares a section of a config. An optional one is read only by the kinds that ask for it."""
    return dataclasses.field(default_factory=kind, metadata={"is_optional": is_optional})


class Section:
    """A dataclass of settings, which refuses a misspelt one instead of growing it."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field[Any]]]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dataclass_fields__ and not hasattr(type(self), name):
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
    def default(self) -> Any:
        return self.field.default

    @property
    def facts(self) -> Facts:
        return self.field.metadata["facts"]

    @property
    def types(self) -> tuple[Any, ...]:
        """The types that the field takes."""
        declared = self.field.type
        return typing.get_args(declared) if isinstance(declared, UnionType) else (declared,)

    @property
    def choices(self) -> Sequence[str]:
        """The names that the field takes; none if it is not limited to names."""
        if self.name in registry.FIELDS:
            return registry.names(self.name)
        rule = self.facts.rule
        return () if rule is None or isinstance(rule, Rule) else rule

    @property
    def has_effect(self) -> bool:
        """Whether the field matters, given the other fields of its section."""
        return self.facts.has_effect(self.section)

    def assign(self, value: object) -> None:
        """Checks and stores a value, which may be given as text."""
        converted, rule = self._converted(value), self.facts.rule
        if self.name in registry.FIELDS:
            registry.find(self.name, converted)
        elif isinstance(rule, Rule):
            if converted is not None and not rule.holds(converted):
                raise UserError(f"{self.name}={value} is not valid: it must be {rule.wording}.")
        elif rule is not None and converted is not None and converted not in rule:
            raise UserError(f"{self.name}={value!r} is not known. {did_you_mean(converted, rule)}")
        if isinstance(converted, int) and converted > limits.WHOLE_NUMBER:
            raise UserError(
                f"{self.name}={value} is too large. Keep it within {limits.WHOLE_NUMBER:,}."
            )
        setattr(self.section, self.field.name, converted)

    def _converted(self, value: object) -> Any:
        if isinstance(value, NotGiven):
            return value
        if self.facts.can_be_auto and str(value).strip().lower() == "auto":
            return None
        # Text comes last, so that "none" means no value.
        for type_ in sorted(self.types, key=lambda type_: type_ is str):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                return _convert(value, type_)
        wanted = " or ".join(_TYPE_NAMES.get(type_, "a list like 100,10") for type_ in self.types)
        raise UserError(f"{self.name}={value!r} is not valid: it must be {wanted}.")


def settings(section: Section, prefix: str = "") -> Iterator[Setting]:
    """Yields every field of a section, and of the sections within it."""
    for field in section.__dataclass_fields__.values():
        value = getattr(section, field.name)
        if "facts" in field.metadata:
            yield Setting(prefix + field.name, section, field)
        elif isinstance(value, typing.cast(type, field.type)):
            yield from settings(typing.cast(Section, value), f"{prefix}{field.name}.")
        else:
            raise UserError(
                f"{field.name}={value!r} is not valid: it is a section, so set its fields."
            )


def find(section: Section, name: str) -> Setting:
    """Returns the field with that dotted name."""
    *parents, last = name.split(".")
    owner: Any = section
    for parent in parents:
        owner = getattr(owner, parent, None)
    field = owner.__dataclass_fields__.get(last) if isinstance(owner, Section) else None
    if field and "facts" in field.metadata:
        return Setting(name, owner, field)
    known = [setting.name for setting in settings(section)]
    hint = did_you_mean(name, known, "`pdlm train --helpfull` lists the fields.")
    raise UserError(f"There is no config field {name}. {hint}")


def _convert(value: Any, kind: Any) -> Any:
    """Returns `value` as that type. Raises `KeyError`, `TypeError` or `ValueError` if it cannot."""
    text = value.strip().lower() if isinstance(value, str) else None
    if kind is NoneType and (value is None or text == "none"):
        return None
    if kind is str:
        return os.fspath(value)
    if kind is bool:
        return value if isinstance(value, bool) else _BOOLEANS[str(value).strip().lower()]
    if typing.get_origin(kind) is tuple:
        items = value if text is None else text.strip("()[]").rstrip(", ").split(",")
        return tuple(_convert(item, int) for item in items)
    number = numbers.Integral if kind is int else numbers.Real
    if kind in (int, float) and not isinstance(value, bool) and isinstance(value, (str, number)):
        return kind(value)
    raise TypeError(kind)
