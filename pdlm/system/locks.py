"""Locks between processes and hosts, on any file system.

A lock has two parts. The first is a lease: a file that names its holder, who touches it every
few seconds. It works on every mount, and expires once it has been left untouched for a while.
The second is `flock`, where the mount has it. The system frees that the moment that its holder
dies, so a run that was killed on this host need not wait for its lease to expire.
"""

import contextlib
import enum
import math
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import filelock

from pdlm.errors import UserError
from pdlm.system.console import say

# Every process must use the same length. It is above the minute for which a network file system
# may serve a file's old time.
LEASE_SECONDS = 90.0
_RENEWAL_SECONDS = 3.0
_SILENT_SECONDS = 10.0  # A holder that has not renewed for so long may be dead.
_POLL_SECONDS = 0.05


class Claim(enum.Enum):
    """The outcome of an attempt to take a lock."""

    MINE = enum.auto()
    HELD = enum.auto()  # by a process that is known to live
    SILENT = enum.auto()  # by a process that has not been heard from yet


class Lock:
    """The lock at `path`, as one process sees it. Leaving a `with` releases it.

    A lease expires only while it is watched, so all attempts must use the same `Lock`.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lease_path = path, path.with_name(f"{path.name}.lease")
        self._flock = self._new_flock()
        self._lease = filelock.SoftFileLease(
            self._lease_path,
            lease_duration=LEASE_SECONDS,
            heartbeat_interval=_RENEWAL_SECONDS,
            blocking=False,
            thread_local=False,
        )
        # What this process has seen of another holder: the file's time, and when it looked.
        self._last_renewal: int | None = None
        self._looked_at = self._changed_at = self._heard_at = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()

    def try_acquire(self) -> Claim:
        """Takes the lock if it is free, without waiting."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._flock.acquire()
        except filelock.Timeout:
            return Claim.HELD
        except OSError:  # The mount has no flock. Any other cause will stop the lease too.
            pass
        try:
            if self._is_abandoned():
                self._lease.break_lock()
            with contextlib.suppress(filelock.Timeout):
                self._lease.acquire()
            if not self._lease.is_locked:  # It may just have cleared a dead holder's lease.
                self._lease.acquire()
        except filelock.Timeout:
            return self._watch_holder()
        finally:
            if not self._lease.is_locked:
                self._flock.release()
        return Claim.MINE

    def release(self) -> None:
        """Gives the lock back, if this process holds it."""
        try:
            self._lease.release()
        finally:
            self._flock.release()

    def is_leased(self) -> bool:
        """Returns whether a process has taken the lock and not given it back, dead or alive."""
        return self._lease_path.exists()

    def is_lost(self) -> bool:
        """Returns whether another process has taken over, as it may while this one is suspended."""
        holder = self._lease.owner
        return self._lease.is_locked and holder is not None and holder.token != self._lease.token

    def _new_flock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(
            self._path, blocking=False, thread_local=False, fallback_to_soft=False
        )

    def _is_abandoned(self) -> bool:
        """Returns whether the lease is dead in a way that `filelock` does not notice."""
        holder = self._lease.owner
        if holder is None:
            # A process that is killed as it takes a lease can leave the file empty.
            is_watched = self._last_renewal is not None and self._last_renewal == self._renewal()
            return is_watched and time.monotonic() - self._changed_at > LEASE_SECONDS
        # A holder on this host would have the flock too. Its process number proves less, since
        # that may belong to a container, or the folder may be a copy of a running one.
        is_from_here = holder.hostname.partition("?")[0] == socket.gethostname()
        return is_from_here and self._flock.is_locked and self._flock_excludes()

    def _flock_excludes(self) -> bool:
        """Returns whether the flock keeps a second holder out. Some mounts grant it to all."""
        try:
            with self._new_flock():
                return False
        except filelock.Timeout:
            return True

    def _renewal(self) -> int | None:
        with contextlib.suppress(OSError), self._lease_path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns  # Opening it makes NFS ask the server.
        return None

    def _watch_holder(self) -> Claim:
        """Returns `HELD` if the lease was lately seen to be renewed, and `SILENT` otherwise."""
        now, renewal = time.monotonic(), self._renewal()
        if renewal != self._last_renewal:
            self._changed_at = now
            # A change since a look long ago is no sign of life now.
            is_recent = now - self._looked_at < _SILENT_SECONDS
            if is_recent and None not in (renewal, self._last_renewal):
                self._heard_at = now
        self._last_renewal, self._looked_at = renewal, now
        return Claim.HELD if now - self._heard_at < _SILENT_SECONDS else Claim.SILENT


def exclusive(path: Path, if_taken: str) -> Lock:
    """Takes a lock now, to be held by a `with`. `if_taken` is the error if another has it."""
    lock = Lock(path)
    for claim in _attempts(lock, path):
        if claim is Claim.HELD:
            raise UserError(if_taken)
    return lock


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for a lock, and holds it for the block."""
    with Lock(path) as lock:
        for _ in _attempts(lock, path):
            pass
        yield


def _attempts(lock: Lock, path: Path) -> Iterator[Claim]:
    """Tries to take the lock until that succeeds, and yields the outcome of each failure."""
    heard_at, has_told = time.monotonic(), False
    while (claim := lock.try_acquire()) is not Claim.MINE:
        yield claim
        if claim is Claim.HELD:
            heard_at = time.monotonic()
        elif not has_told and time.monotonic() - heard_at > _SILENT_SECONDS:
            say(
                f"The process that locked {path.parent} seems to have died. Waiting up to "
                f"{LEASE_SECONDS:.0f} seconds for its lease to expire."
            )
            has_told = True
        time.sleep(_POLL_SECONDS)
