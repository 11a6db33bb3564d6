"""Tuning the C allocator, so that it keeps freed memory between steps but not between phases."""

import ctypes
import os
import platform

# The numbers of mallopt's parameters, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory for reuse. Call it before JAX starts.

    The setting holds for the whole process, so only pdlm's own programs make it.
    On CPU, XLA allocates a step's temporaries anew each time. By default glibc maps such
    large blocks afresh, and faulting their pages in takes up to a fifth of the step.
    """
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if _IS_GLIBC and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas cannot hold a block above 64 MiB.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Hands freed pages back, so that one phase's temporaries do not add to the next one's."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
