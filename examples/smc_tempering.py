"""Estimates the evidence of a model with two modes, by sequential Monte Carlo with tempering.

The particles move from the prior to the posterior in stages. Each stage raises the inverse
temperature as far as the weights allow, and resamples across the ranks. The error bars come from
the genealogy of this one run:

    mpiexec -n 2 python examples/smc_tempering.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

import mpijax
from mpijax.stats import Population

PARTICLES = 4000  # Each rank holds this many particles.
MOVES = 10  # Each stage takes this many Metropolis steps.
DATA = np.array([1.5, -1.0, 0.5, 1.0])
NOISE = 0.2
EXACT = norm.logpdf(DATA, 0, np.sqrt(1 + NOISE**2)).sum()

State = tuple[Population, Array, Array]  # The other two are beta and the number of stages.


def log_likelihood(x: Array) -> Array:
    """Returns the log likelihood of data that are x or -x, with equal probability, plus noise.

    The prior on x is a standard normal distribution.
    """
    plus, minus = (norm.logpdf(DATA, sign * x, NOISE).sum(-1) for sign in (1, -1))
    return jnp.logaddexp(plus, minus) - np.log(2)


def move(x: Array, beta: Array, key: Array) -> Array:
    """Applies Metropolis steps, which leave the posterior tempered by ``beta`` invariant."""

    def log_target(x: Array) -> Array:
        return norm.logpdf(x).sum(-1) + beta * log_likelihood(x)

    def step(x: Array, key: Array) -> tuple[Array, None]:
        jump_key, accept_key = jax.random.split(key)
        proposed = x + jax.random.normal(jump_key, x.shape) / jnp.sqrt(1 + beta / NOISE**2)
        log_ratio = log_target(proposed) - log_target(x)
        accept = jnp.log(jax.random.uniform(accept_key, (len(x),))) < log_ratio
        return jnp.where(accept[:, None], proposed, x), None

    return jax.lax.scan(step, x, jax.random.split(key, MOVES))[0]


@jax.jit
def temper(key: Array) -> State:
    """Draws particles from the prior, and runs stages until the inverse temperature beta is 1."""
    prior_key, stage_key = jax.random.split(key)

    def stage(state: State) -> State:
        population, beta, stages = state
        resample_key, move_key = jax.random.split(jax.random.fold_in(stage_key, stages))
        log_l = log_likelihood(population.particles)
        step = population.next_step(log_l, ess_fraction=0.5, most=1 - beta)
        population = population.reweight(step * log_l).resample(resample_key)
        moved = move(population.particles, beta + step, mpijax.random.rank_key(move_key))
        return population.replace(particles=moved), beta + step, stages + 1

    prior = jax.random.normal(mpijax.random.rank_key(prior_key), (PARTICLES, len(DATA)))
    first = Population.of(prior), jnp.zeros(()), jnp.zeros((), int)
    return jax.lax.while_loop(lambda state: state[1] < 1, stage, first)


if __name__ == "__main__":
    population, _, stages = temper(jax.random.key(0))
    # By symmetry, each of the two modes holds half of the posterior.
    result = population.stats({"share of one mode": population.particles @ DATA > 0})
    if mpijax.rank() == 0:
        print(f"after {stages} stages: {result}")
        print(
            f"log evidence {result.log_z:.3f} ± {result.log_z_error:.3f}, exact {EXACT:.3f}, "
            f"absolute error {abs(result.log_z - EXACT):.1e}"
        )
