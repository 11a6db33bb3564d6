"""How the command has its programs compiled and kept.

These settings hold for a whole process, so `pdlm.train` leaves them to its caller.
"""

import hashlib
import importlib.util
import os
import platform
import re
import warnings
from pathlib import Path

import jax

from pdlm import files

_CACHE_BYTES = 2**31
# Atomic sums and kernels picked by timing would make a resumed run differ. And the search among
# Triton kernels takes minutes for `ptb`.
_GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_enable_triton_gemm=false"


def make_gpus_repeatable() -> None:
    """Asks XLA for the same bits on every launch. Call it before the back end starts."""
    own = os.environ.get("XLA_FLAGS", "")
    if importlib.util.find_spec("jax_plugins") and _GPU_FLAGS not in own:
        os.environ["XLA_FLAGS"] = f"{_GPU_FLAGS} {own}".strip()  # The later flag wins.


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, unless the user has."""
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
