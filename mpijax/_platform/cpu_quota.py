"""Reads the limits on CPU time that Linux's control groups (cgroups) put on this process.

A container may see all cores of its host and yet be allowed the CPU time of only a few.
placement.py uses the limits to decide whether the ranks are oversubscribed.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Quota(NamedTuple):
    """The limit of one cgroup, which all processes in that cgroup share."""

    # The device and inode of the cgroup's folder. Unlike the path, these numbers identify the
    # cgroup in every container.
    group: tuple[int, int]
    cores: float


def _cores(folder: Path) -> float | None:
    """Returns the limit of the cgroup at ``folder`` as a number of cores, or None if unlimited."""
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:  # Version 1 of cgroups keeps the two numbers in separate files.
            quota, period = ((folder / f"cpu.cfs_{n}_us").read_text() for n in ("quota", "period"))
        return int(quota) / int(period) if int(quota) > 0 else None
    except (OSError, ValueError):  # int() rejects the quota "max", which means no limit.
        return None


def quotas(root: Path = Path("/")) -> Iterator[Quota]:
    """Yields the limits of this process's cgroups and of their ancestors.

    ``root`` is the root of the file system, which tests replace.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers == "" or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
                if cores := _cores(folder):
                    yield Quota((folder.stat().st_dev, folder.stat().st_ino), cores)
