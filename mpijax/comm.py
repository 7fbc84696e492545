"""Communicators."""

import atexit
import ctypes
import zlib
from typing import Any, TypeAlias

import jax

from . import _native
from ._core import queue, runtime
from ._core.mpi import MPI


@jax.tree_util.register_static
class Comm:
    """A group of ranks that communicate.

    A ``Comm`` can be passed to a jitted function, as an ordinary or as a static argument.
    """

    rank: int
    size: int
    local_rank: int
    mpi: MPI.Intracomm
    _id: int

    @classmethod
    def _wrap(cls, mpi: MPI.Intracomm) -> "Comm":
        """Registers ``mpi``, without communicating."""
        self = object.__new__(cls)
        self.mpi, self.rank, self.size = mpi, mpi.rank, mpi.size
        self._register()
        return self

    def _register(self) -> None:
        group = self.mpi.Get_group()
        members = group.Translate_ranks(None, _world_group)
        group.Free()
        nodes = [-1 if member == MPI.UNDEFINED else _placements[member].node for member in members]
        self.local_rank = nodes[: self.rank].count(nodes[self.rank])
        self._layout = zlib.crc32(repr((self.rank, members)).encode())
        self._programs: dict[Any, Any] = {}  # compiled eager calls
        handle = ctypes.c_int64(self.mpi.handle).value
        self._id = _native.add_communicator(handle, self.rank, nodes, self._layout)

    def __repr__(self) -> str:
        return f"Comm(id={self._id}, rank={self.rank}, size={self.size})"


CommLike: TypeAlias = Comm | None


def resolve(comm: CommLike) -> Comm:
    """The communicator that a ``comm=`` argument stands for."""
    if comm is None:
        return _world
    if not isinstance(comm, Comm):
        raise TypeError(f"comm must be an mpijax.Comm or None, not {comm!r}")
    return comm


def world() -> Comm:
    """All ranks of the job: a private duplicate of ``MPI.COMM_WORLD``."""
    return _world


def rank(*, comm: CommLike = None) -> int:
    """The rank of this process, from 0."""
    return resolve(comm).rank


def size(*, comm: CommLike = None) -> int:
    """The number of ranks, which is 1 without a launcher."""
    return resolve(comm).size


def local_rank(*, comm: CommLike = None) -> int:
    """The rank of this process among those on its node."""
    return resolve(comm).local_rank


def synchronize() -> None:
    """Waits until all calls that this process has queued are done. It is not a barrier."""
    queue.finish()


def _before_finalize(*_: Any) -> None:
    queue.drain()
    _native.remove_communicator(_world._id)


_mpi_world, _placements = runtime.start()
_world_group = _mpi_world.Get_group()
_world = Comm._wrap(_mpi_world)
_native.route(_world._id)

atexit.register(queue.drain)
# MPI_Finalize begins by deleting the attributes of COMM_SELF.
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_before_finalize), True)
