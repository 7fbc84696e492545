"""Makes communicators usable again after a failure has left their ranks out of step."""

from .. import _native
from .._platform import call_sites
from .._platform.mpi import MPI, handle, largest_tag
from . import communicator, queue
from .communicator import Comm, CommLike, resolve, under_watchdog

# The tag for creating communicators on the side channel. csrc/health/remote_status.h uses tags 0
# and 1, and profiler.py uses tag 3.
_GROUP_TAG = 2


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

    Each recovery leaks one MPI communicator for each communicator that it covers.

    Args:
        comm: The communicator to recover. The default is ``mpijax.world()``.

    Raises:
        RuntimeError: If called under a JAX transformation.
        ValueError: If ``comm`` has ranks outside ``mpijax.world()``.

    Communication:
        Collective over ``comm``. Each covered communicator is recreated, and each of its ranks
        sends one empty message to every other.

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
    try:
        for each in affected:
            _native.set_recovering(each._id, True)
        _native.wait_until_all_recover(comm._id, call_sites.caller())
        chosen = under_watchdog("recover()", lambda: _restart(comm, affected))
    finally:
        for each in affected:
            _native.set_recovering(each._id, False)
    # The first call on a restarted communicator chooses its transport, which blocks inside MPI.
    # Make that call now, while all ranks are known to be here.
    for each in [*chosen, comm]:
        each._checked_barrier("recover()")
    _native.clear_error_stage()


def _restart(comm: Comm, affected: list[Comm]) -> list[Comm]:
    """Replaces the MPI communicator of each communicator that needs it, and returns that list."""
    fresh_comm = _fresh_duplicate(comm)
    chosen = _agree_on(comm, affected, fresh_comm)
    for each in chosen:
        _native.drop_requests(each._id)
    # After this barrier no rank has a pending receive, which could consume one of the end markers
    # that _discard_messages sends.
    fresh_comm.Barrier()
    fresh_comm.Free()
    for each in chosen:
        _discard_messages(each.mpi)
        # The old MPI communicator is not freed. MPI would reuse its context, and deliver its stray
        # messages to a later communicator.
        each._collectives = _fresh_duplicate(each)
        _native.restart(each._id, handle(each._collectives))
    return chosen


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
    # A borrowed mpi4py communicator may carry the program's own messages, which a restart would
    # discard. So vote for a borrowed communicator only if it is `comm` or has had a failure.
    own = {
        each._identity: each is comm or not each._is_borrowed or _native.needs_recovery(each._id)
        for each in affected
    }
    votes_by_rank = dict(zip(comm._members, fresh_comm.allgather(own), strict=True))

    def is_chosen(each: Comm) -> bool:
        votes = [votes_by_rank[member].get(each._identity) for member in each._members]
        return None not in votes and any(votes)

    return sorted(filter(is_chosen, affected), key=lambda each: each._identity)


def _discard_messages(mpi: "MPI.Intracomm") -> None:
    """Receives and discards all messages that are in flight on ``mpi``.

    Each rank sends every rank an end marker, and then receives until it has every rank's marker.
    MPI keeps the messages between two ranks in order, so no earlier message remains.
    """
    end_tag, status = largest_tag(), MPI.Status()
    markers = [mpi.Isend(b"", rank, end_tag) for rank in range(mpi.size)]
    for rank in range(mpi.size):
        while True:
            message = mpi.Mprobe(rank, MPI.ANY_TAG, status)
            message.Recv(bytearray(status.Get_elements(MPI.BYTE)))
            if status.tag == end_tag:
                break
    MPI.Request.Waitall(markers)
