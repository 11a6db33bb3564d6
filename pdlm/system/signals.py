"""What SIGTERM and Ctrl-C do.

A command stops at once, except while it has steps that no checkpoint holds. The training loop
defers the signal for that time, saves, and then stops.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

# The signals that the running command has received, in case a library swallowed their exception.
_interruptions: list[int] = []


class Stopped(KeyboardInterrupt):
    """A signal stopped the work. The exit status is 128 plus its number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


class Interrupted(Stopped):
    """A signal stopped this process at once, without the agreement of any other."""

    def __init__(self, signal_number: int, message: str = "Interrupted.") -> None:
        super().__init__(message, signal_number)


@contextlib.contextmanager
def interrupting_signals() -> Iterator[None]:
    """Makes either signal end the block with `Stopped`, so that locks and scratch files go."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        _interruptions.append(number)
        raise Interrupted(number)

    try:
        with _handled_by(interrupt):
            yield
    except Exception as error:
        if _interruptions:  # Native code makes other errors of it, such as an `ImportError`.
            raise Interrupted(_interruptions[0]) from error
        raise
    else:
        if _interruptions:
            raise Interrupted(_interruptions[0])
    finally:
        _interruptions.clear()


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the signals. A second Ctrl-C interrupts at once."""
    received = list(_interruptions)

    def note(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise Interrupted(number)
        received.append(number)

    with _handled_by(note):
        yield received


@contextlib.contextmanager
def fatal_signals() -> Iterator[None]:
    """Lets either signal kill the process. It is for native code that may block for minutes.

    Python runs no handler until such code returns.
    """
    with _handled_by(signal.SIG_DFL):
        yield


@contextlib.contextmanager
def _handled_by(
    handler: Callable[[int, FrameType | None], None] | signal.Handlers,
) -> Iterator[None]:
    # Python lets only the main thread handle signals.
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)
