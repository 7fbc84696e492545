"""assert_replicated, strict mode and the names of communicators."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import fake_gpu, mpi, on_ranks, shm
from harness.ranks import assert_close, collectives_in, mpijax, own


@contextlib.contextmanager
def strict():
    mpijax.config.strict = True
    yield
    mpijax.config.strict = False


@on_ranks(shm(3) + mpi(3) + fake_gpu("staged"))
def test_all_ranks_learn_which_leaf_differs_and_where():
    same = {"key": jax.random.key(1), "nan": np.full(3, np.nan), "none": jnp.zeros(0), "n": 3}
    almost = np.ones(10**5, np.float32)
    almost[-1] = own(1, 1 + 2**-23, 1)
    holders = r"x\['w'\]\[1\] is not replicated.*one value on ranks 0, 2, another on rank 1"
    for check in (mpijax.assert_replicated, jax.jit(mpijax.assert_replicated)):
        check(same)
        with pytest.raises(RuntimeError, match=holders):
            check(same | {"w": [1.0, almost]})
            mpijax.synchronize()
    with pytest.raises(RuntimeError, match="x is not replicated"):
        mpijax.assert_replicated(own(0.0, 0.0, -0.0))
    mpijax.assert_replicated([jnp.tanh, "adam", None])
    with pytest.raises(RuntimeError, match=r"x\[1\] is not replicated"):
        mpijax.assert_replicated([jnp.tanh, own("adam", "sgd", "sgd")])


@on_ranks(shm(2))
def test_it_works_under_transformations():
    def double(x):
        mpijax.assert_replicated(x)
        return 2 * x

    x = jnp.arange(3.0)
    assert_close(jax.jvp(double, (x,), (x * mpijax.rank(),))[1], 2 * x * mpijax.rank())
    assert_close(jax.vmap(jax.grad(double))(x), np.full(3, 2))
    assert_close(jax.linear_transpose(double, x)(x)[0], 2 * x)
    with pytest.raises(RuntimeError, match="not replicated"):
        jax.jit(jax.vmap(jax.grad(double)))(x.at[2].add(mpijax.rank())).block_until_ready()


@on_ranks(shm(2) + mpi(2))
def test_strict_mode_tells_lines_apart():
    def loss(comm):
        return mpijax.allreduce(1.0, comm=comm)

    def accuracy(comm):
        return mpijax.allreduce(100.0, comm=comm)

    with strict(), mpijax.world().dup() as comm:
        assert (loss(comm), jax.jit(accuracy)(comm)) == (2, 200)
        with pytest.raises(RuntimeError, match="(?s)mismatch.*from the same lines"):
            own(loss, accuracy)(comm)


@on_ranks(shm(2))
def test_strict_mode_catches_parameters_that_drift_apart():
    def loss(theta):
        return mpijax.mean((theta - own(1.0, 3.0)) ** 2)

    marked = jax.jit(jax.grad(lambda theta: loss(mpijax.replicated(theta))))
    drifted = 0.0 - 0.1 * jax.grad(loss)(0.0)
    marked(drifted)
    assert "assert_replicated" not in collectives_in(marked, drifted)
    with strict():
        for gradient in (marked, mpijax.grad(loss, replicated=True)):
            assert gradient(0.0) == -4
            with pytest.raises(RuntimeError, match="(x|argument 0) is not replicated"):
                gradient(drifted).block_until_ready()
        mpijax.grad(loss, replicated=False)(drifted)


@on_ranks(shm(2))
def test_messages_use_a_communicators_name():
    world = mpijax.world()
    with world.dup("walkers") as walkers, world.split(0, name="rows") as rows:
        assert (world.name, walkers.name, walkers.rank) == ("world", "walkers", world.rank)
        assert "'rows'" in repr(rows)
        with pytest.raises(RuntimeError, match="on communicator 'rows': mismatch"):
            mpijax.allreduce(own(1, 1.0), comm=rows)
    with pytest.raises(ValueError, match="comm is walkers, which has been freed"):
        mpijax.barrier(comm=walkers)
    with pytest.raises(TypeError, match="name must be a string"):
        world.dup(3)
