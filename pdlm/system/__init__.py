"""The process and the disk: files, console, signals, allocator, compile cache and devices.

Importing this package loads no JAX, so a command can tune the allocator first. The modules that
need JAX or Matplotlib load when they are asked for.
"""

from pdlm.system.allocator import keep_freed_memory, release_freed_memory
from pdlm.system.console import number, progress_bar, reserve_stdout, say
from pdlm.system.extras import library
from pdlm.system.files import to_json
from pdlm.system.plugins import load_plugins, plugin_flags
from pdlm.system.signals import Stopped, deferred_signals

__all__ = [
    "Stopped",
    "compilation",
    "deferred_signals",
    "drawing",
    "files",
    "keep_freed_memory",
    "library",
    "load_plugins",
    "memory",
    "number",
    "parallel",
    "plugin_flags",
    "progress_bar",
    "release_freed_memory",
    "reserve_stdout",
    "say",
    "to_json",
]
