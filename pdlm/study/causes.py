"""Telling a point's own failure from trouble that any other run would meet too."""

import errno
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.system import Stopped, deferred_signals

# The errors of a full, read-only or failing disk. They are found by their text, since the library
# that writes checkpoints gives no error numbers.
_DISK_ERRORS = [
    os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)
]


def raise_machine_error(error: Exception, workdir: Path) -> None:
    """Stops the sweep if an error comes from a closed pipe or from the disk."""
    for cause in _chain(error):
        if isinstance(cause, BrokenPipeError):
            raise cause
        for text in _DISK_ERRORS:
            if text not in str(cause):
                continue
            if isinstance(error, UserError):
                raise error
            raise UserError(
                f"The sweep in {workdir} stopped on an error of the disk: {text}. Mend that, and "
                "run the same command to continue."
            ) from error


def raise_hidden_signal(error: BaseException) -> None:
    """Stops the sweep if a library has turned a signal into this error."""
    with deferred_signals() as signals:  # It starts with those that the command has received.
        for cause in _chain(error):
            if isinstance(cause, KeyboardInterrupt):
                signals.append(getattr(cause, "signal_number", signal.SIGINT))
    if signals:
        raise Stopped("Interrupted. Run the same command to continue.", signals[0]) from error


def raise_if_locked(run: RunFolder) -> None:
    """Stops the sweep if another process is training in a run's folder."""
    if run.path.is_dir():
        with run.lock():
            pass


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields an error, the one that it arose from, and so on."""
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        cause = cause.__cause__ or cause.__context__
