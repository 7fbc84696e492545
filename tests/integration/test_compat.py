"""mpijax.compat.mpi4jax, against known values and side by side with mpi4jax if it is installed."""

import importlib.util
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.launch import run, write_script
from harness.ranks import MPI, assert_close, assert_identical, mpijax, own

needs_mpi4jax = pytest.mark.skipif(
    not importlib.util.find_spec("mpi4jax"), reason="`make test-compat` installs mpi4jax"
)


def keep_larger(left, right, datatype):
    left, right = np.frombuffer(left, np.float32), np.frombuffer(right, np.float32)
    right[:] = np.where(abs(left) > abs(right), left, right)


def results(api, wrap):
    """All twelve operations, and the derivatives, on two ranks."""
    rank, status, larger = (
        MPI.COMM_WORLD.rank,
        MPI.Status(),
        MPI.Op.Create(keep_larger, commute=True),
    )
    comm, x = MPI.COMM_WORLD.Dup(), jnp.array(own([-5.0, 2.0], [3.0, 4.0]))

    def total(x):
        return api.allreduce(x, MPI.SUM)

    def program(x):
        api.barrier()
        message = api.recv(x, status=status) if rank else (api.send(x, 1, tag=7) or None)
        return {
            "allreduce": [api.allreduce(x, op, comm=comm) for op in (MPI.SUM, MPI.MAX, larger)],
            "allgather": api.allgather(x),
            "alltoall": api.alltoall(x),
            "bcast": api.bcast(x, 1),
            "gather": api.gather(x, 0),
            "reduce": api.reduce(x, MPI.PROD, 0),
            "scan": api.scan(x, MPI.SUM),
            "scatter": api.scatter(own(x, x[0]), 0),
            "message": message,
            "sendrecv": api.sendrecv(x, x, 1 - rank, 1 - rank, sendtag=rank),
            "jvp": jax.jvp(total, (x,), (x,))[1],
            "grad": jax.grad(lambda x: (total(x) ** 2).sum())(x),
            "transposed twice": jax.linear_transpose(
                lambda y: jax.linear_transpose(total, x)(y)[0], x
            )(x)[0],
            "grad of sendrecv": jax.grad(
                lambda x: (rank + 1) * api.sendrecv(x, x, 1 - rank, 1 - rank).sum()
            )(x),
        }

    found = jax.block_until_ready(wrap(program)(x))
    return found | {
        "status": (status.source, status.tag, status.Get_count(MPI.FLOAT)) if rank else None
    }


@on_ranks(shm(2))
@pytest.mark.parametrize("jitted", [False, True])
def test_known_values(jitted):
    expected = {
        "allreduce": [np.array(values) for values in ([-2, 6], [3, 4], [-5, 4])],
        "allgather": [[-5, 2], [3, 4]],
        "alltoall": own([-5, 3], [2, 4]),
        "bcast": [3, 4],
        "gather": own([[-5, 2], [3, 4]], [3, 4]),
        "reduce": own([-15, 8], [3, 4]),
        "scan": own([-5, 2], [-2, 6]),
        "scatter": own(-5, 2),
        "message": own(None, [-5, 2]),
        "sendrecv": own([3, 4], [-5, 2]),
        "jvp": [-2, 6],
        "grad": [-4, 12],
        "transposed twice": [-2, 6],
        "grad of sendrecv": own([2, 2], [1, 1]),
        "status": own(None, (0, 7, 2)),
    }
    as_arrays = {
        k: np.array(v) if isinstance(v, list) and k != "allreduce" else v
        for k, v in expected.items()
    }
    assert_close(results(mpijax.compat.mpi4jax, jax.jit if jitted else lambda f: f), as_arrays)


@needs_mpi4jax
@on_ranks(shm(2))
def test_side_by_side():
    import mpi4jax

    ours = mpijax.compat.mpi4jax
    assert sorted(ours.__all__) == sorted(mpi4jax.__all__)
    for name in ours.__all__:
        mine, theirs = (
            inspect.signature(getattr(api, name)).parameters.values() for api in (ours, mpi4jax)
        )
        for a, b in zip(mine, theirs, strict=True):
            assert (a.name, a.kind) == (b.name, b.kind) and (
                a.name == "token" or a.default == b.default
            )
    assert_identical(results(ours, jax.jit), results(mpi4jax, jax.jit))
    for api in (ours, mpi4jax):
        with pytest.raises(RuntimeError, match="token"):
            api.barrier(token=None)


@pytest.mark.extended
def test_install_and_the_environment(tmp_path):
    source = """
        mpijax.compat.install()
        from mpi4jax import allreduce
        assert allreduce(1, op=MPI.SUM) == 2 and mpijax.config.gpu_transport == "staged"
    """
    outcome = run(2, [write_script(tmp_path, source)], MPI4JAX_DEBUG=1, MPI4JAX_USE_CUDA_MPI=0)
    assert "mpijax: rank 1: allreduce(int32[]" in outcome.succeeded().stderr


VEROS = """
import sys
import numpy as np
backend = sys.argv[1]
if backend == "jax":
    import mpijax
    mpijax.compat.install()
from veros import runtime_settings
runtime_settings.update(backend=backend, diskless_mode=True, linear_solver="scipy")
runtime_settings.update(num_proc=(2, 1) if backend == "jax" else (1, 1))
from veros import distributed, runtime_state
from veros.setups.acc import ACCSetup

model = ACCSetup()
model.setup()
for _ in range(5):
    model.step(model.state)
grids = {"temp": ("xt", "yt"), "u": ("xu", "yt"), "psi": ("xu", "yu")}
fields = {
    name: distributed.gather(getattr(model.state.variables, name), model.state.dimensions, grid)
    for name, grid in grids.items()
}
if runtime_state.proc_rank == 0:
    np.savez(backend, **{name: np.asarray(field)[2:-2, 2:-2] for name, field in fields.items()})
"""


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("veros"), reason="`make test-slow` installs Veros")
def test_veros_on_two_ranks_equals_its_numpy_run(tmp_path):
    script = write_script(tmp_path, VEROS, prelude="")
    run(None, [script, "numpy"], cwd=tmp_path, limit=600).succeeded()
    outcome = run(2, [script, "jax"], cwd=tmp_path, limit=900, log=1).succeeded()
    assert "mpijax: rank 1" in outcome.stderr
    ours, theirs = (np.load(tmp_path / f"{name}.npz") for name in ("jax", "numpy"))
    for name in theirs:
        assert abs(ours[name] - theirs[name]).max() < 1e-9 * abs(theirs[name]).max()
