"""Splits a number of items over the ranks."""

import dataclasses
from typing import Any

import jax

from ._runtime import checks
from ._runtime.communicator import CommLike, resolve


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Partition:
    """Which of ``total`` items each rank holds. It can be passed to a jitted function."""

    total: int
    ranks: int
    rank: int

    def _edge(self, rank: int) -> int:
        each, extra = divmod(self.total, self.ranks)
        return rank * each + min(rank, extra)

    @property
    def counts(self) -> tuple[int, ...]:
        """How many items each rank holds."""
        return tuple(self._edge(rank + 1) - self._edge(rank) for rank in range(self.ranks))

    @property
    def start(self) -> int:
        """The global index of this rank's first item."""
        return self._edge(self.rank)

    @property
    def stop(self) -> int:
        """One past that of its last."""
        return self._edge(self.rank + 1)

    @property
    def slice(self) -> Any:
        """``slice(start, stop)``."""
        return slice(self.start, self.stop)


def partition(n: int, *, comm: CommLike = None) -> Partition:
    """Gives each rank a run of ``n`` items, the first ranks one more if need be. Sends nothing."""
    comm = resolve(comm)
    return Partition(checks.within(n, "n", 0, 2**63), comm.size, comm.rank)
