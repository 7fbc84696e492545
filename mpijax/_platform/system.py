"""What the Python code needs from the operating system and that differs between systems.

The native counterpart is csrc/platform/system.h. The extension says which system it was built for,
so that a build with MPIJAX_POSIX=ON runs the code for macOS on Linux too.
"""

import os
import tempfile

from .. import _native
from . import cpu_quota

IS_LINUX = _native.uses_linux_interfaces()


def allowed_cores() -> set[int]:
    """Returns the numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if IS_LINUX else set(range(os.cpu_count() or 1))


def cpu_quotas() -> tuple[cpu_quota.Quota, ...]:
    """Returns the limits on this process's CPU time. Only Linux's cgroups have such limits."""
    return tuple(cpu_quota.quotas()) if IS_LINUX else ()


def shared_memory_folder() -> str:
    """Returns the default directory for the files that the ranks of a node map."""
    return "/dev/shm" if IS_LINUX else tempfile.gettempdir()
