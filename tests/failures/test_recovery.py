"""After recover() nothing of the old calls arrives, and recover() uses up no MPI communicators."""

import contextlib

import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import checked, mpi, nodes, on_ranks, shm
from harness.launch import IS_OPEN_MPI
from harness.ranks import MPI, mpijax, own

TWO_NODES = nodes("0,0,1,1")
needs_mpich = pytest.mark.skipif(IS_OPEN_MPI, reason="only MPICH has few communicators")


def out_of_step():
    return pytest.raises(RuntimeError, match="out of step")


def reject_a_call(comm=None):
    with pytest.raises(TypeError, match="x is of type str"):
        mpijax.allreduce("1", comm=comm)


@contextlib.contextmanager
def few_communicators_left(spare):
    """Takes all but `spare` of MPICH's communicators, so that a leak soon becomes an error."""
    taken = []
    with contextlib.suppress(MPI.Exception):
        while True:
            taken.append(MPI.COMM_SELF.Dup())
    for _ in range(spare):
        taken.pop().Free()
    try:
        yield
    finally:
        for comm in taken:
            comm.Free()


# Each call returns at once on ranks 0 and 1, although ranks 2 and 3 do not make it.
ONE_SIDED = {
    "reduce": (lambda x, comm: mpijax.reduce(x, "min", root=2, comm=comm), 2),
    "bcast": (lambda x, comm: mpijax.bcast(x, comm=comm), 3),
}


@on_ranks(TWO_NODES)
@pytest.mark.parametrize("name", ONE_SIDED)
@pytest.mark.parametrize("changes_a_setting", [False, True])
def test_a_collective_of_only_one_node_leaves_nothing_behind(name, changes_a_setting):
    call, receiver = ONE_SIDED[name]
    with mpijax.world().dup() as comm:
        call(0.0, comm)
        if comm.rank < 2:
            call(111.0, comm)
        MPI.COMM_WORLD.Barrier()
        if changes_a_setting:  # This recreates the transports too.
            mpijax.config.shm = True
        mpijax.recover()
        result = call(222.0, comm)
        assert comm.rank != receiver or result == 222


@on_ranks(mpi(2))
def test_stray_messages_reach_neither_their_communicator_nor_a_later_one():
    for _ in range(2):
        with mpijax.world().dup() as comm:
            for _ in range(2):
                assert mpijax.shift(comm.rank, periodic=False, comm=comm) == 0
                assert mpijax.bcast(222, comm=comm) == 222
                if comm.rank == 0:
                    mpijax.shift(111, periodic=False, comm=comm)
                    mpijax.bcast(111, comm=comm)
                MPI.COMM_WORLD.Barrier()  # Otherwise rank 0 could see the recovery, and raise.
                mpijax.recover()


@on_ranks(TWO_NODES)
def test_stray_shifts_and_requests_between_nodes_are_gone():
    rank = mpijax.rank()
    for _ in range(2):
        assert mpijax.shift(rank + 1, periodic=False) == rank
        assert mpijax.iallreduce(1).wait() == 4
        if rank < 2:
            mpijax.shift(111, periodic=False)
            mpijax.iallreduce(111)
        MPI.COMM_WORLD.Barrier()
        mpijax.recover()


def lose_a_halo_exchange(grid):
    x = np.full(3, grid.comm.rank + 1.0, "float32")
    if grid.comm.rank == 0:
        with pytest.raises(ValueError, match="width"):
            grid.exchange(x, -1)
    with out_of_step():
        grid.exchange(111 * x)
    mpijax.recover()
    assert grid.exchange(x).tolist() == own([1, 1, 2], [1, 2, 2])


@on_ranks(shm(2) + mpi(2))
def test_a_stray_face_is_gone():
    with mpijax.Grid(1) as grid:
        grid.exchange(np.zeros(3, "float32"))
        lose_a_halo_exchange(grid)


@on_ranks(shm(2) + mpi(2) + TWO_NODES)
@needs_mpich
def test_recovering_without_a_failure_uses_up_no_communicators():
    mpijax.recover()
    with few_communicators_left(10):
        for _ in range(12):
            with mpijax.world().dup() if mpijax.size() == 2 else contextlib.nullcontext():
                mpijax.recover()
            assert mpijax.allreduce(1) == mpijax.size()


@on_ranks(shm(2) + checked(2))
@needs_mpich
def test_recovering_from_a_mismatch_or_a_skipped_call_uses_up_no_communicators():
    mpijax.recover()
    with few_communicators_left(4):
        for _ in range(5):
            with pytest.raises(RuntimeError, match="mismatch"):
                mpijax.allreduce(own(1, 1.0))
            mpijax.recover()
            with contextlib.suppress(TypeError, RuntimeError):
                mpijax.allreduce(own("1", 1))
            mpijax.recover()
            assert mpijax.allreduce(1) == 2


@on_ranks(checked(2))
def test_a_check_that_only_one_rank_entered_is_completed():
    mpijax.recover()
    before = mpijax.world()._collectives
    if mpijax.rank() == 0:
        mpijax.config.timeout = 0.2
        with pytest.raises(RuntimeError, match="timed out"):
            mpijax.allreduce(111)
        mpijax.config.timeout = None
    MPI.COMM_WORLD.Barrier()
    mpijax.recover()
    assert mpijax.world()._collectives is before and mpijax.allreduce(1) == 2


@on_ranks(shm(2))
@needs_mpich
def test_running_out_of_communicators_names_the_cure():
    grids = []
    with few_communicators_left(7):
        with pytest.raises(RuntimeError, match=r"run out of communicators.*Call free\(\)"):
            while True:
                grids.append(mpijax.Grid(2))
        grids.pop().free()
        with mpijax.Grid(2) as grid:
            assert mpijax.allreduce(1, comm=grid.comm) == 2
    for grid in grids:
        grid.free()


@contextlib.contextmanager
def borrowed_in_different_orders():
    a, b = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Split(0)
    for comm in own((a, b), (b, a)):
        mpijax.rank(comm=comm)
    yield a, b
    assert mpijax.allreduce(1, comm=b) == mpijax.allreduce(1, comm=a) == 2
    a.Free(), b.Free()


@on_ranks(shm(2) + checked(2))
def test_mpi4py_communicators_may_be_named_in_any_order():
    with borrowed_in_different_orders() as (a, _):
        mpijax.recover(a)
    with borrowed_in_different_orders() as (a, _):
        reject_a_call(a)
    with borrowed_in_different_orders() as (a, b):
        if mpijax.rank() == 0:
            reject_a_call(b)
        MPI.COMM_WORLD.Barrier()
        with out_of_step():
            mpijax.allreduce(1, comm=b)
        mpijax.recover()


@on_ranks(shm(2))
def test_a_failed_mpi4py_communicator_is_found_whatever_the_order_of_first_calls():
    with borrowed_in_different_orders() as (a, b):
        if mpijax.rank() == 0:  # Rank 1 makes no call at all.
            reject_a_call(b)
        mpijax.recover()
    with borrowed_in_different_orders() as (a, b):
        x, peer = jnp.ones(1), own(1, 0)
        sent = [mpijax.isend(x, peer, comm=comm) for comm in own((a, b), (b, a))]
        mpijax.wait_all([*sent, *(mpijax.irecv(x, peer, comm=comm) for comm in (a, b))])
        if mpijax.rank() == 0:
            reject_a_call(b)
        mpijax.recover()
