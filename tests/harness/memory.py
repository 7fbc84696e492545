"""Measures leaks to the byte, which resident memory cannot."""

import ctypes
import gc
import statistics
import sys


class _MallocInfo(ctypes.Structure):
    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


_mallinfo2 = ctypes.CFUNCTYPE(_MallocInfo)(("mallinfo2", ctypes.CDLL(None)))

# Python's small objects bypass malloc, and are only counted. Each is taken to be this large.
_OBJECT_BYTES = 100
MOST_BYTES_PER_CALL = 25


def bytes_in_use():
    gc.collect()
    info = _mallinfo2()
    return info.uordblks + info.hblkhd + _OBJECT_BYTES * sys.getallocatedblocks()


def growth_per_call(run, calls, windows=5):
    """``run(n)`` makes n calls. A leak shows in every window, and a pool's growth in few."""
    each, levels = calls // windows, [bytes_in_use()]
    for _ in range(windows):
        run(each)
        levels.append(bytes_in_use())
    return statistics.median(b - a for a, b in zip(levels, levels[1:], strict=False)) / each
