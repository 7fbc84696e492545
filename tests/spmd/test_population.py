"""A population of global arrays, or of shards, is the population of the whole arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import DEVICES, on_ranks
from harness.meshes import mesh_of, put, whole
from harness.ranks import assert_close, mpijax, random
from jax.sharding import PartitionSpec as P
from numerics.test_population import check_stages, ess_of, run_stages

from .test_statistics import run_placed

pytestmark = pytest.mark.extended
slow = pytest.mark.slow


@on_ranks(DEVICES, x64=True, limit=120)
@pytest.mark.parametrize(
    ("shape", "explicit", "spec", "method"),
    [
        ((), False, None, "systematic"),
        pytest.param((), False, ("i",), "systematic", marks=slow),
        pytest.param((2, 2), True, ("j",), "stratified", marks=slow),
        pytest.param((2, 2), False, None, "multinomial", marks=slow),
        pytest.param((3,), False, (), "multinomial", marks=slow),  # 3 does not divide 64.
    ],
)
def test_a_population_is_the_carry_of_a_scan(shape, explicit, spec, method):
    def run(x, increments, comm):
        step = mpijax.stats.Population.of(x, comm=comm).next_step(x[:, 0].real, most=9, comm=comm)
        return step, *run_stages(jax.random.key(0), x, increments, 0.5, method, comm)

    x, increments = random((64, 2), "complex128"), random((64, 6), "float64", 1)
    increments[:, 2] *= 4  # This leaves a few families, which span the devices.
    out_specs = P(), P(), P(None, "i")
    step, stats, stages = whole(run_placed(run, [x, increments], shape, explicit, spec, out_specs))
    assert 0 < check_stages(stats, stages, x, increments, 0.5, 1e-10) < 5
    assert_close(ess_of(step * x[:, 0].real), 32.0, 1e-10)


@on_ranks(DEVICES, limit=120)
@pytest.mark.parametrize("explicit", [True, pytest.param(False, marks=slow)])
def test_eager_calls_keep_the_sharding_and_report_invalid_weights(explicit):
    mesh, x, key = mesh_of(explicit=explicit), random((64,)), jax.random.key(0)
    start = mpijax.stats.Population.of(put(x, mesh, "i"))
    population = start.reweight(x).resample(key)
    for leaf in jax.tree.leaves((start, population)):
        assert leaf.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("i")), 1)
    stats = population.stats(x)
    assert_close((stats.log_z, stats.mean), (np.log(np.exp(x).mean()), x.mean()))

    stats = start.reweight(np.where(np.arange(64) == 7, np.nan, x)).resample(key).stats(x)
    assert np.isnan(stats[:5]).all() and repr(stats).endswith(" (unreliable)")
    with pytest.raises(ValueError, match="threshold is a share of the particles"):
        start.resample(key, threshold=32)
    with pytest.raises(ValueError, match=r"values has shape \(60,\), but .* the 64 weights"):
        start.stats(x[:60])


@slow
@on_ranks(DEVICES, limit=120)
def test_one_spec_passes_a_population_through_a_while_loop_in_shard_map():
    mesh, x = mesh_of(), random((4000,))

    @jax.jit
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P("i"), out_specs=(P("i"), P()))
    def temper(population):
        def stage(state):
            population, beta, stages = state
            log_likelihood = -8 * population.particles**2
            step = population.next_step(log_likelihood, ess_fraction=0.8, most=1 - beta)
            key = jax.random.fold_in(jax.random.key(0), stages)
            population = population.reweight(step * log_likelihood).resample(key, threshold=0.7)
            return population, beta + step, stages + 1

        first = population, jnp.zeros(()), 0
        population, *rest = jax.lax.while_loop(lambda state: state[1] < 1, stage, first)
        return population, rest

    population, (beta, stages) = temper(mpijax.stats.Population.of(put(x, mesh, "i")))
    stats = population.stats()
    assert beta == 1 and 2 < stages < 10 and stats.reliable
    assert abs(stats.log_z + np.log(17) / 2) < 3 * stats.log_z_error < 0.1
