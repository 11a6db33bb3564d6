"""Whatever worked with a release's names, flags, fields and presets still does."""

import json

import pytest

import pdlm
from pdlm.presets import PRESETS
from tests.release.interface import INTERFACES, arguments_of, breaks, describe, values_of

RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(INTERFACES.glob("*.json"))}
every_release = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)


@every_release
def test_nothing_that_was_released_is_broken(released):
    found = breaks(released, describe())
    assert not found, "\n".join(found)


def is_taken(field, choice):
    # A choice need not go with every preset: ELMo, for one, needs a character encoder.
    for preset in PRESETS:
        try:
            return values_of(pdlm.load_config(preset, {field: choice}))[field] == choice
        except pdlm.UserError:
            continue
    return False


@every_release
def test_every_released_choice_is_taken(released):
    pairs = [(field, choice) for field, names in released["choices"].items() for choice in names]
    assert [pair for pair in pairs if not is_taken(*pair)] == []


@every_release
def test_every_released_field_is_a_flag(released, corpus, cli):
    fields = released["fields"] | {"data.source": corpus}
    status, _, err = cli("prepare", *(f"--config.{k}={v}" for k, v in fields.items()))
    assert status == 0, err


def old(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a, b=1, d=0, *, e=0, c=2: 0, None),
        (lambda a=0, b=1, c=2, *more, **options: 0, None),
        (lambda a, b=1: 0, "c is gone"),
        (lambda a, d=0, b=1, *, c=2: 0, "b is no longer positional argument 2"),
        (lambda a, *, b=1, c=2: 0, "b is no longer positional argument 2"),
        (lambda a, /, b=1, *, c=2: 0, "a can no longer be given by keyword"),
        (lambda a, b=1, *, c=3: 0, "c had the default 2, and has 3"),
        (lambda a, b, *, c=2: 0, "b had the default 1, and has none"),
        (lambda a, b=1, *, c=2, d: 0, "d is new and required"),
    ],
)
def test_a_signature_may_only_grow(new, problem):
    found = breaks({"names": {"f": arguments_of(old)}}, {"names": {"f": arguments_of(new)}})
    assert found == ([f"names: f: {problem}"] if problem else [])


TOP = {"top": ["int", 10]}


@pytest.mark.parametrize(
    ("section", "was", "now", "problem"),
    [
        ("names", "property", ["self"], "was property"),
        ("lists", ["kl", "beta"], ["kl", "new", "beta"], None),
        ("lists", ["kl", "beta"], ["beta", "kl"], "in this order"),
        ("lists", ["kl", "beta"], ["kl"], "must keep"),
        ("commands", TOP, TOP | {"new": ["str", None]}, None),
        ("commands", {"top": ["int", "required"]}, TOP, None),
        ("commands", TOP, TOP | {"new": ["str", "required"]}, "--new is new and required"),
        ("commands", TOP, {}, "--top is gone"),
        ("commands", TOP, {"top": ["int", 5]}, "--top was"),
        ("commands", TOP, {"top": ["str", 10]}, "--top was"),
        ("commands", TOP, {"top": ["int", "required"]}, "--top was"),
        ("fields", 35, 70, "was 35, and is 70"),
        ("presets", {"epochs": 2}, {"epochs": 3}, "epochs was 2, and is 3"),
        ("presets", {"epochs": 2}, {}, "epochs was 2, and is the default"),
        ("presets", {}, {"new": 1}, "new was the default, and is 1"),
    ],
)
def test_a_planted_change_is_named(section, was, now, problem):
    found = breaks({section: {"item": was}}, {section: {"item": now}})
    assert len(found) == (1 if problem else 0)
    assert all(line.startswith(f"{section}: item: ") and problem in line for line in found)


def test_a_study_may_gain_points_but_not_lose_one():
    def study(*points):
        return {"studies": {f"s, {i} of {len(points)}": x for i, x in enumerate(points, 1)}}

    assert breaks(study("a", "c"), study("a", "b", "c")) == []
    assert len(breaks(study("a", "c"), study("a", "b"))) == 1


def test_an_item_may_be_added_but_not_removed():
    fewer, more = {"fields": {"seed": 0}}, {"fields": {"seed": 0, "window": 35}}
    assert breaks(fewer, more) == []
    assert breaks(more, fewer) == ["fields: window is gone"]
