"""Which worker runs which point.

A claim is a file lock, which the system frees the moment that its holder dies. Some
clusters' locks do not reach other nodes, so it is also a file that names the host and
is touched while the run lasts. Another host takes over once that file has gone silent.
"""

import contextlib
import enum
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

_BEAT_SECONDS = 10.0
_EXPIRY_SECONDS = 180.0  # above the minute for which NFS may serve a file's old time
_RELEASED = 0  # the modification time of a claim that was given back


class Claim(enum.Enum):
    MINE = enum.auto()
    HELD = enum.auto()  # by a worker that is known to live
    SILENT = enum.auto()  # by a worker on another host, not heard from yet


class Claims:
    """The claims of one sweep, as one worker sees them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._host = folder, socket.gethostname()
        self._first_heard: dict[Path, float] = {}

    def is_open(self, name: str) -> bool:
        """Whether the point was claimed and not given back: it runs, or its worker was killed."""
        last = self._last(name)
        return last is not None and last.stat().st_mtime != _RELEASED

    @contextlib.contextmanager
    def take(self, name: str) -> Iterator[Claim]:
        """Holds the point for the block, if the claim is `MINE`."""
        (self._folder / name).mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self._folder / name / "lock", blocking=False))
            except filelock.Timeout:
                claim = Claim.HELD
            else:
                claim = self._succeed(name, stack)
            yield claim

    def _succeed(self, name: str, stack: contextlib.ExitStack) -> Claim:
        last = self._last(name)
        # A claim from this host is dead, or its lock would have stopped us.
        if last and last.read_text(encoding="utf-8", errors="replace") != self._host:
            heard, clock = last.stat().st_mtime, last.with_name("clock")
            clock.touch()  # The file server's time, since hosts' clocks differ.
            if clock.stat().st_mtime - heard < _EXPIRY_SECONDS:
                beats = heard != self._first_heard.setdefault(last, heard)
                return Claim.HELD if beats else Claim.SILENT
        # Claims are numbered and never deleted, so only one worker can follow each.
        mine = self._folder / name / str(int(last.name) + 1 if last else 0)
        try:
            with mine.open("x", encoding="utf-8") as file:
                file.write(self._host)
        except FileExistsError:
            return Claim.SILENT
        stack.enter_context(_beating(mine))
        return Claim.MINE

    def _last(self, name: str) -> Path | None:
        numbered = [path for path in (self._folder / name).glob("*") if path.name.isdecimal()]
        return max(numbered, key=lambda path: int(path.name), default=None)


@contextlib.contextmanager
def _beating(claim: Path) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(claim)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        with contextlib.suppress(OSError):
            os.utime(claim, (_RELEASED, _RELEASED))
