"""Importing and exiting."""

import pytest
from harness.launch import run, write_script


def test_without_a_launcher_there_is_one_rank(tmp_path):
    script = "print(rank, mpijax.size(), mpijax.local_rank(), mpijax.allreduce(2.0))"
    assert run(None, [write_script(tmp_path, script)]).succeeded().stdout == "0 1 0 2.0\n"


def test_without_mpi_the_error_says_what_to_install(tmp_path):
    outcome = run(None, ["-c", "import mpijax"], MPI4PY_LIBMPI=tmp_path / "missing.so")
    assert outcome.status == 1
    assert "ImportError: mpijax found no MPI library" in outcome.stderr
    assert "pip install mpich" in outcome.stderr


@pytest.mark.parametrize("shm, route", [((1, 1), "shm"), ((0, 0), "mpi"), ((1, 0), "mpi")])
def test_the_ranks_agree_on_a_transport(tmp_path, shm, route):
    script = f"""
        import os
        from mpi4py import MPI
        os.environ["MPIJAX_SHM"] = str({shm}[MPI.COMM_WORLD.rank])
        import mpijax
        assert mpijax.world().transport == "{route}"
        assert mpijax.local_rank() == mpijax.rank()
        assert mpijax.allreduce(1) == 2
    """
    run(2, [write_script(tmp_path, script, prelude="")]).succeeded()


@pytest.mark.parametrize("ending", ["", "MPI.Finalize()"])
def test_queued_work_finishes_before_mpi_does(tmp_path, ending):
    script = f"""
        @jax.jit
        def f(matrix):
            matrix = jax.lax.fori_loop(0, 60 * rank, lambda _, m: jnp.cos(m @ m), matrix)
            return mpijax.allreduce(1 + 0 * matrix[0, 0])

        total = f(jnp.ones((500, 500)))
        if rank == 0:
            print(total)
        {ending}
    """
    assert run(2, [write_script(tmp_path, script)], shm=0).succeeded().stdout == "2.0\n"


def test_an_mpi_error_becomes_an_exception(tmp_path):
    script = """
        try:
            mpijax.bcast(np.ones(2 if rank else 8))
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    assert "MPI_Bcast failed" in run(2, [write_script(tmp_path, script)], shm=0).succeeded().stdout


def test_reducing_a_donated_gibibyte_needs_no_copy(tmp_path):
    script = """
        import resource
        x = jax.jit(lambda: jnp.ones(2**28))().block_until_ready()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        x = jax.jit(mpijax.allreduce, donate_argnums=0)(x).block_until_ready()
        added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
        assert added < 64 * 1024, f"{added} KiB"
        assert np.asarray(x).min() == np.asarray(x).max() == 2
    """
    run(2, [write_script(tmp_path, script)]).succeeded()
