"""Where the time goes. Only the attribution of delays is tested, which are far above any noise."""

import gc
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from harness.jobs import mpi, on_ranks, sharded, shm
from harness.launch import run, write_script
from harness.ranks import MPI, mpijax


def next_line():
    return f"test_profile.py:{sys._getframe(1).f_lineno + 1}"


def by_function(profile):
    return {row.function: row for row in profile.rows}


@on_ranks(shm(3) + mpi(2))
def test_rows_tell_waiting_from_moving_and_name_the_late_rank():
    rank, x, lines = mpijax.rank(), jnp.ones(1000), {}

    @mpijax.jit
    def step(x):
        lines["logsumexp"] = next_line()
        x = x - mpijax.logsumexp(x)
        lines["grad"] = next_line()
        return mpijax.grad(jnp.sum, replicated=True)(x)

    def work(delay):
        for _ in range(3):
            time.sleep(delay * (rank == 1))
            lines["bcast"] = next_line()
            mpijax.bcast(x)
            step(x).block_until_ready()
        time.sleep(delay * (rank == 0))
        mpijax.send(x, 1) if rank == 0 else mpijax.recv(x, 0 if rank == 1 else None)
        mpijax.bcast_object("done")

    work(0)
    gc.collect()  # A collection during the profile could delay a rank by as much as the sleeps do.
    with mpijax.profile() as profile:
        work(0.5)
    mpijax.bcast(x)
    rows = by_function(profile)
    assert set(rows) == {*lines, "send", "recv", "bcast_object"}
    assert {name: (rows[name].site, rows[name].calls) for name in lines} == {
        name: (line, 3) for name, line in lines.items()
    }
    late = rows["bcast"]
    assert (late.bytes, late.slowest_rank, rows["recv"].slowest_rank) == (12_000, 1, 0)
    assert late.waiting > 0.5 > late.moving > 0 and rows["recv"].waiting > rows["recv"].moving
    assert profile.rows[0] == late and "rank 1" in str(profile).splitlines()[2]
    assert MPI.COMM_WORLD.allgather(profile.rows) == [profile.rows] * mpijax.size()


@on_ranks(shm(3))
def test_groups_nesting_and_errors():
    pair = mpijax.world().group([2, 0])
    if pair:
        with mpijax.profile(comm=pair) as outer:
            mpijax.allreduce(1)  # with a rank that takes no profile
            with mpijax.profile(comm=pair) as inner:
                mpijax.barrier(comm=pair)
        assert set(by_function(inner)) == {"barrier"} and inner.ranks == 2
        assert {"allreduce", "barrier"} <= set(by_function(outer))
        pair.free()
    else:
        mpijax.allreduce(1)
    with pytest.raises(KeyError), mpijax.profile() as unfinished:
        raise KeyError
    assert unfinished.rows == [] and mpijax.allreduce(1) == 3


@on_ranks(sharded(2))
def test_a_sharded_program_is_covered():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    split = jax.NamedSharding(mesh, jax.P("i"))
    x = jax.make_array_from_callback((2, 8), split, lambda _: jnp.ones((1, 8)))
    with mpijax.profile() as profile:
        jax.jit(lambda x: x.sum(0))(x)
    assert [row[:4] for row in profile.rows] == [("a sharded program", "all-reduce", 1, 32)]


@on_ranks(shm(2))
def test_jax_profiler_shows_the_name_that_was_called():
    step = jax.jit(lambda x: mpijax.logsumexp(x) + mpijax.linalg.vdot(x, x))
    with tempfile.TemporaryDirectory() as folder:
        step(jnp.ones(3))
        with jax.profiler.trace(folder):
            step(jnp.ones(3)).block_until_ready()
        (trace,) = Path(folder).rglob("*.trace.json.gz")
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    names = {e["name"].partition(".")[0] for e in events if "hlo_op" in e.get("args", {})}
    assert {"logsumexp", "vdot"} <= names and "mpijax_allreduce" not in names


@pytest.mark.extended
def test_the_setting_prints_one_table_at_exit(tmp_path):
    source = "mpijax.allreduce(1.0); time.sleep(rank); rank and mpijax.send(1, None)"
    report = run(2, [write_script(tmp_path, source)], profile=1).succeeded().stderr
    assert report.count("mpijax profile of 2 rank(s)") == 1
    assert "job.py:6  allreduce" in report and "job.py:6  send" in report
