"""Sequential Monte Carlo, against NumPy on the particles of all ranks."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import (
    MPI,
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    collectives_in,
    mpijax,
    own,
    random,
    uneven,
)
from scipy.special import logsumexp, softmax

extended = pytest.mark.extended
METHODS = ["systematic", "stratified", "multinomial"]


def joined(x, axis=0):
    mpijax.synchronize()
    return np.concatenate(MPI.COMM_WORLD.allgather(np.asarray(x)), axis)


def ess_of(log_w):
    return 1 / (softmax(log_w) ** 2).sum()


def one_process(resampled, ancestors, log_w, values):
    """Returns all statistics but ``reliable``.

    ``resampled`` holds the ancestors and the log weights from before each resampling.
    """
    n, stages = len(log_w), [*resampled, (ancestors, log_w)]
    log_z = sum(logsumexp(log_w) - np.log(n) for _, log_w in stages)
    gains = sum(np.bincount(ancestors, softmax(log_w) - 1 / n, n) for ancestors, log_w in stages)
    p, members = softmax(log_w), ancestors == np.unique(ancestors)[:, None]
    values = np.where(p > 0, values.T, 0).T
    mean = p @ values
    error = np.linalg.norm((members * p) @ (values - mean), axis=0)
    effective = 1 / ((members @ p) ** 2).sum()
    return log_z, np.linalg.norm(gains), ess_of(log_w), mean, error, len(members), effective


def run_stages(key, x, increments, threshold, method, comm=None):
    """Reweights by each column of ``increments``, and resamples after all but the last.

    Returns the statistics, and the populations from before and after each resampling.
    """

    def stage(population, inputs):
        before = population.reweight(inputs[1])
        after = before.resample(inputs[0], threshold=threshold, method=method, comm=comm)
        return after, (before, after)

    first = mpijax.stats.Population.of(x, comm=comm)
    keys = jax.random.split(key, increments.shape[1] - 1)
    last, stages = jax.lax.scan(stage, first, (keys, increments.T[:-1]))
    return last.reweight(increments[:, -1]).stats(last.particles, comm=comm), stages


def check_stages(stats, stages, x, increments, threshold, tolerance):
    """Checks the result of ``run_stages``, given the arrays of all ranks."""
    n, resampled = len(x), []
    ancestors, log_w = np.arange(n), np.zeros(n)
    after = stages[1]
    for i, increment in enumerate(increments.T[:-1]):
        log_w = log_w + increment
        if ess_of(log_w) < threshold * n:
            resampled.append((ancestors, log_w))
            assert set(after.ancestors[i]) <= set(ancestors[log_w > -np.inf])
            ancestors, log_w = after.ancestors[i], np.zeros(n)
        assert (np.diff(ancestors) >= 0).all()
        assert_close((after.ancestors[i], after.log_weights[i]), (ancestors, log_w), tolerance)
        assert (after.particles[i] == x[ancestors]).all()
    expected = one_process(resampled, ancestors, log_w + increments[:, -1], x[ancestors])
    assert_close(tuple(stats[:-1]), expected, tolerance)
    return len(resampled)


@on_ranks(shm(2), x64=True)
def test_a_stage_of_tempering_equals_one_process():
    x, key = random((300,), "float64"), jax.random.key(0)

    @jax.jit
    def stage(x):
        population = mpijax.stats.Population.of(x)
        step = population.next_step(-8 * x**2, ess_fraction=0.7)
        population = population.reweight(-8 * step * x**2).resample(key)
        population = population.replace(particles=population.particles + 1)
        return step, population, population.stats(population.particles)

    step, population, stats = stage(uneven(x))
    log_w, ancestors = -8 * float(step) * x**2, joined(population.ancestors)
    assert_close(ess_of(log_w), 0.7 * 300, 1e-12)
    assert abs(np.bincount(ancestors, minlength=300) - 300 * softmax(log_w)).max() < 1
    expected = one_process([(np.arange(300), log_w)], ancestors, np.zeros(300), x[ancestors] + 1)
    assert_close(tuple(stats), (*expected, True), 1e-10)
    assert "±" in repr(stats) and "unreliable" not in repr(stats)
    assert_identical(pickle.loads(pickle.dumps(population)), population)


@extended
@on_ranks(shm(3), x64=True, limit=120)
@pytest.mark.parametrize(
    ("method", "counts"),
    [
        ("systematic", (17, 0, 43)),
        pytest.param("stratified", (29, 2, 29), marks=pytest.mark.slow),
        ("multinomial", (29, 2, 29)),
    ],
)
def test_families_that_span_ranks_in_a_batch_of_runs(method, counts):
    """The last runs leave one or two families, which reach across the rank in the middle."""
    x, keys = 5 + random((60, 2), "complex128"), jax.random.split(jax.random.key(0), 4)
    increments = random((4, 60, 6), "float64") * np.reshape([0.5, 0.5, 3, 30], (4, 1, 1)) - 1e3
    increments[0, ::7, 2] = increments[1, :20, -1] = -np.inf
    thresholds, mine = np.array([1, 0.6, 0.5, 1]), own(*np.split(np.arange(60), np.cumsum(counts)))
    run = jax.jit(jax.vmap(functools.partial(run_stages, method=method), (0, None, 0, 0)))
    stats, stages = run(keys, x[mine], increments[:, mine], thresholds)
    assert_same_on_all_ranks(stats)
    stages, times = jax.tree.map(lambda leaf: joined(leaf, 2), stages), []
    for i in range(4):
        lane = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], (stats, stages))
        times.append(check_stages(*lane, x, increments[i], thresholds[i], 1e-9))
    assert times[0] == 5 and 0 < times[1] < 5 and stats.ancestors[3] == 1
    assert not stats.reliable[2:].any() and repr(stats).endswith(" (unreliable)")


@pytest.mark.slow
@on_ranks(shm(3), x64=True, limit=120)
@pytest.mark.parametrize("method", METHODS[:2])
def test_the_same_key_gives_the_same_run_on_one_rank(method):
    x, increments = random((60,), "float64"), random((60, 6), "float64", 1)
    run = functools.partial(run_stages, jax.random.key(0), threshold=0.5, method=method)
    stats, stages = jax.jit(run)(uneven(x), uneven(increments))
    with mpijax.world().split(mpijax.rank()) as alone:
        expected = jax.jit(functools.partial(run, comm=alone))(x, increments)
        assert_close((stats, jax.tree.map(lambda leaf: joined(leaf, 1), stages)), expected, 1e-10)


@extended
@on_ranks(shm(3))
def test_next_step_keeps_the_share_at_any_scale():
    log_likelihood, start = (
        -(random((300,)) ** 2),
        mpijax.stats.Population.of(uneven(np.zeros(300))),
    )

    def step(log_likelihood, log_w=np.zeros(300, "float32"), share=0.5, most=1.0):  # noqa: B008
        population = start.reweight(uneven(log_w))
        return float(population.next_step(uneven(log_likelihood), ess_fraction=share, most=most))

    for scale in (10, 1e6, 1e30):
        steep = scale * log_likelihood
        assert ess_of(step(steep) * steep.astype(float)) == pytest.approx(150, 1e-4)
    assert step(1e-3 * log_likelihood) == 1 and step(log_likelihood, most=0.125) == 0.125
    assert step(log_likelihood, most=0.0) == 0 and 1 < step(log_likelihood, most=np.inf) < 10

    # The share is one of the particles, or else of the ESS that is left before the step.
    steep, noise = 50 * log_likelihood, random((300,), seed=1)
    for log_w, target in [(0.3 * noise, 150), (2 * noise, ess_of(2 * noise) / 2)]:
        assert ess_of(log_w + step(steep, log_w, most=100.0) * steep) == pytest.approx(target, 1e-4)
    for dead, target in [(100, 150), (200, 50)]:
        cut = np.where(np.arange(300) < dead, -np.inf, steep)
        assert ess_of(step(cut) * cut) == pytest.approx(target, 1e-4)

    for bad in (np.nan, np.inf):
        assert np.isnan(step(np.where(np.arange(300) == 7, bad, steep)))
    assert np.isnan(
        [step(steep - np.inf), step(steep, noise - np.inf), step(steep, most=np.nan)]
    ).all()
    for options in [{"share": 1.0}, {"share": 0.0}, {"most": -1.0}]:
        with pytest.raises(jax.errors.JaxRuntimeError, match="ess_fraction must be above 0 and"):
            step(steep, **options)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ess_fraction or most"):
        step(steep, most=own(1.0, 1.0, 0.5))


@extended
@on_ranks(shm(2))
def test_extreme_and_invalid_weights_and_values():
    x, key = random((300,)), jax.random.key(0)
    start = mpijax.stats.Population.of(uneven(x))
    log_w = np.where(np.arange(300) % 9, 0.3 * x, -np.inf)
    for offset, scale in [(0, 1), (-1e6, 1e30), (1e4, 1e-30)]:
        shifted, values = np.float32(log_w + offset), np.where(log_w > -np.inf, x, np.inf)
        stats = start.reweight(uneven(shifted)).stats(uneven(values * scale))
        found = stats._replace(mean=stats.mean / scale, error_of_mean=stats.error_of_mean / scale)
        expected = one_process([], np.arange(300), shifted.astype(float), values)
        assert_close(tuple(found), (*expected, True))

    # Equal weights are not resampled, and have no error.
    assert_identical(start.resample(key), start)
    assert (
        repr(start.stats(uneven(x * 0))) == "log Z = 0 ± 0 [ESS=300, ancestors=300], mean = 0 ± 0"
    )
    assert not start.stats(uneven(np.where(np.arange(300) == 7, np.nan, x))).reliable

    one_bad = [np.where(np.arange(300) == 7, bad, x) for bad in (np.nan, np.inf)]
    for bad, log_z in zip([*one_bad, x - np.inf], [np.nan, np.nan, -np.inf], strict=True):
        population = start.reweight(uneven(bad)).resample(key)
        stats = population.stats(population.particles)
        assert_close(stats.log_z, log_z)
        assert np.isnan([stats.log_z_error, stats.mean, stats.error_of_mean]).all()
        assert not stats.reliable and repr(stats).endswith(" (unreliable)")
        assert (population.particles == uneven(x)).all()
    for threshold in (150.0, -0.1, np.nan):
        with pytest.raises(jax.errors.JaxRuntimeError, match="threshold is a share of the"):
            start.resample(key, threshold=threshold)
    with pytest.raises(jax.errors.JaxRuntimeError, match="threshold"):
        start.resample(key, threshold=own(0.5, 0.6))


@extended
@on_ranks(shm(2))
def test_a_constant_in_the_increments_does_not_round_later_increments_away():
    x, key = random((300,)), jax.random.key(0)
    start = mpijax.stats.Population.of(uneven(x))

    @jax.jit
    def run(increments, threshold):
        def stage(population, increment):
            return population.reweight(increment).resample(key, threshold=threshold), None

        last = jax.lax.scan(stage, start, increments.T)[0]
        return last.stats(last.particles), last.next_step(uneven(-9 * x**2), most=100.0)

    steady = np.tile(np.float32(-1000 + 0.002 * x)[:, None], 500)
    sudden = np.tile(np.float32(0.002 * x)[:, None], 500)
    sudden[:, [7, 300]] = -1e7
    for increments in steady, sudden:
        (stats, step), log_w = run(uneven(increments), 0.0), increments.astype(float).sum(1)
        assert_close(tuple(stats[:-1]), one_process([], np.arange(300), log_w, x), 2e-3)
        share = 150 if ess_of(log_w) > 150 else ess_of(log_w) / 2
        assert ess_of(log_w - 9 * float(step) * x**2) == pytest.approx(share, 2e-3)

    # Each resampling adds about -1000 to log Z, whose last bit is worth 1/32 in the end.
    log_z = 500 * (logsumexp(steady[:, 0].astype(float)) - np.log(300))
    assert abs(float(run(uneven(steady), 1.0)[0].log_z) - log_z) < 1 / 32


@extended
@on_ranks(shm(2), x64=True)
def test_float32_values_beside_large_float64_weights():
    x, log_w = random((300,)), 1e9 + random((300,), "float64", 1)
    stats = mpijax.stats.Population.of(uneven(x)).reweight(uneven(log_w)).stats(uneven(x))
    assert stats.mean.dtype == stats.error_of_mean.dtype == np.float32
    assert_close(tuple(stats[3:5]), one_process([], np.arange(300), log_w, x)[3:5])


@extended
@on_ranks(shm(2))
def test_wrong_arguments_are_named_and_the_collectives_are_few():
    of, x, key = mpijax.stats.Population.of, jnp.zeros(4), jax.random.key(0)
    for call, error, message in [
        (
            lambda p: of((x, x[1:])),
            ValueError,
            r"particles has arrays of shapes \[\(4,\), \(3,\)\]",
        ),
        (lambda p: of(1.0), ValueError, "particles has arrays of shapes"),
        (lambda p: of({}), ValueError, "particles has arrays of shapes"),
        (lambda p: p.reweight(x[:, None]), ValueError, r"log_increment has shape \(4, 1\), but"),
        (lambda p: p.reweight(1j * x), TypeError, "log_increment must be real"),
        (lambda p: p.replace(particles=x[1:]), ValueError, r"particles has shape \(3,\), but"),
        (lambda p: p.next_step(x[1:]), ValueError, r"log_likelihood has shape \(3,\), but must"),
        (lambda p: p.next_step(x, most=x), TypeError, "most must be one real number"),
        (lambda p: p.resample(0), TypeError, "key must be one random key"),
        (lambda p: p.resample(key, method="residual"), ValueError, "method='residual' is unknown"),
        (lambda p: p.stats(x[1:]), ValueError, r"values has shape \(3,\), but must"),
        (lambda p: p.stats(jax.random.split(key, 4)), TypeError, "values holds random keys"),
        (lambda p: jax.tree.map(jnp.atleast_2d, p).stats(), ValueError, "Use jax.vmap"),
    ]:
        with pytest.raises(error, match=message):
            jax.eval_shape(lambda call=call: call(of(x)))

    population = of({"x": x, "key": jax.random.split(key, 4)})
    assert collectives_in(of, x) == ["allgather"]
    assert collectives_in(lambda p: p.reweight(x).replace(x), population) == []
    assert collectives_in(lambda p: p.next_step(x), population) == ["allreduce"] * 3
    found = collectives_in(lambda p: p.resample(key), population)
    assert found == ["allreduce", "allreduce", "allgather", "allgather", "alltoallv"]
    found = collectives_in(lambda p: p.stats([x, x]), population)
    assert found == ["allreduce", "allreduce", "allgather", "allreduce"]


@pytest.mark.slow
@on_ranks(shm(3), x64=True, limit=120)
def test_gradients_follow_the_ancestors_through_resampling():
    """By Fisher's identity, the gradient of log Z is the mean of the scores along each lineage."""
    x = random((60,), "float64")

    def estimates(theta, x):
        population = mpijax.stats.Population.of(x).reweight(theta * x).resample(jax.random.key(0))
        moved = population.particles + theta
        stats = population.reweight(-(moved**2) / 4).stats(moved)
        return stats.log_z + 3 * stats.mean, population.ancestors

    def reference(theta, ancestors):
        moved = x[ancestors] + theta
        log_w = (theta - 0.7) * x[ancestors] - moved**2 / 4
        return jax.nn.logsumexp(log_w) + 3 * jax.nn.softmax(log_w) @ moved

    gradient = mpijax.grad(estimates, replicated=True, has_aux=True)
    slope, ancestors = jax.jit(gradient)(0.7, uneven(x))
    assert_close(slope, jax.grad(reference)(0.7, joined(ancestors)), 1e-10)
