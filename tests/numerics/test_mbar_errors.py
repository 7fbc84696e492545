"""MBAR's error bars cover the exact answers as often as they claim, over seeded repeats."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import mpijax

from .wells import energies

# These are the wells' centres and stiffnesses. Each rank samples three, and none the last.
UMBRELLAS = (0, 1, 2, 3, 4, 5, 2.5), (1, 2, 1.5, 1, 2, 1, 3)
TEMPERATURES = (0,) * 7, (1, 1.6, 2.5, 4, 6.3, 10, 5)
SAMPLED = 6
# These are lengths and autocorrelations for which the chains are too short.
SHORT = [(1, 0.0), (16, 0.0), (128, 0.9)]


def windows(key, draws, rho, wells):
    """Returns one stationary AR(1) chain in each sampled well, and the states."""

    def step(z, noise):
        z = rho * z + jnp.sqrt(1 - rho**2) * noise
        return z, z

    noise = jax.random.normal(key, (draws + 1, SAMPLED))
    centres, stiffness = (each[:SAMPLED] for each in wells)
    x = centres + jax.lax.scan(step, noise[0], noise[1:])[1] / np.sqrt(stiffness)
    return x.T, np.arange(SAMPLED)


def tempering(key, draws, rho, wells):
    """Returns the chain at each temperature. Neighbours exchange their samples after each step."""
    beta, index = jnp.asarray(wells[1][:SAMPLED]), np.arange(SAMPLED)
    partners = jnp.array([index ^ 1, np.clip(((index + 1) ^ 1) - 1, 0, SAMPLED - 1)])

    def step(x, inputs):
        noise, uniform, time = inputs
        x, other = rho * x + jnp.sqrt((1 - rho**2) / beta) * noise, partners[time % 2]
        gain = (beta - beta[other]) * (x**2 - x[other] ** 2) / 2
        x = jnp.where(jnp.log(uniform[jnp.minimum(index, other)]) < gain, x[other], x)
        return x, x

    keys = jax.random.split(key)
    noise = jax.random.normal(keys[0], (draws + 1, SAMPLED))
    inputs = noise[1:], jax.random.uniform(keys[1], (draws, SAMPLED)), jnp.arange(draws)
    return jax.lax.scan(step, noise[0] / jnp.sqrt(beta), inputs)[1].T, index


def estimates(sampler, draws, wells, are_chains, key, rho, spacing):
    """Returns the deviations from the exact answers, their error bars, and the flags."""
    centres, stiffness = np.array(wells[0]) * spacing, np.array(wells[1])
    x, state = sampler(key, draws, rho, (centres, stiffness))
    x, state = (each.reshape(2, -1, *each.shape[1:])[mpijax.rank()] for each in (x, state))
    if not are_chains:
        x, state = x.ravel(), np.repeat(state, draws)
    fit = mpijax.stats.mbar(energies(x, centres, stiffness), state)
    middle = centres[2] / 2 + centres[3] / 2
    u_target = (x - middle) ** 2
    free = fit.free_energy(u_target)
    means = fit.expectation([(x - middle) ** 2, jnp.exp(1j * (x - middle))], u_target)
    # These are the last sampled state, the state without samples, and a pair of neighbours.
    pairs = np.eye(7)[[5, 6, 3]] - np.eye(7)[[0, 0, 2]]
    deviations = [
        *pairs @ (fit.free_energies - np.log(stiffness) / 2),
        free.mean - np.log(2) / 2,
        means.mean[0] - 1 / 2,
        means.mean[1] - np.exp(-1 / 4),
    ]
    variances = jnp.diagonal(pairs @ fit.covariance @ pairs.T)
    bars = [*jnp.sqrt(variances), free.error_of_mean, *means.error_of_mean]
    flags = [fit.reliable] * 3 + [free.reliable] + [means.reliable] * 2
    return abs(jnp.array(deviations)), jnp.array(bars), jnp.array(flags)


@functools.cache
def program(*static):
    return jax.jit(jax.vmap(functools.partial(estimates, *static), (0, None, None)))


def repeated(repeats, *static, rho=0.0, spacing=1.0):
    keys = jax.random.split(jax.random.key(0), repeats).reshape(-1, 50)
    rho = jnp.broadcast_to(jnp.float32(rho), SAMPLED)
    batches = [jax.device_get(program(*static)(some, rho, spacing)) for some in keys]
    deviations, bars, flags = map(np.concatenate, zip(*batches, strict=True))
    coverage = (deviations <= 2 * bars).mean(0)
    ratio = np.sqrt((bars**2).mean(0) / (deviations**2).mean(0))
    if mpijax.rank() == 0:  # Run as a script on two ranks, this prints the manual's table.
        print(static[0].__name__, static[1], static[3], rho.max(), spacing, repeats, end=": ")
        print("coverage", coverage.round(3), "ratio", ratio.round(2), "reliable", flags.mean(0))
    return coverage, ratio, flags.mean(0)


def assert_calibrated(coverage, ratio, reliable):
    assert coverage.min() >= 0.92 and ratio.max() <= 1.3, (coverage, ratio)
    assert reliable.min() > 0.9, reliable


@pytest.mark.extended
@on_ranks(shm(2), limit=240)
def test_independent_samples():
    case = 1000, windows, 200, UMBRELLAS, False
    assert_calibrated(*repeated(*case))
    # The errors must still hold where most fits are declared to overlap too little.
    coverage, ratio, _ = repeated(*case, spacing=3.0)
    assert coverage.min() >= 0.92 and ratio.max() <= 1.3, (coverage, ratio)
    assert not repeated(400, *case[1:], spacing=5.0)[2].any()


@pytest.mark.slow
@on_ranks(shm(2), limit=900)
def test_correlated_umbrella_windows():
    case = 1000, windows, 2048, UMBRELLAS, True
    for rho in 0.0, 0.85, (0, 0, 0.9, 0, 0.5, 0):
        assert_calibrated(*repeated(*case, rho=rho))
    # The errors must hold where about half of the fits are declared too short.
    coverage, ratio, _ = repeated(*case, rho=0.93)
    assert coverage.min() >= 0.92 and ratio.max() <= 1.3, (coverage, ratio)
    assert not repeated(400, *case[1:], rho=0.995)[2].any()


@pytest.mark.slow
@on_ranks(shm(2), limit=900)
def test_parallel_tempering():
    case = 1000, tempering, 2048, TEMPERATURES, True
    assert_calibrated(*repeated(*case, rho=0.9))


@pytest.mark.slow
@on_ranks(shm(2), limit=900)
@pytest.mark.parametrize(("draws", "rho"), SHORT)
def test_short_chains_are_not_reliable(draws, rho):
    assert not repeated(400, windows, draws, UMBRELLAS, True, rho=rho)[2].any()


if __name__ == "__main__":
    test_independent_samples()
    test_correlated_umbrella_windows()
    test_parallel_tempering()
    for draws, rho in SHORT:
        test_short_chains_are_not_reliable(draws, rho)
