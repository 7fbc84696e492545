"""The order of XLA's collectives holds across Python threads and the compilation cache."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from harness.jobs import on_ranks, sharded
from harness.launch import run, write_script
from harness.ranks import MPI, mpijax
from jax import lax

from .test_sharding import mapped, mesh_of


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def late_sum():
    """Returns a function that dispatches a sum, which is too long for XLA to run inline."""
    program = mapped(lambda m: lax.psum((m @ m)[0, 0], "i"), mesh_of())
    matrices = np.ones((2, 200, 200), np.float32)
    program(matrices).block_until_ready()  # From now on, JAX's C++ dispatch path has the program.

    def dispatch():
        time.sleep(0.3 * mpijax.rank())
        return program(matrices)

    return dispatch


@on_ranks(sharded(2))
def test_waits_cover_the_program_of_a_thread_that_has_ended():
    dispatch = late_sum()
    for wait in 2 * [mpijax.synchronize, lambda: mpijax.allreduce(1.0)]:
        total = in_thread(dispatch)
        wait()
        assert total.is_ready() and total.addressable_data(0)[0] == 400


@on_ranks(sharded(2))
def test_a_new_thread_follows_the_program_of_the_main_thread():
    dispatch = late_sum()
    mpijax.synchronize()
    first = dispatch()
    assert in_thread(mpijax.allreduce, 1.0) == 2 and first.is_ready()
    first, second = dispatch(), in_thread(dispatch)
    assert second.addressable_data(0)[0] == 400 and first.is_ready()


@on_ranks(sharded(2))
def test_a_thread_may_compile_and_compute_while_a_collective_waits():
    def work():
        total = jax.shard_map(
            lambda x: lax.psum(x, "i"), mesh=mesh_of((1, 0)), in_specs=jax.P("i"), out_specs=jax.P()
        )
        jax.jit(total).lower(jax.ShapeDtypeStruct((2,), "float32")).compile()
        return jax.jit(lambda m: m @ m)(np.ones((200, 200), np.float32)).block_until_ready()

    dispatch = late_sum()
    if mpijax.rank() == 1:
        MPI.COMM_WORLD.recv(source=0)
    total = dispatch()
    if mpijax.rank() == 0:
        assert np.asarray(in_thread(work))[0, 0] == 200 and not total.is_ready()
        MPI.COMM_WORLD.send(None, 1)
    assert total.addressable_data(0)[0] == 400


@pytest.mark.extended
@on_ranks(sharded(2, THREADS=1))
def test_threads_that_race_get_the_right_sums_or_an_error():
    """The job is used by this test alone, because an error leaves its communicator unusable."""
    program = mapped(lambda x: lax.psum(x, "i"), mesh_of())
    program(np.ones(2, np.float32)).block_until_ready()
    outcomes = []

    def work():
        try:
            outcomes.append(float(program(np.ones(2, np.float32)).addressable_data(0)[0]))
        except (RuntimeError, ValueError) as error:
            outcomes.append("two threads are running" in str(error) or error)

    time.sleep(0.5 * mpijax.rank())
    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(outcomes) == 2 and set(outcomes) <= {2.0, True}, outcomes


@pytest.mark.extended
def test_the_cache_serves_only_programs_whose_order_it_keeps(tmp_path):
    source = """
        from jax import lax
        from jax.sharding import PartitionSpec as P
        mesh, hits = jax.sharding.Mesh(jax.devices(), "i"), []
        x = jax.device_put(np.ones(2), jax.NamedSharding(mesh, P("i")))
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))

        def flat(x):
            return lax.psum(x, "i")

        def looping(x):
            return flat(x + 1) + lax.fori_loop(0, 3, lambda _, y: flat(y), x)

        def is_cached(f, expected):
            for _ in range(2):
                jax.clear_caches(), hits.clear(), MPI.COMM_WORLD.Barrier()
                f_all = jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=P(), check_vma=False)
                total = jax.jit(f_all)(x)
                was_hit = any(hits)
                assert np.asarray(total.addressable_data(0)) == expected
            return was_hit

        found = is_cached(flat, 2), is_cached(looping, 12)
        assert rank or found == (True, jax.__version_info__ >= (0, 12, 2))
    """
    script = write_script(tmp_path, source)
    run(2, ["-m", "mpijax_run", script], JAX_COMPILATION_CACHE_DIR=tmp_path / "cache").succeeded()


@pytest.mark.extended
def test_float16_with_a_cold_cache_a_warm_cache_and_the_cache_of_a_job_without_mpijax(tmp_path):
    source = """
        from jax._src import compiler
        from jax.sharding import PartitionSpec as P
        mesh, compilations = jax.sharding.Mesh(jax.devices(), "i"), []
        host, split = np.arange(8, dtype=np.float16).reshape(2, 4), jax.NamedSharding(mesh, P("i"))
        x = jax.make_array_from_callback(host.shape, split, host.__getitem__)
        with_pass = compiler.backend_compile_and_load

        def counted(*args, **kwargs):
            compilations.append(args)
            return with_pass(*args, **kwargs)

        def program(factor):
            jax.clear_caches(), compilations.clear(), MPI.COMM_WORLD.Barrier()
            whole = jax.NamedSharding(mesh, P())
            return jax.jit(lambda x: (x.max(0), factor * x), out_shardings=whole)

        def is_compiled(factor):
            largest, gathered = program(factor)(x)
            assert (np.asarray(largest) == host.max(0)).all()
            assert (np.asarray(gathered) == factor * host).all()
            return bool(compilations)

        # Fill the cache as a job on Gloo would. Such an executable cannot be loaded here.
        compiler.backend_compile_and_load = with_pass.__wrapped__
        try:
            program(2)(x)
        except TypeError as error:
            assert "compiled without mpijax's compiler pass" in str(error)
        else:
            raise AssertionError("a float16 collective was loaded")

        compiler.backend_compile_and_load = counted
        found = is_compiled(3), is_compiled(3), is_compiled(2)
        assert rank or found == (True, False, True), found
    """
    script = write_script(tmp_path, source)
    run(2, ["-m", "mpijax_run", script], JAX_COMPILATION_CACHE_DIR=tmp_path / "cache").succeeded()
