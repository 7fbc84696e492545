"""A call that one rank loses never meets another step's, and recover() mends the communicator."""

import contextlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.faults import fails
from harness.jobs import checked, mpi, nodes, on_ranks, shm
from harness.ranks import MPI, mpijax, own

STOPPABLE = shm(3) + checked(3)


def out_of_step():
    return pytest.raises(RuntimeError, match="out of step")


def check_recovery(comm=None):
    total = jax.jit(lambda x: mpijax.allreduce(x, comm=comm))
    mpijax.recover(comm=comm)
    rank, size = mpijax.rank(), mpijax.size()
    assert total(rank) == mpijax.iallreduce(rank, comm=comm).wait() == sum(range(size))
    peers = {"dest": (rank + 1) % size, "source": mpijax.ANY_SOURCE, "recv_tag": mpijax.ANY_TAG}
    assert mpijax.sendrecv(rank, **peers, comm=comm) == (rank - 1) % size
    assert mpijax.bcast(rank + 7, comm=comm) == 7


@contextlib.contextmanager
def timeout(seconds):
    mpijax.config.timeout = seconds
    try:
        yield
    finally:
        mpijax.config.timeout = None


def needing_128_tebibytes(x):
    return x + jnp.sort(jnp.sin(x * jax.lax.broadcasted_iota(x.dtype, (2**25, 2**20), 1)))[3, 4]


def without_memory(jit):
    def lose(comm):
        step = jit(lambda x: mpijax.allreduce(needing_128_tebibytes(x), comm=comm))
        with pytest.raises((RuntimeError, ValueError), match="(?i)memory"):
            step(jnp.float32(100)).block_until_ready()

    return lose


def after_a_failed_callback(comm):
    def step(x):
        return mpijax.allreduce(jax.pure_callback(lambda _: 1 / 0, x, x), comm=comm)

    with pytest.raises((RuntimeError, ValueError), match="division by zero"):
        jax.jit(step)(100.0).block_until_ready()


def after_a_refused_message(comm):
    def step(peer):
        mpijax.send(1, peer)
        return mpijax.allreduce(100.0, comm=comm)

    with pytest.raises(RuntimeError, match="dest=9 is not a rank"):
        mpijax.jit(step)(9).block_until_ready()


def with_a_bad_argument(comm):
    with pytest.raises(TypeError, match="x is of type str"):
        mpijax.allreduce("100", comm=comm)


def with_a_bad_operator_under_grad(comm):
    with pytest.raises(ValueError, match="is not an operator"):
        jax.grad(lambda x: mpijax.allreduce(x, "total", comm=comm))(100.0)


def with_too_large_an_integer_for_mpi4jax(comm):
    with pytest.raises(OverflowError):
        mpijax.compat.mpi4jax.bcast(np.int64(2**40), 0, comm=comm)


def with_a_bad_root_operand(comm):
    with pytest.raises(TypeError, match="the root's x"):
        mpijax.scatter(jax.ShapeDtypeStruct((3,), "float32"), mpijax.rank(), comm=comm)


LOSSES = {
    "no memory in jax.jit": without_memory(jax.jit),
    "no memory in mpijax.jit": without_memory(lambda f: mpijax.jit(f)),
    "callback": after_a_failed_callback,
    "refused message": after_a_refused_message,
    "bad argument": with_a_bad_argument,
    "bad operator under grad": with_a_bad_operator_under_grad,
    "integer in the drop-in": with_too_large_an_integer_for_mpi4jax,
    "bad root operand": with_a_bad_root_operand,
}


@on_ranks(STOPPABLE)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_call_that_one_rank_loses_is_an_error_on_all(loss):
    with mpijax.world().dup() as comm:
        if mpijax.rank() == 0:
            LOSSES[loss](comm)
        with out_of_step():
            mpijax.allreduce(own(2.0, 1.0, 1.0), comm=comm)
        mpijax.recover()
        check_recovery(comm)


@on_ranks(shm(3) + mpi(3))
def test_ranks_that_all_lose_the_same_calls_go_on():
    for lose in LOSSES.values():
        lose(None)
        assert mpijax.bcast(mpijax.rank() + 5) == 5


@on_ranks(shm(2))
def test_a_failure_that_nobody_looks_at_is_noticed_before_the_next_program():
    def step(x, matrix):
        return mpijax.allreduce(x + (matrix @ matrix).sum())

    good, matrix = mpijax.jit(step), jnp.zeros((200, 200))
    bad = mpijax.jit(lambda x, matrix: step(needing_128_tebibytes(x), matrix))
    assert good(1.0, matrix) == 2
    with out_of_step():
        if mpijax.rank() == 0:
            bad(jnp.float32(1), matrix)
        good(1.0, matrix).block_until_ready()
    check_recovery()


@on_ranks(shm(2))
def test_steps_that_are_queued_behind_a_failure_fail_too():
    def step(matrix):
        return mpijax.allreduce(matrix @ matrix, "mean")

    good = mpijax.jit(step)
    bad = mpijax.jit(lambda matrix: step(matrix + needing_128_tebibytes(matrix[0, 0])))
    matrix = good(jnp.eye(200))
    for program in (good, own(bad, good), good, good):
        with contextlib.suppress(RuntimeError, ValueError):
            matrix = program(matrix)
    with pytest.raises((RuntimeError, ValueError), match="(?i)memory|out of step"):
        good(jnp.eye(200)).block_until_ready()
    check_recovery()


@on_ranks(shm(2))
def test_a_short_program_that_fails_half_way_is_noticed():
    @mpijax.jit
    def step(x, peer):
        x = mpijax.allreduce(x)
        mpijax.send(1, peer)
        return mpijax.allreduce(x)

    step(1.0, MPI.PROC_NULL)
    with contextlib.suppress(RuntimeError):
        step(1.0, own(9, MPI.PROC_NULL))
    with pytest.raises(RuntimeError, match="out of step"):
        step(1.0, MPI.PROC_NULL).block_until_ready()
    check_recovery()


@on_ranks(shm(2))
def test_other_communicators_are_not_concerned():
    with mpijax.world().dup() as comm:
        if mpijax.rank() == 0:
            LOSSES["no memory in jax.jit"](comm)
        assert mpijax.allreduce(1) == 2


@on_ranks(mpi(2))
def test_ranks_that_lose_different_steps_are_out_of_step():
    """The root's bcast does not wait, so both have lost one call by the time that they look."""
    with mpijax.world().dup() as comm:
        if mpijax.rank() == 0:
            mpijax.bcast(1, comm=comm)
        MPI.COMM_WORLD.Barrier()
        with_a_bad_argument(comm)
        with out_of_step():
            mpijax.bcast(3, comm=comm)
        check_recovery(comm)


@on_ranks(shm(2))
def test_a_sender_and_a_receiver_that_lose_different_steps_are_out_of_step():
    def run(loses):
        step = jax.jit(own(lambda x: mpijax.send(x, 1), lambda x: mpijax.recv(x, 0) + 0 * x))
        for i in range(3):
            x = jnp.float32(i) + 0
            if i == loses:
                x.delete()
                with pytest.raises(RuntimeError, match="deleted"):
                    step(x)
            else:
                assert step(x) in (None, i)
        mpijax.barrier()

    run(loses=1)
    with out_of_step():
        run(loses=own(2, 1))
    check_recovery()


@on_ranks(shm(2))
def test_ranks_that_lose_different_numbers_of_calls_are_out_of_step():
    def twice(x):
        x = mpijax.allreduce(x)
        return mpijax.allreduce(x)

    (x := jnp.ones(1)).delete()
    with pytest.raises(RuntimeError, match="deleted"):
        own(jax.jit(twice), mpijax.allreduce)(x)
    with out_of_step():
        mpijax.allreduce(1.0)
    check_recovery()


@on_ranks(STOPPABLE + nodes("0,0,1,1"))
def test_a_call_that_timed_out_meets_no_latecomer():
    mpijax.allreduce(1.0)
    if mpijax.rank() == 1:
        with timeout(0.3), pytest.raises(RuntimeError, match="timed out"):
            mpijax.allreduce(100.0)
    MPI.COMM_WORLD.Barrier()
    with pytest.raises(RuntimeError, match=r"out of step.*mpijax.recover\(\).*rank 1 timed out"):
        mpijax.allreduce(2.0)
    check_recovery()


@on_ranks(shm(2) + mpi(2))
def test_a_receive_that_timed_out_is_an_error_for_the_sender():
    if mpijax.rank() == 1:
        with timeout(0.3), pytest.raises(RuntimeError, match="timed out"):
            mpijax.recv(0.0, 0)
    MPI.COMM_WORLD.Barrier()
    with out_of_step():
        mpijax.send(1.0, own(1, 0))
    check_recovery()


@on_ranks(shm(2))
def test_a_lost_send_is_an_error_for_the_receiver():
    if mpijax.rank() == 0:
        with pytest.raises((RuntimeError, ValueError), match="(?i)memory"):
            jax.jit(lambda x: mpijax.send(needing_128_tebibytes(x), 1))(jnp.float32(1))
            mpijax.synchronize()
    with out_of_step():
        mpijax.recv(0.0, 0) if mpijax.rank() else mpijax.send(2.0, 1)
    check_recovery()


@on_ranks(STOPPABLE)
def test_recover_releases_those_who_wait_as_after_a_failed_cell():
    if mpijax.rank() == 0:
        time.sleep(0.3)
    else:
        with out_of_step():
            mpijax.barrier()
    check_recovery()


@on_ranks(shm(3) + mpi(3))
def test_recover_drops_what_is_on_its_way():
    half = mpijax.world().split(mpijax.rank() % 2)
    requests = []
    if mpijax.rank() == 0:
        mpijax.send(100, 1)
        requests = [mpijax.isend(np.ones(10**6), 2), mpijax.iallreduce(100)]
        mpijax.send(100, 1, comm=half)
    elif mpijax.rank() == 2:
        requests = [mpijax.irecv(0, 1, tag=mpijax.ANY_TAG)]
    MPI.COMM_WORLD.Barrier()
    check_recovery()
    for request in requests:
        with pytest.raises(RuntimeError, match=r"recover\(\) has dropped it"):
            request.wait()
    peer = (half.rank + 1) % half.size
    assert mpijax.sendrecv(5, dest=peer, source=peer, comm=half) == 5
    half.free()


@on_ranks(shm(2))
def test_an_mpi4py_communicator_recovers_and_a_sound_one_keeps_its_messages():
    broken, sound = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
    assert mpijax.allreduce(1, comm=sound) == 2
    letter = sound.isend("kept", own(1, 0))
    with pytest.raises(RuntimeError, match="mismatch"):
        mpijax.allreduce(own(1, 1.0), comm=broken)
    mpijax.recover()
    assert (mpijax.allreduce(1, comm=broken), sound.recv(), letter.wait()) == (2, "kept", None)
    broken.Free(), sound.Free()


@on_ranks(shm(2))
def test_debug_nans_makes_no_second_call():
    def step(x):
        return jnp.log(mpijax.allreduce(x) * own(-1, 1))

    for jit in (jax.jit, mpijax.jit):
        compiled = jit(step)
        with jax.debug_nans():
            compiled(jnp.float32(0))  # so that the next call takes JAX's fast path
            with (
                pytest.raises(FloatingPointError)
                if mpijax.rank() == 0
                else contextlib.nullcontext()
            ):
                assert compiled(jnp.float32(0.5)) == 0
        assert mpijax.allreduce(jnp.float32(3)) == 6


@pytest.mark.extended
def test_a_rank_that_waits_inside_mpi_for_a_lost_call_ends_the_job(tmp_path):
    source = """
        try:
            time.sleep(rank == 0)
            mpijax.allreduce(np.int64(2**40 * (rank == 0)))
        except OverflowError:
            time.sleep(60)
    """
    assert "rank 0 has left out a call" in fails(tmp_path, source, within=9, shm=0).stderr
