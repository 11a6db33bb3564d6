"""Which worker runs which point. A worker claims a point by taking that point's lock."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from pdlm.system import Claim, Lock

__all__ = ["Claim", "Claims"]


class Claims:
    """The claims of one sweep, as one worker sees them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: dict[str, Lock] = {}  # kept, since each times the silence of its holder

    def is_open(self, name: str) -> bool:
        """Returns whether the point is running, or its worker was killed while it ran."""
        return self._lock(name).is_leased()

    @contextlib.contextmanager
    def take(self, name: str) -> Iterator[Claim]:
        """Tries to claim the point. If it yields `MINE`, it holds the point for the block."""
        with self._lock(name) as lock:
            yield lock.try_acquire()

    def lock_path(self, name: str) -> Path:
        """Returns the lock that a point's worker holds."""
        return self._folder / name / "lock"

    def _lock(self, name: str) -> Lock:
        if name not in self._locks:
            self._locks[name] = Lock(self.lock_path(name))
        return self._locks[name]
