"""Claims between hosts whose file locks do not reach each other."""

import contextlib
import os
import time

import pytest

from pdlm.study import claims
from pdlm.study.claims import Claim, Claims


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(claims.filelock, "FileLock", lambda *a, **k: contextlib.nullcontext())

    def named(name):
        monkeypatch.setattr(claims.socket, "gethostname", lambda: name)
        return Claims(tmp_path)

    return named


def look(worker):
    with worker.take("point") as claim:
        return claim


def test_a_lock_keeps_out_workers_of_the_same_host(tmp_path):
    with Claims(tmp_path).take("point") as first:
        assert (first, look(Claims(tmp_path))) == (Claim.MINE, Claim.HELD)
    assert look(Claims(tmp_path)) is Claim.MINE


def test_a_claim_that_beats_is_held_until_it_is_given_back(host, monkeypatch):
    monkeypatch.setattr(claims, "_BEAT_SECONDS", 0.01)
    ours, theirs = host("a"), host("b")
    with theirs.take("point"):
        assert look(ours) is Claim.SILENT
        deadline = time.monotonic() + 30
        while (claim := look(ours)) is Claim.SILENT and time.monotonic() < deadline:
            time.sleep(0.01)
        assert claim is Claim.HELD and ours.is_open("point")
    assert not ours.is_open("point") and look(ours) is Claim.MINE


@pytest.mark.parametrize(
    ("owner", "age", "expected"),
    [("b", 100, Claim.SILENT), ("b", 200, Claim.MINE), ("a", 0, Claim.MINE)],
)
def test_a_killed_workers_claim_expires(host, tmp_path, owner, age, expected):
    (tmp_path / "point").mkdir()
    (tmp_path / "point" / "0").write_text(owner)
    os.utime(tmp_path / "point" / "0", (time.time() - age,) * 2)
    assert look(host("a")) is expected


def test_only_one_of_two_hosts_follows_an_expired_claim(host, monkeypatch):
    ours, theirs = host("a"), host("b")
    look(host("c"))
    seen = ours._last("point")
    monkeypatch.setattr(ours, "_last", lambda name: seen)  # It looked just before `theirs` did.
    with theirs.take("point") as claim:
        assert (claim, look(ours)) == (Claim.MINE, Claim.SILENT)
