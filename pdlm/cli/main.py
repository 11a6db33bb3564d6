"""Choosing a command, and turning its errors into one message and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from pdlm import __version__
from pdlm.cli.commands import COMMANDS
from pdlm.errors import HostLost, UserError, did_you_mean
from pdlm.system import keep_freed_memory


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the command that `arguments`, by default the program's, name."""
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # whatever the locale
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr, flush=True)
        if isinstance(error, HostLost):
            os._exit(1)  # An orderly exit would wait minutes for the dead process.
        sys.exit(1)
    except KeyboardInterrupt as stop:
        print(str(stop) or "Interrupted.", file=sys.stderr)
        sys.exit(128 + getattr(stop, "signal_number", signal.SIGINT))
    except BrokenPipeError:
        # The reader, such as `head`, has left; Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    sys.exit(0)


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
