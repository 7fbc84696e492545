"""Where the time of a job's calls goes."""

import contextlib
from collections.abc import Iterator

from ._runtime import queue
from ._runtime.profiler import Profile, ProfileRow, Recording
from .comm import CommLike, resolve
from .objects import everyones

__all__ = ["Profile", "ProfileRow", "profile"]


@contextlib.contextmanager
def profile(*, comm: CommLike = None) -> Iterator[Profile]:
    """``with profile() as p:`` measures all calls in the block, compiled ones too.

    Collective and eager. Afterwards ``print(p)`` shows the same table on every rank.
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
            own = recording.stop()
    result._fill(everyones("profile(at its end)", own, comm))
