"""The limits on CPU time that Linux's control groups put on this process, as in a container."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Quota(NamedTuple):
    group: tuple[int, int]  # its folder's device and inode, which are the same in every container
    cores: float


def _cores(folder: Path) -> float | None:
    try:
        if (folder / "cpu.max").exists():
            quota, period = (folder / "cpu.max").read_text().split()
        else:  # version 1
            quota, period = ((folder / f"cpu.cfs_{n}_us").read_text() for n in ("quota", "period"))
        return int(quota) / int(period) if int(quota) > 0 else None
    except (OSError, ValueError):  # A quota of "max" is no number, and means no limit.
        return None


def quotas(root: Path = Path("/")) -> Iterator[Quota]:
    """Those of this process's own groups, and of the groups above them."""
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
