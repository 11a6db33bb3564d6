"""Choosing a command, and turning its errors into one message and an exit status."""

import functools
import io
import os
import signal
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from pdlm import __version__
from pdlm.cli.commands import COMMANDS
from pdlm.errors import HostLost, UserError, did_you_mean
from pdlm.system import (
    Interrupted,
    checked_stdout,
    drop_unwritable,
    interrupting_signals,
    keep_freed_memory,
    say,
    time_box,
)

_CLOSED_PIPE = 141  # what a shell shows for a program that SIGPIPE ended


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the command that `arguments` name, and exits. They default to the program's."""
    keep_freed_memory()
    _handle_unraisable_errors()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    status, leaves_hosts_behind = 0, False
    try:
        with interrupting_signals(), checked_stdout(), time_box.counted_from_now():
            _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        say(f"Error: {error}")
        status, leaves_hosts_behind = 1, isinstance(error, HostLost)
    except KeyboardInterrupt as stop:
        say(str(stop) or "Interrupted.")
        status = 128 + getattr(stop, "signal_number", signal.SIGINT)
        leaves_hosts_behind = isinstance(stop, Interrupted) and _has_joined_hosts()
    except BrokenPipeError:  # The reader, such as `head`, has left.
        status = _CLOSED_PIPE
    drop_unwritable(sys.stdout)
    drop_unwritable(sys.stderr)
    if leaves_hosts_behind:
        os._exit(status)  # An orderly exit would wait minutes for the other processes.
    sys.exit(status)


def _has_joined_hosts() -> bool:
    # JAX is not imported for this, and a signal may have cut its import short.
    is_initialized = getattr(sys.modules.get("jax.distributed"), "is_initialized", None)
    return bool(is_initialized and is_initialized())


@functools.cache
def _handle_unraisable_errors() -> None:
    """Deals with two errors that arise where Python can only print them.

    The hook holds for the whole process, so only the command sets it, and never the library.
    """
    report = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        error = event.exc_value
        if isinstance(error, Interrupted):
            # The signal came during a garbage collection. Send it again once that is over.
            timer = threading.Timer(0.05, os.kill, (os.getpid(), error.signal_number))
            timer.daemon = True
            timer.start()
        elif str(error) != "Event loop is closed":
            # After one failure, Orbax's other reads and writes report to a loop that is gone.
            report(event)

    sys.unraisablehook = hook


def _dispatch(arguments: Sequence[str], group: str = "") -> None:
    """Runs a command whose name starts with `group`, such as "vectors "."""
    word, *rest = arguments or ["--help"]
    commands = {n.removeprefix(group): c for n, c in COMMANDS.items() if n.startswith(group)}
    if word in ("--help", "-h", "help"):
        print("pdlm: power divergences for language modelling.")
        print(f"\nUsage: pdlm {group}COMMAND [FLAGS]\n")
        for name, command in commands.items():
            print(f"  {name:<{max(map(len, commands)) + 2}}{command.summary}")
        print(f"\n`pdlm {group}COMMAND --help` lists a command's flags.")
    elif word == "--version":
        print(f"pdlm {__version__}")
    elif word in commands:
        commands[word].run(rest)
    elif any(name.startswith(f"{word} ") for name in commands):
        _dispatch(rest, f"{group}{word} ")
    else:
        raise UserError(f"There is no command {group + word!r}. {did_you_mean(word, commands)}")
