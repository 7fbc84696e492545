"""The public import path of communicators, the rank and size of either kind, and ``synchronize``.

``_runtime/communicator.py`` implements MPI's communicators, and ``_spmd/axes.py`` the mesh axes.
"""

from ._runtime import queue
from ._runtime.communicator import (
    Comm,
    CommLike,
    _world,  # noqa: F401 (pickles of the world communicator refer to mpijax.comm._world)
    local_rank,
    ranks_on_host,
    resolve,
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


def synchronize() -> None:
    """Waits until all mpijax calls that this process has dispatched have finished.

    JAX runs programs asynchronously, so a call may still be running after Python has moved on. Call
    this function before using mpi4py on a communicator that jitted code also uses, and before
    another thread takes over the communication.

    Raises:
        jax.errors.JaxRuntimeError: If the last dispatched call failed, or if a call failed on a GPU
            stream and the error has not been raised yet.

    Communication:
        None. This function is not a barrier.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> total = mpijax.allreduce(1)
        >>> mpijax.synchronize()
        >>> mpijax.world().mpi.allgather(int(total))
        [2, 2]
    """
    world()
    try:
        queue.track_sharded_programs()
        queue.wait_and_raise()
    finally:
        queue.release()
