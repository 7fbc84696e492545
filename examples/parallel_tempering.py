"""Finds the free energy of the two-dimensional Ising model by parallel tempering and MBAR.

Each rank holds some replicas of the lattice. Replicas exchange their temperatures instead of their
spins, so only energies travel. The result is compared with Kaufman's exact solution:

    mpiexec -n 2 python examples/parallel_tempering.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import logsumexp

import mpijax

SIDE = 8  # The lattice is periodic. Its side must be even, for the checkerboard updates.
BETAS = np.linspace(0, 0.55, 12)  # At an inverse temperature of zero, Z is known: 2**spins.
CRITICAL_BETA = np.log(1 + np.sqrt(2)) / 2
WARM_UP, SWEEPS = 200, 3000
REPLICAS = mpijax.partition(len(BETAS))


def exact_log_z(beta: float) -> float:
    """Returns log Z of the finite lattice (Kaufman, 1949), for a positive ``beta``."""
    angles = np.pi * np.arange(2 * SIDE) / SIDE
    gamma = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(angles[1:]))
    gamma = np.append(2 * beta + np.log(np.tanh(beta)), gamma)
    factors = [2 * f(SIDE * gamma[first::2] / 2) for first in (0, 1) for f in (np.cosh, np.sinh)]
    log_sum = logsumexp(np.log(np.abs(factors)).sum(1), b=np.sign(factors).prod(1))
    return SIDE**2 / 2 * np.log(2 * np.sinh(2 * beta)) + log_sum - np.log(2)


def field(spins: Array) -> Array:
    """Returns the sum of the four neighbours of each spin."""
    return sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (1, 2))


def sweep(spins: Array, beta: Array, key: Array) -> Array:
    """Draws the spins on the black squares given the others, and then those on the white ones."""
    colours, uniform = np.indices((SIDE, SIDE)).sum(0) % 2, jax.random.uniform(key, spins.shape)
    for colour in (0, 1):
        is_up = uniform < jax.nn.sigmoid(2 * beta[:, None, None] * field(spins))
        spins = jnp.where(colours == colour, jnp.where(is_up, 1.0, -1.0), spins)
    return spins


def exchange(state: Array, energies: Array, parity: Array, key: Array) -> Array:
    """Lets pairs of neighbouring temperatures swap their replicas. All ranks decide alike.

    ``state`` has the index of each replica's temperature. ``parity`` chooses the pairs.
    """
    other = jnp.clip(((state + parity) ^ 1) - parity, 0, len(BETAS) - 1)
    partner, betas = jnp.argsort(state)[other], jnp.asarray(BETAS)
    log_ratio = (betas[state] - betas[other]) * (energies - energies[partner])
    uniform = jax.random.uniform(key, state.shape)[jnp.minimum(state, other)]
    return jnp.where(jnp.log(uniform) < log_ratio, other, state)


@jax.jit
def simulate(key: Array) -> tuple[Array, Array]:
    """Returns the energies and the states of this rank's replicas, of shape (replicas, sweeps)."""

    def step(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], tuple]:
        spins, state = carry
        sweep_key, exchange_key = jax.random.split(jax.random.fold_in(key, time))
        own_state = state[REPLICAS.slice]
        spins = sweep(spins, jnp.asarray(BETAS)[own_state], mpijax.random.rank_key(sweep_key))
        energies = -(spins * field(spins)).sum((1, 2)) / 2
        everyones = mpijax.allgatherv(energies, REPLICAS.counts)
        return (spins, exchange(state, everyones, time % 2, exchange_key)), (energies, own_state)

    first = jnp.ones((REPLICAS.counts[mpijax.rank()], SIDE, SIDE)), jnp.arange(len(BETAS))
    energies, state = jax.lax.scan(step, first, jnp.arange(WARM_UP + SWEEPS))[1]
    return energies[WARM_UP:].T, state[WARM_UP:].T


if __name__ == "__main__":
    energies, state = simulate(jax.random.key(0))
    fit = mpijax.stats.mbar(energies[..., None] * BETAS, state)
    # No replica ran at the critical temperature.
    critical = fit.free_energy(CRITICAL_BETA * energies)

    exact = [SIDE**2 * np.log(2) - exact_log_z(beta) for beta in (*BETAS[1:], CRITICAL_BETA)]
    found = np.append(fit.free_energies[1:], critical.mean)
    errors = np.append(np.sqrt(np.diagonal(fit.covariance)[1:]), critical.error_of_mean)
    if mpijax.rank() == 0:
        print("  beta   f(beta) - f(0)      exact")
        for row in zip((*BETAS[1:], CRITICAL_BETA), found, errors, exact, strict=True):
            print("{:.4f}  {:8.3f} ± {:.3f}   {:8.3f}".format(*row))
        print(f"least overlap of neighbours {np.diagonal(fit.overlap, 1).min():.2f}")
        print(f"reliable: {fit.reliable and critical.reliable}")
        print(f"largest deviation in error bars {np.max(abs(found - exact) / errors):.2f}")
