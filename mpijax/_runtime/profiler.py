"""Measures where the time of mpijax calls goes, and merges the ranks' measurements in a table.

The extension keeps running totals for each source line. A profile is the difference between the
totals at its end and at its start.
"""

import collections
import ctypes
import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import _native
from .._platform.mpi import MPI

# The tag of the profile messages on the side channel. recovery.py uses tag 2.
_TAG = 3

# For each profile that is being recorded, the world ranks that take part.
scopes: list[list[int]] = []


class ProfileRow(NamedTuple):
    """The measurements of all calls to one public function from one source line.

    The means are taken over the ranks that made at least one such call.

    Attributes:
        site: The source line, as "file.py:line".
        function: The name of the public function.
        calls: The largest number of calls that any rank made.
        bytes: The mean over the ranks of the total bytes of these calls.
        moving: The mean over the ranks of the seconds spent moving data.
        waiting: The mean over the ranks of the seconds spent waiting for other ranks.
        slowest_rank: The world rank that most often arrived last, or None if no rank waited.
    """

    site: str
    function: str
    calls: int
    bytes: int
    moving: float
    waiting: float
    slowest_rank: int | None


ProfileRow.__module__ = "mpijax"  # Pickles then name the public path.


# One rank's measurements for each (site, function). A counter holds the totals under the names in
# _SUMS. Under each world rank, the counter holds how often that rank arrived last.
Record = dict[tuple[str, str], collections.Counter[Any]]
_SUMS = ("calls", "bytes", "moving", "waiting")


def _current_totals() -> Record:
    return {
        (t.site, t.function): collections.Counter(
            {name: getattr(t, name) for name in _SUMS} | t.last
        )
        for t in _native.profile_counters()
    }


class Recording:
    """A profile that is being recorded on this rank, from its construction until ``stop``.

    ``members`` are the world ranks that take part. All members must start the recording at the same
    point in their sequence of calls, and must stop it at the same point too.
    """

    def __init__(self, members: list[int]) -> None:
        self._members = sorted(members)
        self._before, self._began = _current_totals(), time.perf_counter()
        scopes.append(self._members)
        _native.set_profile_scopes(scopes)

    def stop(self) -> tuple[Record, float]:
        """Ends the recording, and returns this rank's measurements and the elapsed seconds."""
        scopes.remove(self._members)
        _native.set_profile_scopes(scopes)
        added = {key: t - self._before.get(key, type(t)()) for key, t in _current_totals().items()}
        return {key: t for key, t in added.items() if t}, time.perf_counter() - self._began


def _row(key: tuple[str, str], counters: list[collections.Counter[Any]]) -> ProfileRow:
    """Merges the counters of the ranks that made calls at one (site, function)."""
    total: collections.Counter[Any] = sum(counters, collections.Counter())
    size, moving, waiting = (total[name] / len(counters) for name in _SUMS[1:])
    slowest = max(
        (rank for rank in total if rank not in _SUMS), key=total.__getitem__, default=None
    )
    return ProfileRow(
        *key, max(t["calls"] for t in counters), round(size), moving, waiting, slowest
    )


@dataclasses.dataclass(repr=False)
class Profile:
    """The result of ``mpijax.profile``. Printing a profile shows a table.

    The profile is empty until its ``with`` block ends without an error. It is then the same on all
    ranks.

    Attributes:
        rows: A ``ProfileRow`` for each source line and function, the most time-consuming first.
        ranks: The number of ranks that were profiled.
        seconds: The longest time that any rank spent in the block.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> with mpijax.profile() as profile:
        ...     total = mpijax.allreduce(1)
        >>> profile.ranks, [(row.function, row.calls) for row in profile.rows]
        (2, [('allreduce', 1)])
    """

    __module__ = "mpijax"  # Pickles then name the public path.

    rows: list[ProfileRow] = dataclasses.field(default_factory=list)
    ranks: int = 0
    seconds: float = 0.0

    def _fill(self, by_rank: Sequence[tuple[Record, float]]) -> None:
        """Fills in the profile from each rank's result of ``Recording.stop``."""
        by_key = collections.defaultdict(list)
        for record, _ in by_rank:
            for key, counter in record.items():
                by_key[key].append(counter)
        rows = [_row(*entry) for entry in by_key.items()]
        self.rows = sorted(rows, key=lambda row: -row.moving - row.waiting)
        self.ranks, self.seconds = len(by_rank), max(seconds for _, seconds in by_rank)

    def __repr__(self) -> str:
        if not self.ranks:
            return "mpijax profile: it is filled in when its `with` block ends without an error"
        cells = [["line", "function", "calls", "bytes", "moving", "waiting", "most often last"]]
        for r in self.rows:
            last = "" if r.slowest_rank is None else f"rank {r.slowest_rank}"
            times = [f"{1e3 * seconds:,.2f} ms" for seconds in (r.moving, r.waiting)]
            cells.append([r.site, r.function, f"{r.calls:,}", f"{r.bytes:,}", *times, last])
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = [
            "  ".join(f"{cell:{'<<>>>><'[i]}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
            for row in cells
        ]
        title = f"mpijax profile of {self.ranks} rank(s) over {self.seconds:.3f} s, for each rank:"
        return "\n".join([title, *lines])


def report_at_exit(recording: Recording, channel: "MPI.Intracomm", has_failed: bool) -> None:
    """Sends the whole run's measurements to rank 0, which prints the profile unless it has failed.

    The measurements travel as point-to-point messages, because a collective could be paired with a
    different call of a rank that is still running.
    """
    by_rank = [recording.stop()]
    if channel.rank != 0:
        # MPI completes the send at the exit barrier, when Python has already freed its objects. An
        # extra reference, which is never released, keeps the buffer alive.
        pickled = MPI.pickle.dumps(by_rank[0])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pickled))
        channel.Isend(pickled, 0, _TAG).Free()
    elif not has_failed:
        for rank in range(1, channel.size):
            while not (message := channel.improbe(rank, _TAG)):
                _native.poll_remote_status()  # The awaited rank may be waiting for this rank.
                time.sleep(0.01)
            by_rank.append(message.recv())
        (profile := Profile())._fill(by_rank)
        print(profile, file=sys.stderr)
