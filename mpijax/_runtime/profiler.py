"""Records where the calls' time goes, and joins the ranks' records in one table."""

import collections
import dataclasses
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _native

if TYPE_CHECKING:
    from .._platform.mpi import MPI

_TAG = 3  # on the side channel; recovery.py has the one below it

scopes: list[list[int]] = []  # the world ranks of each profile that is being taken


class ProfileRow(NamedTuple):
    """The calls of one public function from one source line.

    ``calls`` is the most that a rank made. ``bytes`` and the seconds spent ``moving`` data and
    ``waiting`` for others are means over the ranks that made any. ``slowest_rank`` is the world
    rank that was most often last, or None if nobody was waited for.
    """

    site: str
    function: str
    calls: int
    bytes: int
    moving: float
    waiting: float
    slowest_rank: int | None


# By (site, function): the sums under their names, and under each rank how often it was last.
Record = dict[tuple[str, str], collections.Counter[Any]]
_SUMS = ("calls", "bytes", "moving", "waiting")


def _so_far() -> Record:
    return {
        (t.site, t.function): collections.Counter(
            {name: getattr(t, name) for name in _SUMS} | t.last
        )
        for t in _native.profile_counters()
    }


class Recording:
    """All members must start it, and stop it, between the same two calls."""

    def __init__(self, members: list[int]) -> None:
        self._members, self._before, self._began = sorted(members), _so_far(), time.perf_counter()
        scopes.append(self._members)
        _native.set_profile_scopes(scopes)

    def stop(self) -> tuple[Record, float]:
        """What this rank has done since the start, and the seconds that have passed."""
        scopes.remove(self._members)
        _native.set_profile_scopes(scopes)
        added = {key: t - self._before.get(key, type(t)()) for key, t in _so_far().items()}
        return {key: t for key, t in added.items() if t}, time.perf_counter() - self._began


def _row(key: tuple[str, str], tallies: list[collections.Counter[Any]]) -> ProfileRow:
    total: collections.Counter[Any] = sum(tallies, collections.Counter())
    size, moving, waiting = (total[name] / len(tallies) for name in _SUMS[1:])
    slowest = max(
        (rank for rank in total if rank not in _SUMS), key=total.__getitem__, default=None
    )
    return ProfileRow(*key, max(t["calls"] for t in tallies), round(size), moving, waiting, slowest)


@dataclasses.dataclass(repr=False)
class Profile:
    """What ``profile`` gives. ``rows`` has a ``ProfileRow`` for each line, the costliest first."""

    rows: list[ProfileRow] = dataclasses.field(default_factory=list)
    ranks: int = 0
    seconds: float = 0.0

    def _fill(self, everyones: Sequence[tuple[Record, float]]) -> None:
        by_key = collections.defaultdict(list)
        for record, _ in everyones:
            for key, tally in record.items():
                by_key[key].append(tally)
        rows = [_row(*entry) for entry in by_key.items()]
        self.rows = sorted(rows, key=lambda row: -row.moving - row.waiting)
        self.ranks, self.seconds = len(everyones), max(seconds for _, seconds in everyones)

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
    """By messages rather than a collective, which could meet the call of a rank still at work."""
    everyones = [recording.stop()]
    if channel.rank != 0:
        _unfinished.append(channel.isend(everyones[0], 0, _TAG))
    elif not has_failed:
        for rank in range(1, channel.size):
            while not (message := channel.improbe(rank, _TAG)):
                time.sleep(0.01)
            everyones.append(message.recv())
        (profile := Profile())._fill(everyones)
        print(profile, file=sys.stderr)


_unfinished: list[Any] = []  # which MPI completes while the ranks wait for each other to end
