"""Splits a range of items as evenly as possible over the ranks, without communicating."""

import dataclasses
from typing import Any

import jax

from ._platform import checks
from ._runtime.communicator import Comm, CommLike, resolve


def part_of(length: int, parts: int, index: int) -> slice:
    """Returns slice ``index`` of ``length`` items that are split into ``parts`` contiguous slices.

    The lengths of the slices differ by at most one, and the longer slices come first.
    """
    size, longer = divmod(length, parts)
    return slice(*(i * size + min(i, longer) for i in (index, index + 1)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Partition:
    """Describes which of ``total`` items each rank holds. ``partition`` creates it.

    Each rank holds a contiguous range, in rank order. A partition is a static pytree, so it can be
    an argument of a jitted function. A partition of the world can be pickled. After loading, it
    describes the rank that loaded it, in that rank's world.

    Attributes:
        total: The number of items on all ranks together.
        comm: The communicator over whose ranks the items are split.
    """

    total: int
    comm: Comm

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of items on each rank, in rank order."""
        parts = (part_of(self.total, self.comm.size, rank) for rank in range(self.comm.size))
        return tuple(part.stop - part.start for part in parts)

    @property
    def start(self) -> int:
        """The global index of this rank's first item."""
        return self.slice.start

    @property
    def stop(self) -> int:
        """The global index one past this rank's last item."""
        return self.slice.stop

    @property
    def slice(self) -> Any:
        """This rank's items as ``slice(start, stop)``, for indexing a global array."""
        return part_of(self.total, self.comm.size, self.comm.rank)


def partition(n: int, *, comm: CommLike = None) -> Partition:
    """Splits ``n`` items into one contiguous range per rank.

    If the number of ranks does not divide ``n``, the first ranks get one item more than the rest,
    as in ``np.array_split``.

    Args:
        n: The number of items on all ranks together.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A ``Partition``, which also serves as the ``counts`` of ``allgatherv`` and related
        functions.

    Communication:
        None.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> part = mpijax.partition(5)
        >>> part.counts
        (3, 2)
        >>> np.arange(5)[part.slice].tolist()  # rank 1 gets [3, 4]
        [0, 1, 2]
    """
    return Partition(checks.within(n, "n", 0, 2**63), resolve(comm))
