"""Collectives that send pickled Python objects. They are eager, and cannot run under ``jit``.

They use no point-to-point messages, so they can never be matched with a pending ``send`` or
``recv`` of arrays. Throughout, ``what`` describes the call, for the ranks to compare and for error
messages.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._platform import call_sites
from ._runtime import queue, skipped_calls
from ._runtime.communicator import Comm, CommLike, check_eager, resolve
from ._spmd.axes import root_in


def _gather(
    what: str, own: bytes, counts: Sequence[int], root: int | None, comm: Comm
) -> list[Any]:
    """Gathers ``counts[i]`` bytes from each rank ``i`` on the root, or on all ranks if it is None.

    Returns one buffer per rank, or an empty list on ranks that receive nothing. The call bypasses
    XLA, so it first waits for the queued programs to keep calls in order.
    """
    arrives = root in (None, comm.rank)
    joined = bytearray(sum(counts) * arrives)
    queue.wait_before_dispatch()
    queue.wait_for_all_programs()
    where = call_sites.caller(), call_sites.called()
    try:
        _native.gather_bytes(
            comm._id, what, *where, own, joined, counts, -1 if root is None else root
        )
    except RuntimeError as error:
        skipped_calls.mark_reported(error)  # The other ranks already know of this failure.
        raise
    ends = np.cumsum(counts).tolist()
    return [
        memoryview(joined)[end - n : end] for n, end in zip(counts, ends, strict=True)
    ] * arrives


def allgather_int(what: str, number: int, comm: Comm) -> list[int]:
    """Returns every rank's 64-bit integer on every rank, in one eager collective."""
    parts = _gather(what, number.to_bytes(8, signed=True), [8] * comm.size, None, comm)
    return [int.from_bytes(part, signed=True) for part in parts]


def _exchange(what: str, obj: Any, sends: bool, root: int | None, comm: Comm) -> list[Any]:
    """Pickles ``obj`` if ``sends`` is true, and gathers the ranks' pickles as ``_gather`` does.

    The ranks exchange the lengths first. A rank that fails to pickle sends the negated length of
    its error text instead. All ranks then gather those texts and raise the same error.
    """
    check_eager(what.partition("(")[0] + "()")
    cause = None
    try:
        own = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL) if sends else b""
    except Exception as error:
        own, cause = f"{type(error).__name__}: {error}".encode(errors="replace"), error
    counts = allgather_int(what, -len(own) if cause is not None else len(own), comm)
    if min(counts) >= 0:
        return _gather(what, own, counts, root, comm)
    lengths = [max(-count, 0) for count in counts]
    reasons = _gather(what, own[: lengths[comm.rank]], lengths, None, comm)
    rank = next(rank for rank, count in enumerate(counts) if count < 0)
    failure = pickle.PicklingError(
        f"mpijax: obj cannot be pickled on rank {rank}, so nothing was sent: "
        f"{bytes(reasons[rank]).decode()}"
    )
    skipped_calls.mark_reported(failure)  # All ranks raise, so no rank has skipped a call.
    raise failure from cause


def _load(pickled: Any) -> Any:
    """Unpickles a received object."""
    try:
        return pickle.loads(pickled)
    except Exception as error:
        skipped_calls.mark_reported(error)  # The collective ran, so no call was skipped.
        raise


def allgather_pickled(what: str, obj: Any, comm: Comm) -> list[Any]:
    """Returns a copy of every rank's ``obj`` on every rank."""
    return [*map(_load, _exchange(what, obj, True, None, comm))]


def bcast_object(obj: Any = None, root: int = 0, *, comm: CommLike = None) -> Any:
    """Broadcasts a Python object of any size from the root to every rank.

    This is mpi4py's ``comm.bcast``, ordered with mpijax's other calls.

    Args:
        obj: On the root, any object that can be pickled. It is ignored on the other ranks.
        root: The rank whose object is sent.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A copy of the root's ``obj``. The root gets a copy too.

    Raises:
        pickle.PicklingError: On all ranks, if an object cannot be pickled. No object is sent, and
            the communicator stays usable.
        RuntimeError: If called under a JAX transformation.

    Communication:
        Two eager collectives, for the length of the pickle and then for its bytes.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.bcast_object({"model": "rbm"} if mpijax.rank() == 1 else None, root=1)
        {'model': 'rbm'}
    """
    comm, root = resolve(comm), root_in(comm, root)
    return _load(_exchange(f"bcast_object(root={root})", obj, comm.rank == root, None, comm)[root])


def allgather_object(obj: Any, *, comm: CommLike = None) -> list[Any]:
    """Gathers a Python object of any size from every rank on every rank.

    This is mpi4py's ``comm.allgather``, ordered with mpijax's other calls.

    Args:
        obj: Any object that can be pickled.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A list with a copy of each rank's ``obj``, in rank order.

    Raises:
        pickle.PicklingError: On all ranks, if an object cannot be pickled. No object is sent, and
            the communicator stays usable.
        RuntimeError: If called under a JAX transformation.

    Communication:
        Two eager collectives, for the lengths of the pickles and then for their bytes.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.allgather_object(f"rank {mpijax.rank()}")
        ['rank 0', 'rank 1']
    """
    return allgather_pickled("allgather_object()", obj, resolve(comm))


def gather_object(obj: Any, root: int = 0, *, comm: CommLike = None) -> list[Any] | None:
    """Gathers a Python object of any size from every rank on the root.

    This is mpi4py's ``comm.gather``, ordered with mpijax's other calls.

    Args:
        obj: Any object that can be pickled.
        root: The rank that receives the objects.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        On the root, a list with a copy of each rank's ``obj`` in rank order. The other ranks get
        None.

    Raises:
        pickle.PicklingError: On all ranks, if an object cannot be pickled. No object is sent, and
            the communicator stays usable.
        RuntimeError: If called under a JAX transformation.

    Communication:
        Two eager collectives, for the lengths of the pickles and then for their bytes.
    """
    comm, root = resolve(comm), root_in(comm, root)
    return [*map(_load, _exchange(f"gather_object(root={root})", obj, True, root, comm))] or None
