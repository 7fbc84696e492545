"""A certain deadlock raises on all its ranks, a likely one warns, and correct programs finish."""

import contextlib
import os
import re
import signal
import tempfile
import threading
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from correct_programs import deadlock_delay, dispatch_count, run_program
from harness.faults import fails
from harness.jobs import checked, mpi, nodes, on_ranks, shm
from harness.ranks import MPI, mpijax, own

ONE = np.ones(1, np.float32)


def calls_of(*ranks):
    """A pattern for the list of calls in an error or a warning."""
    return "".join(rf"\n  rank {r} waits in \w+\(.* at \w+.py:\d+.*" for r in ranks)


@contextlib.contextmanager
def capturing_stderr():
    """Yields a function that returns what this process has written to its standard error."""
    with tempfile.NamedTemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield Path(file.name).read_text
        finally:
            os.dup2(original, 2)
            os.close(original)


def wait_for_warning(stderr):
    while "possible deadlock" not in stderr():
        time.sleep(0.02)


def a_collective_each(a, b):
    mpijax.allreduce(1.0, comm=own(a, b, b))


def a_ring_of_pairs(*_):
    with contextlib.ExitStack() as stack:
        pairs = [mpijax.world().group([r, (r + 1) % 3]) for r in range(3)]
        for pair in filter(None, pairs):
            stack.enter_context(pair)
        mpijax.barrier(comm=pairs[mpijax.rank()])


def a_queued_program_against_a_collective(a, b):
    """Rank 0's Python is free, but nothing that Python does could end the deadlock."""
    dispatch_count(a).block_until_ready() if a.rank == 0 else mpijax.barrier(comm=b)


@on_ranks(shm(3))
@pytest.mark.parametrize(
    "cycle", [a_collective_each, a_ring_of_pairs, a_queued_program_against_a_collective]
)
def test_all_ranks_of_a_cycle_raise_with_each_ones_call(cycle):
    with (
        deadlock_delay(),
        mpijax.world().split(0) as a,
        mpijax.world().split(0) as b,
        pytest.raises(RuntimeError, match=f"deadlock: .*{calls_of(0, 1, 2)}"),
    ):
        cycle(a, b)
    assert mpijax.allreduce(1) == 3


@pytest.mark.extended
def test_a_cycle_inside_mpi_ends_the_job(tmp_path):
    source = """
        other = mpijax.world().split(0)
        mpijax.allreduce(1.0) if rank else mpijax.barrier(comm=other)
    """
    report = fails(tmp_path, source, within=15, shm=0).stderr
    assert re.search(
        r"deadlock.*\n  rank 0 waits in barrier.*\n  rank 1 waits in allreduce", report
    )
    assert "possible deadlock" not in report


@on_ranks(checked(3))
def test_a_cycle_of_compared_calls_raises():
    with (
        deadlock_delay(),
        mpijax.world().dup() as a,
        mpijax.world().dup() as b,
    ):
        with pytest.raises(RuntimeError, match=f"deadlock: .*{calls_of(0, 1, 2)}"):
            mpijax.barrier(comm=a) if a.rank else mpijax.allreduce(1.0, comm=b)
        mpijax.recover()


@on_ranks(shm(3))
def test_recovery_outlasts_a_deadlock_of_the_others():
    with deadlock_delay(), mpijax.world().dup() as comm, comm.split(min(comm.rank, 1)) as a:
        with a.dup() as b:
            if comm.rank:
                with pytest.raises(RuntimeError, match="deadlock"):
                    mpijax.barrier(comm=own(None, a, b))
            mpijax.recover(comm)
        assert mpijax.allreduce(1, comm=comm) == 3


def a_ring_of_receives(comm):
    mpijax.recv(ONE, (comm.rank + 1) % 3, comm=comm)
    if comm.rank:
        mpijax.send(ONE, comm.rank - 1, comm=comm)


def a_request_against_a_collective(comm):
    if comm.rank == 2:
        mpijax.irecv(ONE, comm=comm).wait()
    mpijax.barrier(comm=comm)


@pytest.mark.extended
@on_ranks(shm(3) + mpi(3))
@pytest.mark.parametrize("cycle", [a_ring_of_receives, a_request_against_a_collective])
def test_a_cycle_through_a_message_warns_once_and_a_thread_can_end_it(cycle):
    def release():
        wait_for_warning(stderr)
        time.sleep(0.3)  # A second warning would appear in this time.
        comm.mpi.Send(ONE, 2)

    with deadlock_delay(), mpijax.world().dup() as comm, capturing_stderr() as stderr:
        thread = threading.Thread(target=release if comm.rank == 0 else None)
        thread.start()
        cycle(comm)
        thread.join()
        warnings = re.findall(r"possible deadlock: .*(?:\n  .*)*", stderr())
    assert len(warnings) == own(1, 0, 0)
    assert all(re.search(calls_of(0, 1, 2), warning) for warning in warnings)


@on_ranks(shm(2) + mpi(2))
def test_python_can_send_while_its_program_waits():
    with deadlock_delay(), mpijax.world().dup() as comm, capturing_stderr() as stderr:
        assert dispatch_count(comm) == 2
        if comm.rank == 1:
            assert mpijax.recv(ONE, 0, comm=MPI.COMM_WORLD) == 1
        count = dispatch_count(comm)
        if comm.rank == 0:
            wait_for_warning(stderr)
            MPI.COMM_WORLD.Send(ONE, 1)
        assert count == 2


@pytest.mark.extended
@on_ranks(shm(2), limit=120)
def test_a_backlog_of_small_messages_is_no_deadlock():
    """Rank 0 waits in a barrier, where it polls MPI rarely, and rank 1 wants the last message."""
    count = 8000

    def post(*_):
        return None, mpijax.isend(ONE, 1)

    with deadlock_delay():
        if mpijax.rank() == 0:
            requests = jax.lax.scan(post, None, length=count)[1]
            last = mpijax.isend(2 * ONE, 1, tag=1)
            Path(flag := MPI.COMM_WORLD.recv(source=1)).touch()
        else:
            with tempfile.TemporaryDirectory() as folder:
                MPI.COMM_WORLD.send(flag := f"{folder}/posted", 0)
                while not os.path.exists(flag):  # Waiting in MPI would take the messages.
                    time.sleep(0.02)
            time.sleep(0.5)
            assert mpijax.recv(ONE, 0, tag=1) == 2
        mpijax.barrier()
        if mpijax.rank() == 0:
            jax.lax.map(lambda request: request.wait(), requests)
            last.wait()
        else:
            assert jax.lax.map(lambda _: mpijax.recv(ONE, 0), np.arange(count)).sum() == count


@on_ranks(shm(2) + mpi(2))
@pytest.mark.parametrize("waits_for", ["a message", "a collective"])
def test_a_rank_that_is_stopped_while_it_waits_is_no_deadlock(waits_for):
    """Rank 1's call can finish while rank 1 is stopped, and rank 0 goes on to the next call."""

    def first_call():
        if waits_for == "a collective":
            mpijax.bcast(ONE, 0)
        else:
            mpijax.recv(ONE, 0) if mpijax.rank() else mpijax.send(ONE, 1)

    first_call()
    mpijax.allreduce(1)
    pid = MPI.COMM_WORLD.bcast(os.getpid(), 1)
    with deadlock_delay():
        if mpijax.rank() == 0:
            time.sleep(0.5)
            os.kill(pid, signal.SIGSTOP)
            threading.Timer(0.5, os.kill, [pid, signal.SIGCONT]).start()
        first_call()
        assert mpijax.allreduce(1) == 2


@pytest.mark.extended
@on_ranks(shm(4))
def test_a_slow_rank_is_no_deadlock():
    """Ranks 0 and 1 wait for each other and for rank 2, which waits for any rank: the slow one."""
    with (
        deadlock_delay(),
        mpijax.world().split(own(0, 0, 0, 1)) as comm,
        capturing_stderr() as stderr,
    ):
        if mpijax.rank() == 3:
            time.sleep(1)
            mpijax.send(5, 2)
        total = mpijax.allreduce(mpijax.recv(0) if mpijax.rank() == 2 else 0, comm=comm)
        assert total == own(5, 5, 5, 0) and "deadlock" not in stderr()


@pytest.mark.extended
@on_ranks(shm(3) + mpi(3) + nodes("0,0,1,1"), limit=120)
def test_a_random_correct_program_finishes():
    run_program(seed=mpijax.size() + mpijax.config.shm * 10)
