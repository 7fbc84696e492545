"""A public collective that rejects an eager call tells the other ranks; no other function does."""

import inspect
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.public_api import NAMESPACES, public_objects
from harness.ranks import MPI, mpijax

X = np.ones(3, "float32")
# These functions communicate, but an error in them leaves no other rank waiting in a collective.
RETRIABLE = {"init", "recover", "replicated", "use_local_gpu", "jit", "Comm.free", "Grid.free"}


def has_skipped_a_call(comm):
    from mpijax import _native

    return _native.needs_recovery(comm._id)


@on_ranks(shm(2))
@pytest.mark.parametrize("namespace", [*NAMESPACES, "mpijax.compat.mpi4jax"])
def test_every_public_function_is_covered_or_declared_to_be_no_collective(namespace):
    from mpijax._primitive.rejections import LOCAL, POINT_TO_POINT

    wrong = []
    for name, function in public_objects(namespace):
        is_constructor = function in (mpijax.Comm, mpijax.Grid)
        if name.endswith("jit") or not (inspect.isroutine(function) or is_constructor):
            continue  # `jit` takes any keyword, and passes it to JAX later.
        assert pickle.loads(pickle.dumps(function)) == function, name
        with mpijax.world().dup() as comm:
            with pytest.raises(TypeError):
                function(misspelt=None, comm=comm)
            is_covered = has_skipped_a_call(comm)
            mpijax.barrier(comm=comm)  # All ranks have skipped the same call, so they continue.
        declared = function.__qualname__
        says = inspect.getdoc(function).partition("Communication:")[2].split()[0]
        is_local = says == "None." or declared in RETRIABLE
        if is_covered == (declared in LOCAL | POINT_TO_POINT) or is_local != (declared in LOCAL):
            wrong.append(name)
    assert not wrong, "list a function in rejections.py if and only if it is no collective"


REJECTED = {
    "width": lambda grid: grid.exchange(X, -1),
    "global_shape": lambda grid: grid.gather(X, "6"),
    "tol": lambda grid: mpijax.linalg.cg(lambda x: x, X, tol="1e-5", comm=grid.comm),
    "operator": lambda grid: mpijax.linalg.cg(None, X, comm=grid.comm),
    "replicated": lambda grid: mpijax.grad(jnp.sum, replicated="yes", comm=grid.comm),
    "integer input": lambda grid: mpijax.grad(jnp.sum, replicated=True, comm=grid.comm)(1),
    "color": lambda grid: grid.comm.split(-1),
    "shape": lambda grid: mpijax.Grid((5, 5), comm=grid.comm),
    "keyword": lambda grid: mpijax.collectives.bcast(X, rot=0, comm=grid.comm),
    "misspelt comm": lambda grid: mpijax.bcast(X, com=grid.comm),
    "positional comm": lambda grid: mpijax.allreduce(X, "sum", grid.comm),
}


@on_ranks(shm(2))
@pytest.mark.parametrize("case", REJECTED)
def test_a_rank_that_continues_after_a_rejected_call_is_out_of_step(case):
    with mpijax.Grid(1) as grid:
        if mpijax.rank() == 0:
            with pytest.raises((TypeError, ValueError)):
                REJECTED[case](grid)
        MPI.COMM_WORLD.Barrier()
        assert not has_skipped_a_call(mpijax.world())
        with pytest.raises(RuntimeError, match="out of step"):
            mpijax.barrier(comm=grid.comm)
        mpijax.recover(grid.comm)


@on_ranks(shm(2))
def test_errors_of_local_functions_and_of_the_users_functions_concern_no_other_rank():
    def fails(_):
        raise KeyError("the user's own")

    if mpijax.rank() == 0:
        for call in (
            lambda: mpijax.partition(-1),
            lambda: mpijax.world().to_world(9),
            lambda: mpijax.stats.Moments.of("text"),
            lambda: mpijax.grad(fails, replicated=True)(1.0),
        ):
            with pytest.raises((KeyError, TypeError, ValueError)):
                call()
    assert mpijax.grad(lambda x: x * x, replicated=True)(1.0) == 2
