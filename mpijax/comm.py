"""The public import path of communicators, and the rank and size of either kind.

``_runtime/communicator.py`` implements MPI's communicators, and ``_spmd/axes.py`` the mesh axes.
"""

from ._runtime.communicator import (
    Comm,
    CommLike,
    _world,  # noqa: F401 (pickles of the world communicator refer to mpijax.comm._world)
    local_rank,
    ranks_on_host,
    resolve,
    synchronize,
    world,
)
from ._spmd.axes import choose

__all__ = [
    "Comm",
    "CommLike",
    "local_rank",
    "rank",
    "ranks_on_host",
    "resolve",
    "size",
    "synchronize",
    "world",
]


def rank(*, comm: CommLike = None) -> int:
    """Returns the rank of this process, or of this shard.

    Args:
        comm: The communicator, or inside ``shard_map`` the names of mesh axes. The default is
            ``mpijax.world()``, even inside ``shard_map``.

    Returns:
        A Python integer from 0 to ``size() - 1``, which is a constant under ``jax.jit``. For
            mesh axes, it is the traced index of the shard.

    Communication:
        None.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.rank()
        0
    """
    return (world() if comm is None else choose(comm)).rank


def size(*, comm: CommLike = None) -> int:
    """Returns the number of ranks.

    Args:
        comm: The communicator, or inside ``shard_map`` the names of mesh axes. The default is
            ``mpijax.world()``, even inside ``shard_map``.

    Returns:
        A Python integer. The world has one rank if the program was started without a launcher.

    Communication:
        None.

    Examples:
        On two ranks:

        >>> mpijax.size()
        2
    """
    return (world() if comm is None else choose(comm)).size
