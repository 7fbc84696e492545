"""The ``Comm`` class, the registry of live communicators, and the functions that query them.

A ``Comm`` either owns a private MPI communicator, or borrows an mpi4py communicator that the user
passed as ``comm=``. Each ``Comm`` is registered with the extension under an integer id. Compiled
programs hold that id rather than an MPI handle, so using a freed communicator raises an error.

The MPI communicator keeps its ``Comm`` alive through an MPI attribute. When the MPI communicator is
freed, the attribute's delete callback waits for queued programs and unregisters the ``Comm``.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, cast

import jax

from .. import _native
from .._jax.private import is_eager
from .._platform import call_sites, checks
from .._platform.hashing import stable_hash
from .._platform.mpi import MPI, handle
from .._platform.placement import Placement
from . import queue

T = TypeVar("T")


def under_watchdog(what: str, blocking: Callable[[], T]) -> T:
    """Runs a blocking mpi4py call, which the watchdog reports as ``what`` if it waits too long."""
    results = []
    _native.watch(what, call_sites.caller(), lambda: results.append(blocking()))
    return results[0]


def create_under_watchdog(what: str, create: Callable[[], T]) -> T:
    """Like ``under_watchdog``, for a call that creates MPI communicators, which may run out."""
    try:
        return under_watchdog(what, create)
    except MPI.Exception as error:
        advice = _native.communicator_advice()
        raise RuntimeError(f"mpijax: {what} failed. {advice} MPI's error was: {error}") from None


@jax.tree_util.register_static
class Comm:
    """A communicator: an ordered group of ranks that make collective calls together.

    All ranks of a communicator must make the same collective calls on it in the same order. Start
    from ``mpijax.world()`` and use ``split``, ``group`` or ``dup``, or wrap an mpi4py communicator
    with ``Comm(mpi4py_comm)``. Create and free communicators outside JAX transformations. A
    communicator lives until ``free`` is called or its ``with`` block ends.

    A ``Comm`` compares by identity, and can be passed to a jitted function as an ordinary or a
    static argument. Only ``mpijax.world()`` can be pickled.

    Args:
        mpi4py_comm: An mpi4py intracommunicator or a ``Comm``. The new communicator is a private
            duplicate, so its messages never mix with messages on the original.

    Attributes:
        rank: The index of this process in the communicator, from 0.
        size: The number of ranks.
        local_rank: The index of this process among the communicator's ranks on the same node.
        name: The name that error messages use for the communicator.
        mpi: The underlying mpi4py communicator. Call ``mpijax.synchronize()`` before using it.

    Communication:
        The constructor is collective over ``mpi4py_comm``: an ``MPI_Comm_dup`` and a barrier.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> with mpijax.Comm(mpijax.world().mpi) as comm:
        ...     print(comm.rank, comm.size)
        0 2
    """

    __module__ = "mpijax.comm"  # Pickles then name the public path.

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
        self._adopt(create_under_watchdog("Comm()", parent.Dup), None)

    def _register(self, mpi: MPI.Intracomm, is_borrowed: bool = False) -> Self:
        """Initializes this object for ``mpi`` and registers it, without any communication.

        The registration lasts until the MPI communicator is freed.
        """
        self.mpi, self.rank, self.size = mpi, mpi.rank, mpi.size
        group = mpi.Get_group()
        # The world rank of each rank, or MPI.UNDEFINED for a process outside mpijax.world().
        self._members = group.Translate_ranks(None, _world_group)
        group.Free()
        nodes = [-1 if m == MPI.UNDEFINED else placements[m].node for m in self._members]
        self.local_rank = nodes[: self.rank].count(nodes[self.rank])
        # Compiled programs carry this hash, and every call checks it. A cached program thus cannot
        # run on a communicator that has the same id but different ranks.
        self._layout = zlib.crc32(repr((self.rank, self._members)).encode())
        self._programs: dict[Any, Any] = {}  # This caches the compiled programs of eager calls.
        # The MPI communicator that carries collectives. recover() replaces it with a new duplicate.
        self._collectives = mpi
        # Whether a recovery has found that `mpi` holds stray messages of collectives.
        self._has_strays = False
        self._is_borrowed = is_borrowed
        identity = _new_identity(self._members, mpi.Get_name() if is_borrowed else None)
        self._id = _native.add_communicator(
            handle(mpi), self.rank, self._members, nodes, self._layout, identity, is_borrowed
        )
        self.name = "world" if self is _world else f"communicator {self._id}"
        self._handle = handle(mpi)
        _live[self._id] = self
        _by_handle[self._handle] = self
        mpi.Set_attr(_COMM_KEYVAL, self)
        return self

    def _adopt(self, mpi: MPI.Intracomm, name: str | None) -> Self:
        """Takes ownership of the newly created communicator ``mpi``. This method is collective."""
        mpi.Set_errhandler(MPI.ERRORS_RETURN)
        self._register(mpi)
        if name is not None:
            self.name = name
            _native.name_communicator(self._id, f"communicator {name!r}")
        self._checked_barrier("Comm()")
        return self

    def _release(self) -> None:
        """Waits for the queued programs, and then unregisters this communicator."""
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
        """Runs a barrier that checks that all ranks are in the call named ``what``.

        The barrier comes before blocking mpi4py collectives, so that a rank that makes a different
        call causes a mismatch error rather than a hang.
        """
        _wait_outside_trace(what)
        _native.checked_barrier(resolve(self)._id, what, call_sites.caller())

    def _split(self, what: str, color: int | None, key: int, name: str | None) -> Comm | None:
        if not isinstance(name, str | None):
            raise TypeError(f"mpijax: name must be a string or None, not {name!r}")
        self._checked_barrier(what)
        chosen = MPI.UNDEFINED if color is None else color
        mpi = create_under_watchdog(what, lambda: self._collectives.Split(chosen, key))
        return None if color is None else Comm.__new__(Comm)._adopt(MPI.Intracomm(mpi), name)

    def dup(self, name: str | None = None) -> Comm:
        """Creates a communicator with the same ranks in the same order, like ``MPI_Comm_dup``.

        Calls on the duplicate are never paired with calls on this communicator.

        Args:
            name: The name that error messages use for the new communicator.

        Returns:
            The new communicator.

        Communication:
            Collective: an ``MPI_Comm_split`` between two barriers.

        Examples:
            On two ranks, as rank 0 sees it:

            >>> with mpijax.world().dup("walkers") as walkers:
            ...     print(walkers.name, walkers.size)
            walkers 2
        """
        return cast(Comm, self._split("dup()", 0, self.rank, name))

    def split(self, color: int | None, key: int = 0, name: str | None = None) -> Comm | None:
        """Splits the ranks into one new communicator for each color, like ``MPI_Comm_split``.

        Args:
            color: A non-negative integer. Ranks that pass the same color join the same
                communicator. A rank that passes None joins no communicator.
            key: Orders the ranks within each new communicator. Ranks with equal keys keep their
                order.
            name: The name that error messages use for the new communicator.

        Returns:
            The communicator that this rank has joined, or None if ``color`` is None.

        Raises:
            ValueError: If ``color`` is negative, or ``color`` or ``key`` does not fit int32.

        Communication:
            Collective: an ``MPI_Comm_split`` between two barriers.

        Examples:
            On two ranks, as rank 0 sees it:

            >>> with mpijax.world().split(color=mpijax.rank() % 2) as half:
            ...     print(half.rank, half.size)
            0 1
        """
        if color is not None:
            color = checks.within(color, "color", 0, 2**31)
        return self._split("split()", color, checks.within(key, "key", -(2**31), 2**31), name)

    def group(self, ranks: Sequence[int], name: str | None = None) -> Comm | None:
        """Creates a communicator of the listed ranks.

        Args:
            ranks: Distinct ranks of this communicator. All ranks must pass the same list. Rank
                ``i`` of the new communicator is ``ranks[i]``.
            name: The name that error messages use for the new communicator.

        Returns:
            The new communicator on the listed ranks, and None on the other ranks.

        Raises:
            ValueError: If a rank is out of range or is listed twice.

        Communication:
            Collective over all ranks of this communicator, listed or not: an ``MPI_Comm_split``
            between two barriers.

        Examples:
            On two ranks, as rank 0 sees it:

            >>> with mpijax.world().group([1, 0]) as backwards:
            ...     print(backwards.rank, backwards.to_world(0), backwards.from_world(0))
            1 1 1
        """
        ranks = [checks.member(rank, "ranks", self.size) for rank in ranks]
        if len(set(ranks)) != len(ranks):
            raise ValueError(f"mpijax: ranks={ranks} names a rank twice")
        color, key = (0, ranks.index(self.rank)) if self.rank in ranks else (None, 0)
        return self._split(f"group({ranks})", color, key, name)

    @property
    def transport(self) -> str:
        """The transport that carries collectives on the host: "shm", "two-level" or "mpi"."""
        return _native.route(resolve(self)._id)

    def to_world(self, rank: int) -> int:
        """Translates a rank of this communicator to a rank of ``mpijax.world()``.

        Args:
            rank: A rank of this communicator.

        Returns:
            The world rank of the same process.

        Communication:
            None.
        """
        return self._members[checks.member(rank, "rank", self.size)]

    def from_world(self, rank: int) -> int | None:
        """Translates a rank of ``mpijax.world()`` to a rank of this communicator.

        Args:
            rank: A world rank.

        Returns:
            The rank of the same process in this communicator, or None if the process is not a
            member.

        Communication:
            None.
        """
        rank = checks.member(rank, "rank", _world.size)
        return self._members.index(rank) if rank in self._members else None

    def free(self) -> None:
        """Frees the communicator and its shared memory, after waiting for queued calls.

        Any later call on the communicator raises an error, also from a function that is already
        compiled. Freeing a communicator twice is harmless. The end of a ``with`` block calls this
        method.

        Raises:
            ValueError: If this communicator is ``mpijax.world()``.
            RuntimeError: If a request on the communicator has not been waited for, or if called
                under a JAX transformation.

        Communication:
            Collective, like ``MPI_Comm_free``.
        """
        if self is _world:
            raise ValueError("mpijax: the world communicator cannot be freed")
        if self._id not in _live:
            return
        _wait_outside_trace("free()")
        if pending := _native.outstanding_requests(self._id):
            raise RuntimeError(f"mpijax: wait for {pending[0]} before freeing its communicator")
        if self._has_strays or _native.needs_recovery(self._id):
            # The MPI communicator may hold stray messages, so it is leaked on purpose. If it were
            # freed, MPI would reuse its context and deliver the messages to a later communicator.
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
                "mpijax.world() can be pickled. Create other communicators again with split() or "
                "group() after loading."
            )
        # Pickle stores a returned string as a reference to the global mpijax.comm._world.
        return "_world"

    def __repr__(self) -> str:
        if not hasattr(self, "_id"):
            return "Comm(the world, before mpijax.init())"
        name = "" if self.name in ("world", f"communicator {self._id}") else f"{self.name!r}, "
        return f"Comm({name}id={self._id}, rank={self.rank}, size={self.size})"


if TYPE_CHECKING:
    CommLike: TypeAlias = Comm | MPI.Intracomm | str | tuple[str, ...] | jax.sharding.Mesh | None
else:  # Evaluating MPI.Intracomm would import mpi4py.MPI, which starts MPI.
    CommLike = Any


def _new_identity(members: list[int], borrowed_name: str | None) -> int:
    """Returns a 64-bit number that identifies a new communicator on all its ranks.

    The number is a hash of the members and of how many such communicators this rank has created. It
    needs no communication, because the members create their communicators in the same order. They
    may borrow communicators in any order, so those are told apart later; see csrc/health/desync.h.
    """
    kind = repr((members, borrowed_name))
    if borrowed_name is None:
        _creation_counts[kind] += 1
    return stable_hash(f"{kind} {_creation_counts[kind]}")


def _wait_outside_trace(what: str) -> None:
    check_eager(what)
    queue.wait_for_all_programs()


def check_eager(what: str) -> None:
    """Raises if the call named ``what`` is made under a JAX transformation."""
    if not is_eager():
        raise RuntimeError(
            f"mpijax: {what} cannot run under a JAX transformation, because it would run during "
            "tracing, and ranks may trace at different times. Call it outside the transformed "
            "function, and pass its result in."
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
    """Returns the mpi4py intracommunicator of ``comm``, or raises if ``comm`` is not valid."""
    comm = comm.mpi if isinstance(comm, Comm) else comm
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError(
            "mpijax: comm is COMM_NULL: it has been freed, or this rank is not one of its members"
        )
    if isinstance(comm, str | tuple | list | jax.sharding.Mesh | jax.sharding.AbstractMesh):
        raise TypeError(
            "mpijax: comm must be an mpijax.Comm or an mpi4py intracommunicator here, not "
            f"{comm!r}. For a global array, leave comm out. Mesh axes are a communicator only "
            "inside shard_map or pmap, and not for messages, requests, ragged calls or objects; "
            "use shift, allgather or alltoall there."
        )
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(
            f"mpijax: comm must be an mpijax.Comm or an mpi4py intracommunicator, not {comm!r}"
        )
    return comm  # type: ignore[return-value]


def _borrow(comm: Any) -> Comm:
    """Returns the ``Comm`` that wraps a user's mpi4py communicator, without duplicating it.

    Only the first use of a communicator calls MPI. A queued program may be inside MPI on another
    thread, so under MPI_THREAD_SERIALIZED the first use waits for the queued programs.
    """
    if isinstance(comm, MPI.Comm) and (known := _by_handle.get(handle(comm))):
        return known
    if _serialized:
        queue.wait_for_all_programs()
    return Comm.__new__(Comm)._register(as_mpi4py(comm), is_borrowed=True)


def resolve(comm: CommLike) -> Comm:
    """Converts a ``comm=`` argument to a live ``Comm``. None stands for the world."""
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
    """Returns the communicator of all ranks, which is the default for every ``comm=`` argument.

    Returns:
        A private duplicate of ``MPI.COMM_WORLD``, or of the communicator that was passed to
        ``init``. Every call returns the same object.

    Raises:
        RuntimeError: If mpijax has not been started.

    Communication:
        None.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> world = mpijax.world()
        >>> world.rank, world.size
        (0, 2)
    """
    if not placements:
        _check_running()
    return _world


def local_rank(*, comm: CommLike = None) -> int:
    """Returns the index of this process among the ranks on its node.

    Args:
        comm: The communicator whose ranks are counted. The default is ``mpijax.world()``.

    Returns:
        A Python integer, which is 0 for the lowest rank on each node.

    Communication:
        None.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.local_rank()
        0
    """
    return (world() if comm is None else resolve(comm)).local_rank


def ranks_on_host() -> list[int]:
    """Returns the world ranks on this machine, ignoring the nodes that MPIJAX_NODES simulates."""
    host = placements[world().rank].host
    return [rank for rank, placement in enumerate(placements) if placement.host == host]


def open_world(mpi: MPI.Intracomm, side: MPI.Intracomm, everyone: list[Placement]) -> None:
    """Creates ``mpijax.world()`` from the results of ``placement.join_job``. This is collective."""
    global _world_group, _COMM_KEYVAL, _serialized, side_channel
    side_channel = side
    _serialized = MPI.Query_thread() < MPI.THREAD_MULTIPLE
    placements[:] = everyone
    _world_group = mpi.Get_group()
    # MPI deletes a communicator's attributes when the communicator is freed. The callback therefore
    # also runs when the user frees a borrowed communicator through mpi4py.
    _COMM_KEYVAL = MPI.Comm.Create_keyval(delete_fn=lambda _, __, wrapper: wrapper._release())
    _world._register(mpi)
    _native.checked_barrier(_world._id, "init()", call_sites.caller())


def is_open() -> bool:
    return bool(_live)


def within(comm: Comm) -> list[Comm]:
    """Returns the live communicators whose ranks all belong to ``comm``, including ``comm``."""
    members = set(comm._members)
    return [each for each in _live.values() if members.issuperset(each._members)]


def forget_all() -> None:
    """Empties the registry in a forked child, without freeing the parent's communicators."""
    _live.clear()
    _by_handle.clear()


def release_all() -> None:
    """Unregisters all communicators, before MPI is finalized."""
    for comm in list(_live.values()):
        comm._release()


placements: list[Placement] = []  # The index is the world rank.
_live: dict[int, Comm] = {}  # The key is the communicator's id.
_by_handle: dict[int, Comm] = {}  # The key is the MPI handle.
# The world object exists before start-up, so that a process that never starts MPI can unpickle it.
_world = Comm.__new__(Comm)
_serialized = False  # True if only one thread at a time may call MPI.
_creation_counts: collections.Counter[str] = collections.Counter()
# A second duplicate of the world, for the traffic that must still work after a failure.
side_channel: MPI.Intracomm
_world_group: MPI.Group
_COMM_KEYVAL: int
