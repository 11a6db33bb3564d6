"""What a release's docs show still works, but for the breaks that the changelog names."""

import json

import pytest

from tests.release.interface import INTERFACES, breaks, describe, last_name, python_items
from tests.support import ROOT

LINES = (INTERFACES / "breaks.txt").read_text().splitlines()
DELIBERATE = {line for line in LINES if line and not line.startswith("#")}


def test_the_only_breaks_are_the_deliberate_ones():
    today = describe()
    found = set()
    for path in INTERFACES.glob("*.json"):
        found.update(breaks(json.loads(path.read_text()), today))
    assert found == DELIBERATE


def test_the_changelog_names_each_break():
    unnamed = [x for x in DELIBERATE if last_name(x) not in (ROOT / "CHANGELOG.md").read_text()]
    assert unnamed == []


@pytest.mark.parametrize(
    ("function", "broken"),
    [
        (lambda a, b=5, d=0, *, e=0, c=7: 0, []),
        (lambda a=0, b=1, c=2, *more, **options: 0, []),
        (lambda a, b=1: 0, ["f: c"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["f: b"]),
        (lambda a, *, b=1, c=2: 0, ["f: b"]),
        (lambda a, b, *, c=2: 0, ["f: b"]),
        (lambda a, b=1, *, c=2, d: 0, ["f: d"]),
    ],
)
def test_a_signature_may_grow_and_its_defaults_may_change(function, broken):
    released = python_items("f", lambda a, b=1, *, c=2: 0)
    assert breaks(released, python_items("f", function)) == broken


def test_a_lost_item_or_choice_is_a_break():
    released = {"pdlm train": ["--json"], "presets": ["tiny", "hour"]}
    assert breaks(released, {"presets": ["new", "tiny"]}) == ["pdlm train", "presets: hour"]
