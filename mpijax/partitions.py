"""Splits a number of items over the ranks."""

import dataclasses
from typing import Any

import jax

from ._platform import checks
from ._runtime.communicator import Comm, CommLike, resolve


def part_of(length: int, parts: int, index: int) -> slice:
    """Sizes differ by at most one, and the first parts are the longer ones."""
    size, longer = divmod(length, parts)
    return slice(*(i * size + min(i, longer) for i in (index, index + 1)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Partition:
    """Which of ``total`` items each rank of ``comm`` holds. It can be passed to a jitted function.

    One of the world can be pickled, and is then that of whichever rank loads it.
    """

    total: int
    comm: Comm

    @property
    def counts(self) -> tuple[int, ...]:
        """How many items each rank holds."""
        parts = (part_of(self.total, self.comm.size, rank) for rank in range(self.comm.size))
        return tuple(part.stop - part.start for part in parts)

    @property
    def start(self) -> int:
        """The global index of this rank's first item."""
        return self.slice.start

    @property
    def stop(self) -> int:
        """One past that of its last."""
        return self.slice.stop

    @property
    def slice(self) -> Any:
        """``slice(start, stop)``."""
        return part_of(self.total, self.comm.size, self.comm.rank)


def partition(n: int, *, comm: CommLike = None) -> Partition:
    """Gives each rank a run of ``n`` items, the first ranks one more if need be. Sends nothing."""
    return Partition(checks.within(n, "n", 0, 2**63), resolve(comm))
