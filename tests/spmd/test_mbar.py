"""MBAR of global arrays and of shards is that of the whole arrays."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from harness.jobs import DEVICES, on_ranks
from harness.meshes import mesh_of, put, whole
from harness.ranks import assert_close, mpijax
from jax.sharding import PartitionSpec as P
from numerics import wells

from .test_statistics import run_placed

slow = pytest.mark.slow
X, STATE = wells.draw(wells.COUNTS * 2)


def estimates(x, state, comm):
    fit = mpijax.stats.mbar(wells.energies(x), state, comm=comm)
    u_target = wells.target(x)
    reweighted = fit.free_energy(u_target), fit.expectation({"x": x}, u_target)
    return (fit.free_energies, 1e4 * fit.covariance, reweighted), fit.log_weights(u_target)


@pytest.mark.extended
@on_ranks(DEVICES, x64=True, limit=180)
@pytest.mark.parametrize(
    ("layout", "shape", "explicit", "spec"),
    [
        ((-1,), (2, 2), True, ("j",)),
        pytest.param((-1,), (2, 2), False, None, marks=slow),
        pytest.param((-1,), (), False, ("i",), marks=slow),
        pytest.param((42, -1), (2,), False, None, marks=slow),
        pytest.param((42, -1), (), False, (), marks=slow),  # The mesh does not divide the chains.
    ],
)
def test_results_are_those_of_one_device(layout, shape, explicit, spec):
    arrays = X.reshape(layout), STATE.reshape(layout)
    found = run_placed(estimates, arrays, shape, explicit, spec, (P(), P("i")))
    assert_close(found, jax.jit(estimates, static_argnums=2)(*arrays, None), 1e-10)


@slow
@on_ranks(DEVICES, x64=True, limit=180)
def test_an_eager_fit_keeps_its_samples_sharded():
    mesh = mesh_of()
    u, u_target = put((wells.energies(X), wells.target(X)), mesh, "i")
    fit = mpijax.stats.mbar(u, STATE)
    log_w = fit.log_weights(u_target)
    assert log_w.sharding.is_equivalent_to(u_target.sharding, 1)
    assert fit.free_energies.sharding.is_fully_replicated
    assert_close(whole(log_w), pickle.loads(pickle.dumps(fit)).log_weights(wells.target(X)))


@slow
@on_ranks(DEVICES, x64=True, limit=300)
@pytest.mark.parametrize("spec", [("i",), None])
def test_gradients_are_those_of_one_device(spec):
    def slope(x, state, comm):
        def loss(scale):
            free_energies, covariance, (free, mean) = estimates(scale * x, state, comm)[0]
            return jnp.sum(free_energies) + covariance[1, 2] + free.mean + mean.mean["x"]

        return jax.grad(loss)(1.0)

    found = run_placed(slope, (X, STATE), (), False, spec)
    assert_close(found, jax.jit(slope, static_argnums=2)(X, STATE, None), 1e-10)
