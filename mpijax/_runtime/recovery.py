"""Brings the ranks back in step after a failure."""

from .. import _native
from .._platform import call_sites
from .._platform.mpi import MPI, handle
from . import communicator, queue
from .communicator import Comm, CommLike, resolve, under_watchdog

_GROUP_TAG = 2  # csrc/health/remote_status.h has the two below it


def recover(comm: CommLike = None) -> None:
    """Makes ``comm`` usable again after a failure, with all communicators among its ranks.

    Collective and eager. Ranks that are waiting for one that calls it raise. Requests are dropped,
    and so are messages that have not been received. Compiled functions stay valid.
    """
    communicator.check_eager("recover()")
    comm = resolve(comm)
    if MPI.UNDEFINED in comm._members:
        raise ValueError("mpijax: comm has ranks outside mpijax.world(), so it cannot recover")
    queue.claim()
    queue.wait_unless_stuck()
    queue.take_late_failure()  # it has been logged, and may be on this rank alone
    affected = [each for each in communicator.within(comm) if each._is_recoverable]
    try:
        for each in affected:
            _native.set_recovering(each._id, True)
        _native.wait_until_all_recover(comm._id, call_sites.caller())
        chosen = under_watchdog("recover()", lambda: _restart(comm, affected))
    finally:
        for each in affected:
            _native.set_recovering(each._id, False)
    # Choosing a route waits inside MPI, so it is done now, while all ranks are here.
    for each in [*chosen, comm]:
        each._checked_barrier("recover()")
    _native.clear_alarm()


def _restart(comm: Comm, affected: list[Comm]) -> list[Comm]:
    everyone = _fresh_duplicate(comm)
    chosen = _agree_on(comm, affected, everyone)
    for each in chosen:
        _native.drop_requests(each._id)
    everyone.Barrier()  # after which no receive is left that could take an end mark
    everyone.Free()
    for each in chosen:
        _discard_messages(each.mpi)
        each._collectives = _fresh_duplicate(each)  # the old one stays, as in Comm.free
        _native.restart(each._id, handle(each._collectives))
    return chosen


def _fresh_duplicate(comm: Comm) -> "MPI.Intracomm":
    """Unlike ``Dup``, this makes no collective call on a communicator that may be out of step."""
    group = comm.mpi.Get_group()
    fresh = communicator.side_channel.Create_group(group, _GROUP_TAG)
    group.Free()
    fresh.Set_errhandler(MPI.ERRORS_RETURN)
    return fresh


def _agree_on(comm: Comm, affected: list[Comm], everyone: "MPI.Intracomm") -> list[Comm]:
    """Those that all their members still hold, in the same order on all ranks."""
    # An mpi4py communicator may carry the program's own messages, so it is spared if it can be.
    own = {
        each._identity: each is comm or not each._is_borrowed or _native.needs_recovery(each._id)
        for each in affected
    }
    wishes = dict(zip(comm._members, everyone.allgather(own), strict=True))

    def is_chosen(each: Comm) -> bool:
        votes = [wishes[member].get(each._identity) for member in each._members]
        return None not in votes and any(votes)

    return sorted(filter(is_chosen, affected), key=lambda each: each._identity)


def _discard_messages(mpi: "MPI.Intracomm") -> None:
    """Each rank sends each an end mark, which cannot overtake its earlier messages."""
    end_mark, status = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767, MPI.Status()
    marks = [mpi.Isend(b"", rank, end_mark) for rank in range(mpi.size)]
    for rank in range(mpi.size):
        while True:
            message = mpi.Mprobe(rank, MPI.ANY_TAG, status)
            message.Recv(bytearray(status.Get_elements(MPI.BYTE)))
            if status.tag == end_mark:
                break
    MPI.Request.Waitall(marks)
