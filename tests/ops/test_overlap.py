"""What goes on while a rank is busy elsewhere. Files tell how far the other ranks have come."""

import contextlib
import re
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import hosts, mpi, nodes, on_ranks, shm
from harness.launch import run, write_script
from harness.ranks import MPI, assert_close, everyones, mpijax, own


@contextlib.contextmanager
def shared_folder():
    mpijax.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        yield Path(MPI.COMM_WORLD.bcast(folder))
        mpijax.barrier()


def wait_for(file):
    deadline = time.monotonic() + 20
    while not file.exists():
        assert time.monotonic() < deadline, f"nobody got as far as {file.name}"
        time.sleep(0.01)


def start(kind, x):
    rank, last = mpijax.rank(), mpijax.size() - 1
    if kind == "iallreduce":
        return mpijax.iallreduce(x)
    sender, receiver = (0, last) if kind == "isend" else (last, 0)
    if rank == sender:
        return mpijax.isend(x, receiver)
    return mpijax.irecv(x, sender if rank == receiver else None)


@on_ranks(shm(2) + nodes("0,1,0,1") + hosts(4))
@pytest.mark.parametrize("kind", ["iallreduce", "isend", "irecv"])
def test_data_moves_during_a_computation_between_start_and_wait(kind):
    """The others start only once rank 0 computes, and that ends only once they have finished."""
    xs, last = everyones((2**20,)), mpijax.size() - 1
    with shared_folder() as folder:

        def compute():
            (folder / "began").touch()
            wait_for(folder / f"finished on {last}")
            return np.float32(7)

        def program(x):
            return start(kind, x).overlap(jax.pure_callback, compute, jnp.float32(0))

        if mpijax.rank() == 0:
            value, output = jax.jit(program)(xs[0])
            assert output == 7
        else:
            wait_for(folder / "began")
            value = start(kind, own(*xs)).wait()
            (folder / f"finished on {mpijax.rank()}").touch()
    if kind == "iallreduce":
        assert_close(value, xs.sum(0))
    elif mpijax.rank() == (last if kind == "isend" else 0):
        assert_close(value, xs[last - mpijax.rank()])


@on_ranks(shm(2))
def test_overlap_under_transformations():
    def step(w, x):
        def work(w):
            return {"y": mpijax.allreduce(w * w), "key": jax.random.key(1), "none": None}

        total, output = mpijax.iallreduce(x).overlap(work, w)
        return total * output["y"] * (output["key"] == jax.random.key(1))

    ws, xs = jnp.arange(3.0), jnp.full(3, own(1.0, 2.0))
    assert step(2.0, xs[0]) == mpijax.jit(step)(2.0, xs[0]) == 24
    assert_close(jax.vmap(step)(ws, xs), 6 * ws**2)
    tags, me = jnp.arange(2), mpijax.rank()
    for tag in tags:
        mpijax.send(tag + 5, me, tag=tag)
    lanes = jax.vmap(lambda tag: mpijax.irecv(0, me, tag=tag).overlap(mpijax.allreduce, tag))(tags)
    assert_close(lanes, (tags + 5, 2 * tags))
    assert jax.jit(mpijax.grad(step, replicated=True))(2.0, xs[0]) == 24
    request = mpijax.iallreduce(1)
    with pytest.raises(TypeError, match="f must be a function"):
        request.overlap(3)
    assert request.wait() == 2


@on_ranks(shm(2))
def test_the_progress_thread_runs_only_while_something_is_outstanding():
    def wakings():
        tasks = Path("/proc/self/task").iterdir()
        (ours,) = [t for t in tasks if (t / "comm").read_text() == "mpijax-progress\n"]
        status = (ours / "status").read_text()
        return int(re.search(r"\svoluntary_ctxt_switches:\s+(\d+)", status)[1])

    def wakings_in_a_while():
        time.sleep(0.2)
        before = wakings()
        time.sleep(0.2)
        return wakings() - before

    request = mpijax.irecv(0, mpijax.rank())
    assert wakings_in_a_while() > 0
    mpijax.send(5, mpijax.rank())
    assert wakings_in_a_while() == 0
    assert request.wait() == 5


@pytest.mark.extended
def test_without_thread_multiple_it_says_so_once_and_goes_on(tmp_path):
    source = "assert mpijax.wait_all([mpijax.iallreduce(1), mpijax.iallreduce(2)]) == [3, 6]"
    settings = {"MPI4PY_RC_THREAD_LEVEL": "serialized", "nodes": "0,0,1"}
    outcome = run(3, [write_script(tmp_path, source)], **settings).succeeded()
    assert outcome.stderr.count("on rank 0 requests move only during other calls") == 1


@on_ranks(shm(3) + mpi(3) + nodes("0,1,0,1"))
@pytest.mark.parametrize("length", [1, 2**15])
def test_a_shift_does_not_wait_for_a_rank_further_away(length):
    xs, last = everyones((length,)), mpijax.size() - 1
    mpijax.shift(())
    with shared_folder() as folder:
        if mpijax.rank() == last:
            wait_for(folder / "shifted")
        found = mpijax.shift(own(*xs), periodic=False)
        if mpijax.rank() == 0:
            (folder / "shifted").touch()
    assert_close(found, own(0 * xs[0], *xs))


@on_ranks(shm(2))
def test_a_shift_that_one_rank_makes_alone_is_found_at_the_next_collective():
    with mpijax.world().dup() as comm:
        for _ in range(own(2, 1)):
            mpijax.shift(1.0, periodic=False, comm=comm)
        with pytest.raises(RuntimeError, match="(?s)mismatch.*an earlier shift"):
            mpijax.allreduce(1.0, comm=comm)
        mpijax.recover(comm=comm)
        assert mpijax.shift(own(1.0, 2.0), comm=comm) == own(2, 1)
