"""Ranks that wait for each other all raise, and ranks that are only slow do not."""

import re
import time

import jax.numpy as jnp
import pytest
from harness.faults import fails
from harness.jobs import on_ranks, shm
from harness.ranks import mpijax, own


def a_collective_each(a, b):
    mpijax.allreduce(1.0, comm=own(a, b, b))


def a_ring_of_receives(a, _):
    mpijax.recv(1.0, (a.rank + 1) % 3, comm=a)


def a_request_against_a_collective(a, b):
    mpijax.irecv(jnp.ones(10**5), comm=a).wait() if a.rank == 0 else mpijax.barrier(comm=b)


@on_ranks(shm(3))
@pytest.mark.parametrize(
    "cycle", [a_collective_each, a_ring_of_receives, a_request_against_a_collective]
)
def test_all_ranks_of_a_cycle_raise_with_each_ones_call(cycle):
    lines = "".join(rf"\n  rank {r} waits in \w+\(.* at test_deadlocks.py:\d+.*" for r in range(3))
    with (
        mpijax.world().split(0) as a,
        mpijax.world().split(0) as b,
        pytest.raises(RuntimeError, match=f"deadlock: .*{lines}"),
    ):
        cycle(a, b)
    assert mpijax.allreduce(1) == 3


@pytest.mark.extended
@on_ranks(shm(4))
def test_a_slow_rank_is_no_deadlock():
    """Ranks 0 and 1 wait for each other and for rank 2, which waits for any rank: the slow one."""
    with mpijax.world().split(own(0, 0, 0, 1)) as comm:
        if mpijax.rank() == 3:
            time.sleep(3.5)
            mpijax.send(5, 2)
        assert mpijax.allreduce(mpijax.recv(0) if mpijax.rank() == 2 else 0, comm=comm) == own(
            5, 5, 5, 0
        )


@pytest.mark.extended
def test_a_cycle_inside_mpi_ends_the_job(tmp_path):
    source = """
        other = mpijax.world().split(0)
        mpijax.allreduce(1.0) if rank else mpijax.barrier(comm=other)
    """
    report = fails(tmp_path, source, within=8, shm=0).stderr
    assert re.search(
        r"deadlock.*\n  rank 0 waits in barrier.*\n  rank 1 waits in allreduce", report
    )


@pytest.mark.extended
@on_ranks(shm(3))
def test_recovery_outlasts_a_deadlock_of_the_others():
    with mpijax.world().dup() as comm:
        if mpijax.rank():
            with pytest.raises(RuntimeError, match="deadlock"):
                mpijax.recv(0, 3 - mpijax.rank(), comm=comm)
        mpijax.recover(comm)
        assert mpijax.allreduce(1, comm=comm) == 3
