"""Statistics of Markov chains, against ArviZ, NumPy and known truth."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from harness.jobs import on_ranks, shm
from harness.ranks import (
    assert_close,
    assert_same_on_all_ranks,
    collectives_in,
    mpijax,
    on_first_rank,
    own,
    random,
    uneven,
)


def ar1(phi, shape, seed=0):
    """Chains along axis 1, of unit variance and with tau = (1 + phi) / (1 - phi)."""
    noise = random((shape[0], shape[1] + 200, *shape[2:]), "float64", seed)
    return scipy.signal.lfilter([np.sqrt(1 - phi**2)], [1, -phi], noise, axis=1)[:, 200:]


def arviz(name, x, **options):
    """For each observable in the last axis."""

    def compute():
        with warnings.catch_warnings(action="ignore"):
            import arviz
        return np.ravel([getattr(arviz, name)(x[..., i], **options) for i in range(x.shape[-1])])

    return on_first_rank(compute)


def observables(draws):
    slow, antithetic = ar1(0.95, (5, draws)), ar1(-0.6, (5, draws), 1)
    apart = ar1(0.2, (5, draws), 2) + 10 * np.arange(5)[:, None]
    return np.stack([slow, antithetic, apart, np.round(ar1(0.5, (5, draws), 3))], axis=-1)


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("draws", [4, 9])
def test_short_chains_have_the_error_of_their_means_and_arvizs_r_hat(draws):
    x = np.concatenate([observables(draws) * (1 + i / 9) for i in range(6)])
    stats = mpijax.stats.chain_stats(uneven(x))
    error = x.mean(1).std(0, ddof=1) / np.sqrt(len(x))
    ess, count = x.var((0, 1), ddof=1) / error**2, len(x) * draws
    expected = x.mean((0, 1)), x.var((0, 1)), error, count / ess, ess
    assert_close(tuple(stats), (*expected, arviz("rhat", x, method="split"), count), 1e-9)


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("draws", [48, 301])
def test_chain_stats_are_arvizs_in_one_collective(draws):
    x = observables(draws)
    stats = mpijax.stats.chain_stats(uneven(x))
    ess = arviz("ess", x, method="mean")
    expected = x.mean((0, 1)), x.var((0, 1)), arviz("mcse", x), 5 * draws / ess, ess
    assert_close(tuple(stats), (*expected, arviz("rhat", x, method="split"), 5 * draws), 1e-9)
    assert stats.r_hat[2] > 5
    assert_same_on_all_ranks(stats)
    assert collectives_in(mpijax.stats.chain_stats, {"a": uneven(x), "b": uneven(x)}) == [
        "allreduce"
    ]


@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize(
    "name, method",
    [
        pytest.param("rhat", "rank", marks=pytest.mark.extended),
        pytest.param("rhat", "split", marks=pytest.mark.extended),
        pytest.param("ess", "bulk", marks=pytest.mark.extended),
        pytest.param("ess", "tail", marks=pytest.mark.extended),
        pytest.param("ess", "mean", marks=pytest.mark.extended),
        ("mcse", None),
    ],
)
def test_diagnostics_are_arvizs(name, method):
    x, options = observables(301), {"method": method} if method else {}
    function = functools.partial(getattr(mpijax.stats, name), **options)
    assert_close(jax.jit(function)(uneven(x)), arviz(name, x, **options), 1e-9)


@pytest.mark.extended
@on_ranks(shm(3))
def test_float32_with_a_large_mean_and_many_blocks():
    x = (1000 + 0.01 * ar1(0.5, (40, 100, 1))).astype(np.float32)
    stats = mpijax.stats.chain_stats(uneven(x))
    np.testing.assert_allclose(stats.variance, x.astype(float).var(), rtol=0.01)
    np.testing.assert_allclose(stats.ess, arviz("ess", x.astype(float), method="mean"), rtol=1e-3)
    np.testing.assert_allclose(mpijax.stats.ess(uneven(x)), arviz("ess", x), rtol=1e-3)


@on_ranks(shm(2))
def test_known_autocorrelation_time_and_honest_error_bars():
    long = uneven(ar1(0.8, (9, 20_000)))
    for max_lag in (None, 100):
        assert abs(mpijax.stats.chain_stats(long, max_lag=max_lag).tau - 9) < 0.5
    runs = ar1(0.8, (3, 500, 1000), 1) + 1j * ar1(0.5, (3, 500, 1000), 2)
    real, both = mpijax.stats.chain_stats((uneven(runs.real), uneven(runs)))
    assert abs(np.mean(abs(real.mean) < real.error_of_mean) - 0.683) < 0.04
    assert abs(np.mean(abs(real.mean) < 2 * real.error_of_mean) - 0.954) < 0.02
    assert abs(np.mean(abs(both.mean) ** 2) / np.mean(both.error_of_mean**2) - 1) < 0.15
    assert_close(both.variance, runs.var((0, 1)))


@pytest.mark.extended
@on_ranks(shm(2))
def test_autocorrelations_that_max_lag_cuts_off_still_count():
    x = uneven(ar1(0.99, (4, 4096, 200)))
    true_error = np.sqrt(199 / (4 * 4096))
    for found in (
        mpijax.stats.chain_stats(x, max_lag=20),
        mpijax.stats.RunningChains.of(x, max_lag=20).stats(),
    ):
        assert 0.95 < found.error_of_mean.mean() / true_error < 1.1


@on_ranks(shm(2))
def test_degenerate_samples_are_defined_and_print():
    chain_stats = mpijax.stats.chain_stats
    constant = chain_stats(jnp.full((3, 10), 0.1))
    assert tuple(constant) == (np.float32(0.1), 0, 0, 1, 60, 1, 60)
    assert str(constant) == "0.1 ± 0 [σ²=0, τ=1.0, R̂=1.000] (unreliable)"
    one_draw = chain_stats(jnp.array(own([[1.0]], [[2.0], [6.0]])))
    assert_close(one_draw[:5], (3, 14 / 3, np.sqrt(7 / 3), 1, 3))
    one_chain = chain_stats(ar1(0.5, (1, 100))[: mpijax.rank()])
    assert np.isfinite(one_chain).all()
    example = mpijax.stats.ChainStats(-12.78491, 0.002, 0.00031, 1.31, 900, 1.0012, 1179)
    assert str(example) == "-12.7849 ± 0.0003 [σ²=0.002, τ=1.3, R̂=1.001]"
    assert str(chain_stats(random((2, 8, 3), "complex64"))).count("±") == 3
    assert "nan" in str(one_draw) and "ChainStats(" in str(
        jax.eval_shape(chain_stats, jnp.ones((1, 4)))
    )


@on_ranks(shm(2))
def test_nan_gives_nan_and_a_wrong_layout_is_named():
    x = random((2, 9))
    x[0, 3] = own(np.nan, 0)
    stats = mpijax.stats
    assert np.isnan(stats.chain_stats(x)[:6]).all()
    assert np.isnan([stats.ess(x), stats.ess(x, "tail"), stats.quantile(x, 0.1)]).all()
    with pytest.raises(ValueError, match=r"must be \(chains, draws, ...\)"):
        stats.chain_stats(x[0])
    with pytest.raises(ValueError, match="method='best' is unknown"):
        stats.rhat(x, "best")
    with pytest.raises(ValueError, match="q=2 must lie between"):
        stats.quantile(x, 2)


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
def test_chain_stats_and_quantiles_are_differentiable():
    x, direction = ar1(0.5, (3, 20)), random((3, 20), "float64", 1)

    def loss(x):
        stats = mpijax.stats.chain_stats(x)
        return stats.mean + stats.variance + stats.error_of_mean + mpijax.stats.quantile(x, 0.3)

    both = jax.jit(mpijax.value_and_grad(loss, replicated=False))
    ends = [both(uneven(x + step * direction))[0] for step in (1e-6, -1e-6)]
    slope = mpijax.sum(both(uneven(x))[1] * uneven(direction))
    assert_close(slope, (ends[0] - ends[1]) / 2e-6, 1e-6)


@on_ranks(shm(3), x64=True)
def test_quantiles_are_numpys():
    x = [random((50, 2), "float64"), np.round(random((50, 2))), random((50, 2), "int8")]
    q = np.array([0, 0.05, 0.5, 0.999, 1])
    assert_close(
        mpijax.stats.quantile([uneven(a) for a in x], q, 0),
        [np.quantile(a.astype(float), q, 0) for a in x],
    )
    assert_close(mpijax.stats.quantile(uneven(x[0]), 0.25), np.quantile(x[0], 0.25))


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
def test_moments_stream_through_a_scan():
    Moments = mpijax.stats.Moments
    x, w = random((9, 4, 2), "complex128"), random((9, 4), "float64", 1) ** 2

    def stream(x, w):
        step = lambda moments, batch: (moments.update(*batch), None)  # noqa: E731
        return jax.lax.scan(step, Moments.of(jnp.zeros((0, 2), complex)), (x, w))[0].allreduce()

    moments = jax.jit(stream)(uneven(x), uneven(w))
    mean = np.average(x.reshape(-1, 2), 0, w.ravel())
    variance = np.average(abs(x.reshape(-1, 2) - mean) ** 2, 0, w.ravel())
    assert_close((moments.count, moments.mean, moments.variance), (36, mean, variance))
    assert collectives_in(stream, x, w) == ["allreduce"]
    assert str(Moments.of(1.0).update(3.0)) == "Moments(count=2, mean=2.0, variance=1.0)"
    with pytest.raises(ValueError, match=r"The layout is \(samples, ...\)"):
        moments.update(x[0, 0])


@on_ranks(shm(2))
def test_float32_moments_keep_counting():
    Moments = mpijax.stats.Moments
    x = (1000 + 0.01 * random((200_000,), "float64") + np.linspace(0, 0.05, 200_000)).astype(
        np.float32
    )
    one_by_one = jax.jit(lambda m, x: jax.lax.scan(lambda m, x: (m.update(x), None), m, x)[0])
    moments = one_by_one(Moments.of(x[:0]), x)
    assert abs(moments.mean - x.mean(dtype=float)) < 1e-4
    assert abs(moments.variance / x.var(dtype=float) - 1) < 0.01

    def doubled(times):
        return (
            jax.lax.fori_loop(0, times, lambda _, m: m.merge(m), Moments.of(1.0))
            .update(1.0)
            .allreduce()
        )

    assert jax.jit(doubled)(33).count == 2**34 + 2
    count = jax.jit(lambda times: doubled(times).count)
    assert count(25) == 2**26 + 2
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"past 2\*\*31"):
        count(30).block_until_ready()
