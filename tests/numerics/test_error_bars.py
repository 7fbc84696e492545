"""``derived`` and ``RunningChains``, on AR(1) chains whose answers are known."""

import functools

import jax
import numpy as np
import pytest
import scipy.signal
from harness.jobs import on_ranks, shm
from harness.ranks import assert_close, collectives_in, mpijax, own, random, uneven

pytestmark = pytest.mark.extended

RHO = 0.7
TAU = (1 + RHO) / (1 - RHO)


def ar1(shape, dtype="float64"):
    """Stationary, with mean 0 and variance 1."""
    noise = random(shape, dtype)
    noise[:, 1:] *= (1 - RHO**2) ** 0.5
    return scipy.signal.lfilter([1], [1, -RHO], noise, axis=1).astype(dtype)


def follow(x, edges, max_lag):
    first, *rest = np.split(x, edges, 1)
    start = mpijax.stats.RunningChains.of(first, max_lag=max_lag)
    return functools.reduce(mpijax.stats.RunningChains.update, rest, start)


def assert_covers(estimate, truth):
    """Of 600 runs, to within three and a half standard errors."""
    for width, rate in [(1, 0.683), (2, 0.954)]:
        covered = np.mean(abs(estimate.mean - truth) < width * estimate.error_of_mean)
        assert abs(covered - rate) < 3.5 * (rate * (1 - rate) / 600) ** 0.5


@on_ranks(shm(2), x64=True, limit=180)
def test_error_bars_cover_the_truth_at_the_stated_rate():
    x = uneven(ar1((6, 1000, 600)))

    def quantities(m):
        return {
            "variance": m["square"] - m["shifted"] ** 2,  # of two leaves that are nearly one
            "ratio": m["square"] / m["shifted"],
            "binder": 1 - m["fourth"] / (3 * m["second"] ** 2),
        }

    leaves = {"shifted": x + 5, "square": (x + 5) ** 2, "second": x**2, "fourth": x**4}
    found = jax.jit(lambda x: mpijax.stats.derived(quantities, x, max_lag=60))(leaves)
    for name, truth in [("variance", 1), ("ratio", 26 / 5), ("binder", 0)]:
        assert_covers(found[name], truth)
    expected = (2 * (1 + RHO**2) / (1 - RHO**2) / 6000) ** 0.5
    assert_close(found["variance"].error_of_mean.mean() / expected, 1, 0.05)

    running = follow(x, [250, 500, 750], 60).stats()
    assert_covers(running, 0)
    assert_close(running.tau.mean() / TAU, 1, 0.05)


@on_ranks(shm(3), x64=True, limit=180)
def test_a_linear_function_has_the_error_of_its_samples():
    x = uneven(ar1((4, 50, 2), "complex128"))
    found = mpijax.stats.derived(lambda m: m[0] - 2 * m[1].conj(), x)
    expected = mpijax.stats.chain_stats(x[..., 0] - 2 * x[..., 1].conj())
    assert_close(list(found), [getattr(expected, name) for name in found._fields], 1e-10)
    assert " ± " in repr(found)
    for f, tree, message in [
        (3, x, "f must be a function"),
        (sum, [x, x[:, 1:]], "the same chains and draws"),
        (lambda m: m.real > 0, x, "f must give floating-point"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(functools.partial(mpijax.stats.derived, f), tree)


@on_ranks(shm(3), x64=True, limit=180)
def test_running_chains_equal_chain_stats_as_far_as_they_can():
    drift = np.linspace(0, 1, 2048)[:, None] * [0, 1, 30]
    x = uneven(ar1((5, 2048, 3), "complex128") + drift)
    found, expected = follow(x, [1, 2, 1025], 40).stats(), mpijax.stats.chain_stats(x, max_lag=40)
    for name in ("mean", "variance", "count", "r_hat"):
        assert_close(getattr(found, name), getattr(expected, name), 1e-10)
    assert_close(found.ess / expected.ess, np.ones(3), 2 * 40 / 2048)
    endless = np.where(np.arange(8)[:, None] == 1, [0, np.inf, np.nan], x[:, :8].real)
    means = follow(endless, [4], 2).stats().mean
    assert np.isfinite(means[0]) and means[1] == np.inf and np.isnan(means[2])
    short = follow(x[:, :2], [1], 40).stats()
    assert_close(short, mpijax.stats.chain_stats(x[:, :2]), 1e-10)


@on_ranks(shm(2), limit=180)
def test_a_long_scan_in_float32_at_any_scale():
    x, stats = ar1((3, 20_001, 1)), mpijax.stats
    scales, offsets = np.array([1, 1e-25, 1e25, 1, 0]), np.array([0, 0, 0, 1e4, 3])
    x = uneven(x * scales + offsets).astype("float32")

    @jax.jit
    def run(x):
        start = stats.RunningChains.of(x[:, :0], max_lag=30)
        return jax.lax.scan(
            lambda r, draw: (r.update(draw[:, None]), None), start, x.swapaxes(0, 1)
        )[0]

    running = run(x)
    assert sum(leaf.size for leaf in jax.tree.leaves(running)) < 2000
    found, expected = running.stats(), stats.chain_stats(x, max_lag=30)
    unit = np.where(scales, scales, 1)
    assert_close(*(s.mean / unit for s in (found, expected)), 1e-6)
    assert_close(*(np.float32(100 * s.error_of_mean / unit) for s in (found, expected)), 0.005)
    assert_close(found.r_hat, expected.r_hat, 1e-3)
    assert collectives_in(stats.RunningChains.stats, running) == ["allreduce"]

    with pytest.raises(ValueError, match="x must continue the same chains"):
        running.update(x[..., :2])
    with pytest.raises(RuntimeError, match="different values of the number of draws"):
        run(x[:, : own(0, 1)]).stats()
