"""The ``profile`` context manager, which measures the time spent in mpijax calls."""

import contextlib
from collections.abc import Iterator

from ._runtime import queue
from ._runtime.profiler import Profile, ProfileRow, Recording
from .comm import CommLike, resolve
from .objects import allgather_pickled

__all__ = ["Profile", "ProfileRow", "profile"]


@contextlib.contextmanager
def profile(*, comm: CommLike = None) -> Iterator[Profile]:
    """Measures all mpijax calls in a ``with`` block, including the calls in compiled programs.

    All ranks must enter and leave the block together, outside of ``jit``. Afterwards, printing the
    profile shows the same table on every rank, with a row for each source line and function.

    Args:
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A context manager whose value is a ``Profile``. The profile is filled in when the block ends
        without an error.

    Communication:
        Collective and eager. Entering the block is a barrier. Leaving it waits for the queued
        programs, and then gathers every rank's counters on every rank.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> with mpijax.profile() as profile:
        ...     mpijax.barrier()
        >>> [(row.function, row.calls) for row in profile.rows]
        [('barrier', 1)]
    """
    comm, result = resolve(comm), Profile()
    comm._checked_barrier("profile()")
    recording = Recording(comm._members)
    try:
        yield result
    finally:
        try:
            queue.wait_for_all_programs()
        finally:
            local_record = recording.stop()
    result._fill(allgather_pickled("profile(at its end)", local_record, comm))
