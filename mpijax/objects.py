"""Python objects, pickled. These are collectives, so no message of arrays can meet them."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _native
from ._platform import call_sites
from ._primitive.eager import collective
from ._runtime import queue, skipped_calls
from ._runtime.communicator import Comm, CommLike, check_eager, resolve, root_in


def _gather(
    what: str, own: bytes, counts: Sequence[int], root: int | None, comm: Comm
) -> list[Any]:
    """Each rank's bytes, on the root or on all ranks."""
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
        skipped_calls.mark_reported(error)  # the other ranks have been told
        raise
    ends = np.cumsum(counts).tolist()
    return [
        memoryview(joined)[end - n : end] for n, end in zip(counts, ends, strict=True)
    ] * arrives


def gather_numbers(what: str, number: int, comm: Comm) -> list[int]:
    """Every rank's integer, on all of them. Eager."""
    parts = _gather(what, number.to_bytes(8, signed=True), [8] * comm.size, None, comm)
    return [int.from_bytes(part, signed=True) for part in parts]


def _exchange(what: str, obj: Any, sends: bool, root: int | None, comm: Comm) -> list[Any]:
    """The pickles of the ranks that send one. A negative length announces a failure's text."""
    check_eager(what.partition("(")[0] + "()")
    cause = None
    try:
        own = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL) if sends else b""
    except Exception as error:
        own, cause = f"{type(error).__name__}: {error}".encode(errors="replace"), error
    counts = gather_numbers(what, -len(own) if cause is not None else len(own), comm)
    if min(counts) >= 0:
        return _gather(what, own, counts, root, comm)
    lengths = [max(-count, 0) for count in counts]
    reasons = _gather(what, own[: lengths[comm.rank]], lengths, None, comm)
    rank = next(rank for rank, count in enumerate(counts) if count < 0)
    failure = pickle.PicklingError(
        f"mpijax: obj cannot be pickled on rank {rank}, so nothing was sent: "
        f"{bytes(reasons[rank]).decode()}"
    )
    skipped_calls.mark_reported(failure)  # all ranks raise it
    raise failure from cause


def _load(pickled: Any) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        skipped_calls.mark_reported(error)  # the call itself has been made
        raise


def everyones(what: str, obj: Any, comm: Comm) -> list[Any]:
    return [*map(_load, _exchange(what, obj, True, None, comm))]


@collective
def bcast_object(obj: Any = None, root: int = 0, *, comm: CommLike = None) -> Any:
    """Gives every rank a copy of the root's ``obj``, of any size. Collective and eager.

    If it cannot be pickled, all ranks raise ``pickle.PicklingError``.
    """
    comm, root = resolve(comm), root_in(comm, root)
    return _load(_exchange(f"bcast_object(root={root})", obj, comm.rank == root, None, comm)[root])


@collective
def allgather_object(obj: Any, *, comm: CommLike = None) -> list[Any]:
    """Gives every rank a list of all ranks' ``obj``. Otherwise like ``bcast_object``."""
    return everyones("allgather_object()", obj, resolve(comm))


@collective
def gather_object(obj: Any, root: int = 0, *, comm: CommLike = None) -> list[Any] | None:
    """Like ``allgather_object``, for the root alone. The others get None."""
    comm, root = resolve(comm), root_in(comm, root)
    return [*map(_load, _exchange(f"gather_object(root={root})", obj, True, root, comm))] or None
