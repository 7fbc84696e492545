"""The statistics of global arrays and of shards are those of the whole arrays."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import DEVICES, on_ranks, sharded
from harness.meshes import mesh_of, put, whole
from harness.ranks import assert_close, mpijax, random
from jax.sharding import PartitionSpec as P
from numerics.test_chain_statistics import ar1
from numerics.test_weighted_statistics import one_process

extended = pytest.mark.extended

# Each case is the shape of the mesh, whether its axes are explicit, and the spec of the samples.
# The spec None stands for a call inside shard_map, with the samples split along "i".
PLACEMENTS = pytest.mark.parametrize(
    ("shape", "explicit", "spec"),
    [
        ((), False, ("i",)),
        pytest.param((2, 2), True, ("j",), marks=extended),
        pytest.param((2, 2), False, None, marks=extended),
        pytest.param((3,), False, (), marks=extended),  # The mesh does not divide the samples.
        pytest.param((1,), False, None, marks=extended),
    ],
)


def run_placed(function, arrays, shape, explicit, spec, out_specs=P()):  # noqa: B008
    """Returns ``function(*arrays, comm)`` under jit, for global arrays or inside shard_map."""
    mesh = mesh_of(*shape, explicit=explicit)
    if spec is not None:
        with jax.set_mesh(mesh if explicit else None):
            return whole(jax.jit(lambda *x: function(*x, None))(*put(arrays, mesh, *spec)))

    def mapped(*x):
        return function(*x, "i")

    return jax.jit(jax.shard_map(mapped, mesh=mesh, in_specs=P("i"), out_specs=out_specs))(*arrays)


def arviz():
    with warnings.catch_warnings(action="ignore"):
        import arviz

    return arviz


@extended
@on_ranks(DEVICES, x64=True, limit=120)
@PLACEMENTS
def test_statistics_of_chains_are_arvizs(shape, explicit, spec):
    def statistics(x, comm):
        stats, on = mpijax.stats, {"comm": comm}
        plain, square = stats.chain_stats(x, **on), stats.derived(jnp.square, x, **on)
        running = stats.RunningChains.of(x[:, :32], max_lag=31).update(x[:, 32:]).stats(**on)
        moments = stats.Moments.of(x[:, 0]).update(x[:, 1]).allreduce(**on)
        return (
            [plain.mean, plain.variance, plain.count, plain.r_hat, stats.mcse(x, **on)],
            [stats.rhat(x, **on), stats.ess(x, "tail", **on), square.mean, square.error_of_mean],
            [running.mean, running.variance, moments.mean, moments.variance, moments.count],
        )

    x, az = 1 + ar1(0.5, (8, 64)), arviz()
    expected = (
        [x.mean(), x.var(), x.size, az.rhat(x, method="split"), az.mcse(x)],
        [az.rhat(x), az.ess(x, method="tail"), x.mean() ** 2, 2 * x.mean() * az.mcse(x)],
        [x.mean(), x.var(), x[:, :2].mean(), x[:, :2].var(), 16],
    )
    found = run_placed(statistics, [x], shape, explicit, spec)
    assert_close(found, jax.tree.map(lambda y: np.reshape(y, ()), expected), 1e-9)


@on_ranks(DEVICES, x64=True, limit=120)
@PLACEMENTS
def test_weighted_statistics_and_their_gradients(shape, explicit, spec):
    def statistics(log_w, values, comm):
        def estimates(log_w):
            return tuple(mpijax.stats.importance_stats(log_w, values, comm=comm))

        smoothed, k_hat = mpijax.stats.psis(log_w, max_tail=100, comm=comm)
        slope = jax.grad(lambda log_w: abs(sum(estimates(log_w))))(log_w)
        return (estimates(log_w), k_hat), (smoothed, slope)

    log_w, values = 2 * random((400,), "float64"), random((400,), "complex128", seed=1)
    smoothed, k_hat = arviz().psislw(log_w)
    slope = jax.grad(lambda log_w: abs(sum(one_process(log_w, values))))(log_w)
    found = run_placed(statistics, [log_w, values], shape, explicit, spec, (P(), P("i")))
    assert_close(found, ((one_process(log_w, values), k_hat), (smoothed, slope)), 1e-9)


@on_ranks(DEVICES, limit=120)
@PLACEMENTS
def test_resampling_copies_each_particle_as_its_weight_says(shape, explicit, spec):
    def resampled(log_w, particles, comm):
        def by(method, log_w):
            return mpijax.stats.resample(jax.random.key(0), log_w, particles, method, comm=comm)

        valid, invalid = jax.vmap(lambda w: by("systematic", w))(jnp.stack([log_w, log_w * np.nan]))
        return valid, by("multinomial", log_w), invalid

    w = np.linspace(0, 2, 400, dtype="float32") ** 2
    w[150:350] = 0  # One device has no weight, so that particles have to move far.
    with np.errstate(divide="ignore"):
        arrays = [np.log(w), np.arange(400, dtype="float32")]
    systematic, multinomial, invalid = run_placed(resampled, arrays, shape, explicit, spec, P("i"))
    expected = 400 * w / w.sum()
    assert (abs(np.bincount(np.int32(systematic), minlength=400) - expected) < 1.001).all()
    assert (np.diff(systematic) >= 0).all() and np.isnan(invalid).all()
    assert (w[np.int32(multinomial)] > 0).all()
    assert abs((multinomial >= 350).sum() - expected[350:].sum()) < 4 * np.sqrt(400 * 0.12 * 0.88)


@on_ranks(sharded(2) + DEVICES, limit=120)
def test_eager_statistics_of_complex_chains_combine_with_the_programs_arrays():
    mesh, x = mesh_of(), random((4, 16), "complex64")
    for spec in [("i",), (None, "i")]:
        energies = put(x, mesh, *spec)
        result = mpijax.stats.chain_stats(energies)
        assert_close(whole(energies - result.mean), x - x.mean())
        assert_close((result.variance, result.count), (x.var(), 64))
        assert "±" in repr(result)


@on_ranks(DEVICES, limit=120)
@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=extended)])
def test_accumulators_of_global_arrays_are_carries_of_a_scan(explicit):
    def accumulate(x):
        def step(state, draws):
            return (state[0].update(draws), state[1].update(draws[:, 0])), None

        first = mpijax.stats.RunningChains.of(x[0], max_lag=2), mpijax.stats.Moments.of(x[0, :, 0])
        return jax.lax.scan(step, first, x[1:])[0]

    mesh, x = mesh_of(explicit=explicit), random((5, 8, 3))
    with jax.set_mesh(mesh if explicit else None):
        running, moments = jax.jit(accumulate)(put(x, mesh, None, "i"))
        assert_close(running.stats().variance, x.var())
        assert_close((moments.allreduce().count, moments.variance), (40, x[..., 0].var()))


@on_ranks(sharded(2), limit=120)
def test_local_arrays_stay_local_after_a_mesh_has_been_set():
    x, stats = jnp.arange(4.0) + 4 * mpijax.rank(), mpijax.stats
    chain = x[None]
    with jax.set_mesh(mesh_of()):
        moments = stats.Moments.of(x).update(x)
        assert moments.allreduce().mean == mpijax.mean(moments.mean) == 3.5
        assert stats.RunningChains.of(chain, max_lag=1).stats().mean == 3.5
        assert stats.quantile(x, 0.5) == stats.derived(lambda mean: mean, chain).mean == 3.5
        assert mpijax.sum(mpijax.linalg.cg(lambda v: 2 * v, x)[0]) == pytest.approx(14)
