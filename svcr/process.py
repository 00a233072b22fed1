"""Process-wide performance settings. The command line applies them; library functions leave that to the caller."""

import ctypes
import gc
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
YOUNG_GENERATION_SIZE = 100_000


def tune_process() -> None:
    """Configure OpenMP spin-waiting, the garbage collector and glibc malloc. Call this before importing torch."""
    # By default, torch's idle threads spin for so long that two processes on the same cores starve each other.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Importing torch creates so many long-lived objects that the default threshold spends a second traversing them.
    gc.set_threshold(YOUNG_GENERATION_SIZE)
    if platform.libc_ver()[0] == "glibc":
        # By default, malloc returns each training step's memory to the kernel, so the next step page-faults again.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)
