"""Keeping compiled programs between launches."""

import hashlib
import os
import platform
import re
import warnings
from pathlib import Path

import jax

from pdlm import files

_CACHE_BYTES = 2**31


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache for the whole process, so only our own programs call it."""
    if jax.config.jax_compilation_cache_dir:
        return
    # A cluster's nodes share a home, and code compiled for one processor can crash another.
    machine = hashlib.sha256(" ".join([platform.machine(), *processor_features()]).encode())
    folder = files.cache_folder() / "compiled" / machine.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if not os.access(folder, os.W_OK):
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # A full disk or a damaged entry costs a compilation, and nothing else.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


def processor_features() -> list[str]:
    """The CPU's instruction sets, where the system lists them."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text(encoding="utf-8") if cpuinfo.exists() else ""
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", text, re.MULTILINE)
    return found[1].split() if found else []
