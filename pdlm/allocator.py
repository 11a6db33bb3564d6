"""Making the C allocator keep the memory that each step frees and asks for again."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Tunes glibc for the whole process, so only our own programs call it, before JAX starts.

    On CPU, XLA allocates a step's temporaries anew each time. By default glibc maps such
    large blocks afresh, and faulting their pages in takes up to a fifth of the step.
    """
    chosen = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not chosen:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Other threads' arenas cannot hold a block above 64 MiB.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
