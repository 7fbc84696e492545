"""Estimates the evidence of a model with two modes, by sequential Monte Carlo with tempering.

The particles move from the prior to the posterior in stages, and are resampled across the ranks at
each stage:

    mpiexec -n 2 python examples/smc_tempering.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

import mpijax

PARTICLES = 4000  # Each rank holds this many particles.
DATA = np.array([1.5, -1.0, 0.5, 1.0])
NOISE = 0.2
TEMPERATURES = np.linspace(0, 1, 21) ** 3
EXACT = norm.logpdf(DATA, 0, np.sqrt(1 + NOISE**2)).sum()


def log_likelihood(x: Array) -> Array:
    """Returns the log likelihood of data that are x or -x, with equal probability, plus noise.

    The prior on x is a standard normal distribution.
    """
    return jnp.logaddexp(
        *(norm.logpdf(DATA, sign * x, NOISE).sum(-1) for sign in (1, -1))
    ) - np.log(2)


def move(x: Array, beta: Array, key: Array) -> Array:
    """Applies ten Metropolis steps, which leave the posterior tempered by ``beta`` invariant."""

    def log_target(x: Array) -> Array:
        return norm.logpdf(x).sum(-1) + beta * log_likelihood(x)

    def step(x: Array, key: Array) -> tuple[Array, None]:
        jump_key, accept_key = jax.random.split(key)
        proposed = x + jax.random.normal(jump_key, x.shape) / jnp.sqrt(1 + beta / NOISE**2)
        accept = jnp.log(jax.random.uniform(accept_key, (len(x),))) < log_target(
            proposed
        ) - log_target(x)
        return jnp.where(accept[:, None], proposed, x), None

    return jax.lax.scan(step, x, jax.random.split(key, 10))[0]


@jax.jit
def temper(key: Array) -> mpijax.stats.ImportanceStats:
    """Returns the statistics of each stage. The stages' log Z values add up to the log evidence."""

    def stage(x: Array, inputs: tuple[Array, ...]) -> tuple[Array, mpijax.stats.ImportanceStats]:
        previous, beta, key = inputs
        log_w = (beta - previous) * log_likelihood(x)
        resample_key, move_key = jax.random.split(key)
        x = mpijax.stats.resample(resample_key, log_w, x)
        return move(x, beta, mpijax.random.rank_key(move_key)), mpijax.stats.importance_stats(log_w)

    keys = jax.random.split(key, len(TEMPERATURES))
    prior = jax.random.normal(mpijax.random.rank_key(keys[0]), (PARTICLES, len(DATA)))
    return jax.lax.scan(stage, prior, (TEMPERATURES[:-1], TEMPERATURES[1:], keys[1:]))[1]


if __name__ == "__main__":
    stages = temper(jax.random.key(0))
    estimate = stages.log_z.sum()
    error = abs(estimate - EXACT)
    if mpijax.rank() == 0:
        print(f"smallest ESS {stages.ess.min():.0f} of {PARTICLES * mpijax.size()} particles")
        print(f"log evidence {estimate:.3f}, exact {EXACT:.3f}, absolute error {error:.1e}")
