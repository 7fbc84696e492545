"""Makes communicators usable again after a failure has left their ranks out of step."""

import secrets
import time

from .. import _native
from .._platform import call_sites
from .._platform.mpi import MPI, handle, largest_tag
from . import communicator, queue
from .communicator import Comm, CommLike, create_under_watchdog, resolve

# The tag for creating communicators on the side channel. csrc/health/remote_status.h uses tags 0
# and 1, and profiler.py uses tag 3.
_GROUP_TAG = 2
# How long a rank looks for another rank's label. Only a label on a communicator that this rank has
# never passed to mpijax takes that long.
_LABEL_SECONDS = 5.0


def recover(comm: CommLike = None) -> None:
    """Makes a communicator usable again after a failure.

    When an error makes one rank skip a call, later calls on that communicator raise "out of step"
    instead of pairing with the wrong call. Call this function on all ranks of ``comm``, outside any
    JAX transformation, to continue. A rank that is waiting for a recovering rank raises, so that it
    can call ``recover`` too.

    The recovery covers ``comm`` and every communicator whose ranks all belong to ``comm``. An
    mpi4py communicator is covered only if it is ``comm`` or has had a failure. Pending requests and
    messages that have not been received are dropped. Compiled functions stay valid. The program's
    own data is not restored, so reload a checkpoint or broadcast the state afterwards.

    There is no limit to the number of recoveries, with one exception. If only some ranks have
    entered one of MPI's own collectives, its MPI communicator cannot be used or freed again, and
    MPICH has only about 2,000 communicators.

    Args:
        comm: The communicator to recover. The default is ``mpijax.world()``.

    Raises:
        RuntimeError: If called under a JAX transformation, or if MPI has run out of communicators.
        ValueError: If ``comm`` has ranks outside ``mpijax.world()``.

    Communication:
        Collective over ``comm``. The transports of each covered communicator are recreated, and
        each of its ranks sends one empty message to every other.

    Examples:
        On two ranks, rank 0 passes an invalid argument, and rank 1 raises "out of step":

        >>> try:
        ...     total = int(mpijax.allreduce("1" if mpijax.rank() == 0 else 1))
        ... except (TypeError, RuntimeError):
        ...     mpijax.recover()
        >>> int(mpijax.allreduce(1))
        2
    """
    communicator.check_eager("recover()")
    comm = resolve(comm)
    if MPI.UNDEFINED in comm._members:
        raise ValueError("mpijax: comm has ranks outside mpijax.world(), so it cannot recover")
    queue.claim()
    queue.wait_unless_stuck()
    # Discard a pending GPU failure. The failure has been logged, and raising it here could stop
    # this rank alone from recovering.
    queue.take_late_failure()
    affected = [each for each in communicator.within(comm) if each._is_recoverable]
    affected.sort(key=lambda each: each is not comm)
    try:
        for each in affected:
            _native.set_recovering(each._id, True)
        _native.wait_until_all_recover(comm._id, call_sites.caller())
        chosen = create_under_watchdog("recover()", lambda: _restart_all(comm, affected))
    finally:
        for each in affected:
            _native.set_recovering(each._id, False)
    # The first call on a restarted communicator chooses its transport, which blocks inside MPI.
    # Make that call now, while all ranks are known to be here.
    for each in [*chosen, comm]:
        each._checked_barrier("recover()")
    _native.clear_error_stage()


def _restart_all(comm: Comm, affected: list[Comm]) -> list[Comm]:
    """Restarts each communicator that needs it, and returns that list."""
    fresh_comm = _fresh_duplicate(comm)
    chosen = _agree_on(comm, affected, fresh_comm)
    for each in chosen:
        _native.drop_requests(each._id)
    # After this barrier no rank has a pending receive, which could consume one of the end markers
    # by which a restart discards the messages in flight.
    fresh_comm.Barrier()
    fresh_comm.Free()
    for each in chosen:
        _restart(each)
    return chosen


def _restart(comm: Comm) -> None:
    """Restarts one communicator, and frees whichever MPI communicator it no longer needs.

    An MPI communicator with stray messages is not freed; csrc/mpi/traffic.h explains why.
    """
    fresh = _fresh_duplicate(comm)
    has_strays = _native.restart(comm._id, handle(fresh))
    if not comm._was_recovered():
        comm._collectives, comm._has_strays = fresh, has_strays
    elif has_strays:
        comm._collectives = fresh
    else:
        fresh.Free()


def _fresh_duplicate(comm: Comm) -> "MPI.Intracomm":
    """Returns a new MPI communicator with the ranks of ``comm``, made from the side channel.

    ``Dup`` cannot be used, because it is a collective on a communicator that may be out of step.
    """
    group = comm.mpi.Get_group()
    fresh = communicator.side_channel.Create_group(group, _GROUP_TAG)
    group.Free()
    fresh.Set_errhandler(MPI.ERRORS_RETURN)
    return fresh


def _agree_on(comm: Comm, affected: list[Comm], fresh_comm: "MPI.Intracomm") -> list[Comm]:
    """Returns the communicators to restart, in the same order on all ranks.

    A communicator is restarted if all its ranks still hold it, and at least one rank votes for it.
    """
    keys = _keys_of(comm, affected, fresh_comm)
    # A borrowed mpi4py communicator may carry the program's own messages, which a restart would
    # discard. So vote for a borrowed communicator only if it is `comm` or has had a failure.
    own = {
        key: each is comm or not each._is_borrowed or _native.needs_recovery(each._id)
        for each, key in keys.items()
    }
    votes_by_rank = dict(zip(comm._members, fresh_comm.allgather(own), strict=True))

    def is_chosen(each: Comm) -> bool:
        votes = [votes_by_rank[member].get(keys[each]) for member in each._members]
        return None not in votes and any(votes)

    return sorted(filter(is_chosen, keys), key=keys.__getitem__)


def _keys_of(comm: Comm, affected: list[Comm], fresh_comm: "MPI.Intracomm") -> dict[Comm, int]:
    """Returns a key that is the same on all its ranks, for each communicator that may need one."""
    provisional = [each for each in affected if _native.is_provisional(each._id)]
    keys = {each: _native.identity(each._id) for each in affected if each not in provisional}
    others = [each for each in provisional if each is not comm]
    return keys | _label_failed(others, fresh_comm) | {comm: 0}


def _label_failed(provisional: list[Comm], fresh_comm: "MPI.Intracomm") -> dict[Comm, int]:
    """Returns a label for each of these borrowed communicators that has failed on some rank.

    The ranks have not yet agreed on identities for these communicators, and MPI has no name for a
    communicator that is the same on all ranks. So a rank on which one has failed sends a random
    label through that communicator itself, and the lowest label counts.
    """
    tag = largest_tag() - 1
    labels = {c: secrets.randbits(64) for c in provisional if _native.needs_recovery(c._id)}
    sent = fresh_comm.allgather([(label, each._members) for each, label in labels.items()])
    groups = [each._members for each in provisional]
    awaited = {label for of_rank in sent for label, members in of_rank if members in groups}
    sends = [c.mpi.isend(label, r, tag) for c, label in labels.items() for r in range(c.size)]
    deadline = time.monotonic() + _LABEL_SECONDS
    while awaited and time.monotonic() < deadline:
        for each in provisional:
            message = each.mpi.improbe(tag=tag)
            if message and (label := message.recv()) in awaited:
                awaited.remove(label)
                labels[each] = min(label, labels.get(each, label))
    MPI.Request.Waitall(sends)
    return labels
