"""Communicators."""

from __future__ import annotations

import collections
import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

import jax

from .. import _native
from .._jax.private import is_eager
from .._platform import call_sites, checks, cuda
from .._platform.mpi import MPI, handle
from .._platform.placement import Placement
from .._platform.settings import SETTINGS, config
from . import queue

T = TypeVar("T")


def under_watchdog(what: str, blocking: Callable[[], T]) -> T:
    """Runs a blocking mpi4py call under the watchdog."""
    results = []
    _native.watch(what, call_sites.caller(), lambda: results.append(blocking()))
    return results[0]


@jax.tree_util.register_static
class Comm:
    """A group of ranks that communicate.

    ``Comm(mpi4py_comm)`` is collective, and makes a private duplicate. A ``Comm`` compares by
    identity, and can be passed to a jitted function as an ordinary or a static argument.

    Attributes:
        rank: This process's number in the group.
        size: The number of ranks.
        local_rank: This process's number among the group's ranks on its node.
        name: What messages call it.
        mpi: The mpi4py communicator. Call ``mpijax.synchronize()`` before using it.
    """

    __module__ = "mpijax.comm"  # the path that pickles hold

    rank: int
    size: int
    local_rank: int
    name: str
    mpi: MPI.Intracomm
    _id: int
    _is_recoverable = True

    def __init__(self, mpi4py_comm: MPI.Intracomm | Comm) -> None:
        _check_running()
        _wait_outside_trace("Comm()")
        parent = as_mpi4py(mpi4py_comm)
        if known := _by_handle.get(handle(parent)):
            parent = known._collectives
        self._adopt(under_watchdog("Comm()", parent.Dup), None)

    def _register(self, mpi: MPI.Intracomm, is_borrowed: bool = False) -> Self:
        """Communicates nothing. The entry lasts as long as the MPI communicator."""
        self.mpi, self.rank, self.size = mpi, mpi.rank, mpi.size
        group = mpi.Get_group()
        self._members = group.Translate_ranks(None, _world_group)
        group.Free()
        nodes = [-1 if m == MPI.UNDEFINED else placements[m].node for m in self._members]
        self.local_rank = nodes[: self.rank].count(nodes[self.rank])
        self._layout = zlib.crc32(repr((self.rank, self._members)).encode())
        self._programs: dict[Any, Any] = {}  # compiled eager calls
        self._collectives = mpi  # until a recovery replaces it
        self._is_borrowed = is_borrowed
        self._identity = _next_identity(self._members, mpi.Get_name() if is_borrowed else None)
        self._id = _native.add_communicator(
            handle(mpi), self.rank, self._members, nodes, self._layout, self._identity
        )
        self.name = "world" if self is _world else f"communicator {self._id}"
        self._handle = handle(mpi)
        _live[self._id] = self
        _by_handle[self._handle] = self
        mpi.Set_attr(_WRAPPER, self)
        return self

    def _adopt(self, mpi: MPI.Intracomm, name: str | None) -> Self:
        mpi.Set_errhandler(MPI.ERRORS_RETURN)
        self._register(mpi)
        if name is not None:
            self.name = name
            _native.name_communicator(self._id, f"communicator {name!r}")
        self._checked_barrier("Comm()")
        return self

    def _release(self) -> None:
        if self._id in _live:
            queue.wait_for_all_programs()
            del _live[self._id], _by_handle[self._handle]
            self._programs.clear()
            may_free = self._was_recovered() and not _native.needs_recovery(self._id)
            _native.remove_communicator(self._id)
            if may_free:
                self._collectives.Free()

    def _was_recovered(self) -> bool:
        return self._collectives is not self.mpi

    def _checked_barrier(self, what: str) -> None:
        """A barrier, so that a rank that does something else is a mismatch rather than a hang."""
        _wait_outside_trace(what)
        _native.checked_barrier(resolve(self)._id, what, call_sites.caller())

    def _split(self, what: str, color: int | None, key: int, name: str | None) -> Comm | None:
        if not isinstance(name, str | None):
            raise TypeError(f"mpijax: name must be a string or None, not {name!r}")
        self._checked_barrier(what)
        chosen = MPI.UNDEFINED if color is None else color
        mpi = under_watchdog(what, lambda: self._collectives.Split(chosen, key))
        return None if color is None else Comm.__new__(Comm)._adopt(MPI.Intracomm(mpi), name)

    def dup(self, name: str | None = None) -> Comm:
        """Collective. The same ranks, in a communicator whose calls never meet this one's."""
        return cast(Comm, self._split("dup()", 0, self.rank, name))

    def split(self, color: int | None, key: int = 0, name: str | None = None) -> Comm | None:
        """Collective. Groups the ranks of equal ``color``, ordered by ``key`` and then by rank.

        A rank whose ``color`` is None joins no group, and gets None.
        """
        if color is not None:
            color = checks.within(color, "color", 0, 2**31)
        return self._split("split()", color, checks.within(key, "key", -(2**31), 2**31), name)

    def group(self, ranks: Sequence[int], name: str | None = None) -> Comm | None:
        """Collective, with the same ``ranks`` everywhere. New rank i is ``ranks[i]``.

        The other ranks get None.
        """
        ranks = [checks.member(rank, "ranks", self.size) for rank in ranks]
        if len(set(ranks)) != len(ranks):
            raise ValueError(f"mpijax: ranks={ranks} names a rank twice")
        color, key = (0, ranks.index(self.rank)) if self.rank in ranks else (None, 0)
        return self._split(f"group({ranks})", color, key, name)

    @property
    def transport(self) -> str:
        """What carries the collectives on the host: "shm", "two-level" or "mpi"."""
        return _native.route(resolve(self)._id)

    def to_world(self, rank: int) -> int:
        """The world rank of this communicator's ``rank``."""
        return self._members[checks.member(rank, "rank", self.size)]

    def from_world(self, rank: int) -> int | None:
        """This communicator's rank for the world's ``rank``, or None if that is no member."""
        rank = checks.member(rank, "rank", _world.size)
        return self._members.index(rank) if rank in self._members else None

    def free(self) -> None:
        """Collective. Releases the communicator and its shared memory. Later use is an error."""
        if self is _world:
            raise ValueError("mpijax: the world communicator cannot be freed")
        if self._id not in _live:
            return
        _wait_outside_trace("free()")
        if pending := _native.outstanding_requests(self._id):
            raise RuntimeError(f"mpijax: wait for {pending[0]} before freeing its communicator")
        if self._was_recovered() or _native.needs_recovery(self._id):
            # MPI would reuse its context, and give a later communicator the messages left there.
            self._release()
            self.mpi = MPI.Intracomm(MPI.COMM_NULL)
        else:
            self.mpi.Free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> str:
        if self is not _world:
            raise TypeError(
                f"mpijax: {self!r} cannot be pickled, since its ranks must make it together. Only "
                "mpijax.world() can; make this one again with split() or group() after loading."
            )
        return "_world"

    def __repr__(self) -> str:
        if not hasattr(self, "_id"):
            return "Comm(the world, before mpijax.init())"
        name = "" if self.name in ("world", f"communicator {self._id}") else f"{self.name!r}, "
        return f"Comm({name}id={self._id}, rank={self.rank}, size={self.size})"


if TYPE_CHECKING:
    CommLike: TypeAlias = Comm | MPI.Intracomm | None
else:  # naming mpi4py's class would start MPI
    CommLike = Any


def _next_identity(members: list[int], borrowed_name: str | None) -> int:
    """The same on all members, who make their communicators in the same order."""
    kind = repr((members, borrowed_name))
    _made[kind] += 1
    digest = hashlib.blake2b(f"{kind} {_made[kind]}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _wait_outside_trace(what: str) -> None:
    check_eager(what)
    queue.wait_for_all_programs()


def check_eager(what: str) -> None:
    if not is_eager():
        raise RuntimeError(
            f"mpijax: {what} cannot run under a JAX transformation, which one rank may trace "
            "alone. Call it outside, and pass its result in."
        )


def _check_running() -> None:
    queue.check_open()
    if not _live:
        raise RuntimeError(
            "mpijax has not been started in this process; call mpijax.init() first. The import "
            "does not do that with MPIJAX_AUTO_INIT=0, with mpi4py.rc.initialize = False, or in a "
            "rank's worker process, which cannot communicate."
        )


def as_mpi4py(comm: Any) -> MPI.Intracomm:
    comm = comm.mpi if isinstance(comm, Comm) else comm
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError("mpijax: comm is COMM_NULL: it has been freed, or this rank is no member")
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(
            f"mpijax: comm must be an mpijax.Comm or an mpi4py intracommunicator, not {comm!r}"
        )
    return comm  # type: ignore[return-value]


def _borrow(comm: Any) -> Comm:
    """Calls MPI only the first time, since a queued call may be inside it on another thread."""
    if isinstance(comm, MPI.Comm) and (known := _by_handle.get(handle(comm))):
        return known
    if _serialized:
        queue.wait_for_all_programs()
    return Comm.__new__(Comm)._register(as_mpi4py(comm), is_borrowed=True)


def resolve(comm: CommLike) -> Comm:
    """The live communicator that a ``comm=`` argument stands for."""
    if not _live:
        _check_running()
    if comm is None:
        return _world
    if not isinstance(comm, Comm):
        return _borrow(comm)
    if comm._id not in _live:
        raise ValueError(f"mpijax: comm is {comm.name}, which has been freed")
    return comm


def world() -> Comm:
    """All ranks: a private duplicate of ``MPI.COMM_WORLD``, or of what ``init`` was given."""
    if not placements:
        _check_running()
    return _world


def rank(*, comm: CommLike = None) -> int:
    """The rank of this process, from 0."""
    return (world() if comm is None else resolve(comm)).rank


def size(*, comm: CommLike = None) -> int:
    """The number of ranks, which is 1 without a launcher."""
    return (world() if comm is None else resolve(comm)).size


def local_rank(*, comm: CommLike = None) -> int:
    """The rank of this process among those on its node."""
    return (world() if comm is None else resolve(comm)).local_rank


def ranks_on_host() -> list[int]:
    """The world ranks on this machine, whatever nodes are being simulated."""
    host = placements[world().rank].host
    return [rank for rank, placement in enumerate(placements) if placement.host == host]


def synchronize() -> None:
    """Waits until all calls that this process has queued are done. It is not a barrier.

    Call it before using mpi4py on a communicator that jitted code also uses, and before another
    thread takes over the communication.
    """
    world()
    try:
        queue.track_sharded_programs()
        queue.wait_and_raise()
    finally:
        queue.release()


def change_setting(name: str, value: Any) -> None:
    agree, what = SETTINGS[name].agree, f"config.{name} = ..."
    if not agree:
        queue.wait_for_all_programs()
        config._store(name, value)
        return
    _world._checked_barrier(what)
    config._store(name, agree(under_watchdog(what, lambda: _world._collectives.allgather(value))))
    _native.forget_routes()
    if name == "strict" or (cuda.job.has_nccl and name in ("gpu_transport", "check")):
        # These change which calls a program is compiled to.
        jax.clear_caches()
    _world._checked_barrier(what)


def root_in(comm: CommLike, root: Any) -> int:
    return checks.member(root, "root", resolve(comm).size)


def open_world(mpi: MPI.Intracomm, side: MPI.Intracomm, everyone: list[Placement]) -> None:
    global _world_group, _WRAPPER, _serialized, side_channel
    side_channel = side
    _serialized = MPI.Query_thread() < MPI.THREAD_MULTIPLE
    placements[:] = everyone
    _world_group = mpi.Get_group()
    # MPI deletes a communicator's attributes when it is freed, whoever frees it.
    _WRAPPER = MPI.Comm.Create_keyval(delete_fn=lambda _, __, wrapper: wrapper._release())
    _world._register(mpi)
    _native.checked_barrier(_world._id, "init()", call_sites.caller())


def is_open() -> bool:
    return bool(_live)


def within(comm: Comm) -> list[Comm]:
    """The live communicators that have no other ranks than ``comm``, which is one of them."""
    members = set(comm._members)
    return [each for each in _live.values() if members.issuperset(each._members)]


def forget_all() -> None:
    """For a forked child, which must leave them to its parent."""
    _live.clear()
    _by_handle.clear()


def release_all() -> None:
    for comm in list(_live.values()):
        comm._release()


placements: list[Placement] = []  # by world rank
_live: dict[int, Comm] = {}
_by_handle: dict[int, Comm] = {}
_world = Comm.__new__(Comm)  # it exists before start-up, so that any process can unpickle it
_serialized = False
_made: collections.Counter[str] = collections.Counter()
side_channel: MPI.Intracomm  # the world's ranks, for what must work after a failure
_world_group: MPI.Group
_WRAPPER: int
