"""Groups, borrowed communicators and their lifetimes."""

import copy
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.catalogue import catalogue
from harness.jobs import mpi, on_ranks, shm
from harness.memory import MOST_BYTES_PER_CALL, growth_per_call
from harness.pool import Job
from harness.ranks import MPI, assert_close, everyones, mpijax, own


@on_ranks(shm(4) + mpi(3))
def test_split():
    rank, world = mpijax.rank(), mpijax.world()
    members = [r for r in reversed(range(world.size)) if r % 2 == rank % 2]
    with world.split(rank % 2, key=-rank) as half:
        assert (half.rank, half.local_rank, half.size) == (*[members.index(rank)] * 2, len(members))
        assert [half.to_world(r) for r in range(half.size)] == members
        assert (half.from_world(rank), half.from_world(1 - rank % 2)) == (half.rank, None)
        assert mpijax.allgather(rank, comm=half).tolist() == members
    alone = world.split(None if rank else 5)
    assert (alone is None) == (rank > 0)
    if alone:
        alone.free()


@on_ranks(shm(4))
def test_every_operation_on_a_group():
    xs, group = everyones((3, 2))[:3], mpijax.world().group([3, 0, 2])
    if mpijax.rank() == 1:
        assert group is None
        return
    with group:
        assert group.rank == own(1, None, 2, 0)
        entries = catalogue(group).values()
        ours = jax.jit(lambda x: [entry.call(x) for entry in entries])(xs[group.rank])
        assert_close(ours, jax.jit(lambda xs: [e.model(xs, group.rank) for e in entries])(xs))


@on_ranks(shm(2))
def test_a_comm_is_an_argument_of_a_jitted_function():
    def total(x, comm):
        return mpijax.allreduce(x, comm=comm)

    with mpijax.Comm(MPI.COMM_SELF) as alone, mpijax.Comm(MPI.COMM_WORLD) as both:
        assert len({alone, both, mpijax.world(), mpijax.world()}) == 3
        for jitted in (jax.jit(total), jax.jit(total, static_argnums=1)):
            assert (jitted(1, alone), jitted(1, both), jitted(1, alone)) == (1, 2, 1)
        assert both.mpi != MPI.COMM_WORLD and both.mpi.allreduce(1) == 2


@on_ranks(shm(2))
def test_a_borrowed_communicator_meets_mpi4py():
    ring = MPI.COMM_WORLD.Create_cart([2], periods=[True])
    if mpijax.rank() == 0:  # only this rank wraps it, so wrapping cannot have communicated
        jax.jit(lambda: mpijax.send(jnp.arange(3.0), ring.Shift(0, 1)[1], tag=4, comm=ring))()
        mpijax.synchronize()
    else:
        ring.Recv(arrived := np.zeros(3, np.float32), 0, tag=4)
        assert arrived.tolist() == [0, 1, 2]
    assert mpijax.allreduce(1, comm=ring) == 2
    ring.Free()


@on_ranks(shm(2) + mpi(2))
@pytest.mark.parametrize("borrowed", [False, True])
def test_a_freed_communicator_is_an_error(borrowed):
    comm = MPI.COMM_WORLD.Dup() if borrowed else mpijax.Comm(MPI.COMM_WORLD)

    @jax.jit
    def total(matrix):
        matrix = jax.lax.fori_loop(0, 20 * mpijax.rank(), lambda _, m: jnp.cos(m @ m), matrix)
        return mpijax.allreduce(1 + 0 * matrix[0, 0], comm=comm)

    queued = total(matrix := jnp.ones((300, 300)))
    comm.Free() if borrowed else comm.free()
    assert queued == 2
    with mpijax.Comm(MPI.COMM_WORLD):  # which is likely to get the same handle
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"communicator \d+ has been freed"):
            total(matrix).block_until_ready()
        with pytest.raises(ValueError, match="has been freed"):
            mpijax.barrier(comm=comm)


# UCX, under MPI, would keep 150 bytes for every munmap that anything in the process makes.
@pytest.mark.extended
@on_ranks([Job("shm-without-ucx-hooks", 2, (("UCX_MEM_EVENTS", "no"),))])
def test_making_and_freeing_communicators_leaks_nothing():
    def cycle(rounds):
        for _ in range(rounds):
            mpijax.world().split(0).free()

    def held():
        with open("/proc/self/maps") as maps:
            return maps.read().count(f"{mpijax.config.shm_dir}/"), len(os.listdir("/proc/self/fd"))

    cycle(200)
    before = held()
    assert growth_per_call(cycle, 2500) < MOST_BYTES_PER_CALL  # more than MPICH has ids for
    assert held() == before


@on_ranks(shm(2))
def test_a_communicator_holds_no_file_descriptor():
    before = len(os.listdir("/proc/self/fd"))
    comms = [mpijax.world().split(0) for _ in range(50)]
    assert {comm.transport for comm in comms} == {"shm"}
    assert len(os.listdir("/proc/self/fd")) == before
    for comm in comms:
        comm.free()


@on_ranks(shm(2))
def test_one_rank_alone_may_ask_for_the_transport():
    with mpijax.world().split(0) as comm:
        for setting, value, route in [("check", True, "shm"), ("shm", False, "mpi")]:
            mpijax.config.update(setting, value)
            assert mpijax.rank() == 1 or comm.transport == route
            mpijax.config.update(setting, not value)


@on_ranks(shm(2))
def test_only_the_world_can_be_pickled():
    assert pickle.loads(pickle.dumps({"comm": mpijax.world()}))["comm"] is mpijax.world()
    with mpijax.world().split(0) as comm:
        assert copy.copy(comm) is copy.deepcopy(comm) is comm
        with pytest.raises(TypeError, match="its ranks must make it together"):
            pickle.dumps(comm)


@on_ranks(shm(2))
def test_misuse_is_refused():
    world = mpijax.world()
    for call, kind, message in [
        (world.free, ValueError, "cannot be freed"),
        (lambda: world.split(-1), ValueError, "color=-1"),
        (lambda: world.group([0, 0]), ValueError, "names a rank twice"),
        (lambda: world.group([2]), ValueError, "ranks=2 is not a rank"),
        (lambda: world.to_world(2), ValueError, "rank=2 is not a rank"),
        (lambda: mpijax.Comm(MPI.COMM_NULL), ValueError, "COMM_NULL"),
        (jax.jit(lambda: world.split(0)), RuntimeError, "cannot run under a JAX transformation"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    with world.split(0) as comm:
        request = mpijax.iallreduce(1, comm=comm)
        with pytest.raises(RuntimeError, match="wait for iallreduce"):
            comm.free()
        assert request.wait() == 2
