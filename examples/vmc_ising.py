"""Variational Monte Carlo for the periodic transverse-field Ising chain at h = 1.

Every rank runs its own Metropolis chains for a complex restricted Boltzmann machine, and
stochastic reconfiguration joins them:

    mpiexec -n 2 python examples/vmc_ising.py
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mpijax

jax.config.update("jax_enable_x64", True)

SPINS = 10
HIDDEN = 10
CHAINS = 64  # on each rank
DRAWS = 8  # from each chain, in each step
STEP_SIZE = 0.05
SHIFT = 1e-3
EXACT = -2 / np.sin(np.pi / (2 * SPINS))


def log_psi(params: Array, spins: Array) -> Array:
    weights, bias = params[:-HIDDEN].reshape(SPINS, HIDDEN), params[-HIDDEN:]
    return jnp.log(jnp.cosh(spins @ weights + bias).prod(-1))


def local_energy(params: Array, spins: Array) -> Array:
    flipped = spins[..., None, :] * (1 - 2 * jnp.eye(SPINS))
    field = jnp.exp(log_psi(params, flipped) - log_psi(params, spins)[..., None]).sum(-1)
    return -(spins * jnp.roll(spins, 1, -1)).sum(-1) - field


def sample(params: Array, chains: Array, key: Array) -> Array:
    """Continues the chains. Gives spins of shape (chains, draws, spins), a sweep between draws."""

    def flip(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], Array]:
        spins, log_amplitude = state
        site_key, accept_key = jax.random.split(key)
        sites = jax.random.randint(site_key, (CHAINS,), 0, SPINS)
        proposed = spins * (1 - 2 * jax.nn.one_hot(sites, SPINS))
        proposed_log = log_psi(params, proposed).real
        accept = jax.random.uniform(accept_key, (CHAINS,)) < jnp.exp(
            2 * (proposed_log - log_amplitude)
        )
        spins = jnp.where(accept[:, None], proposed, spins)
        return (spins, jnp.where(accept, proposed_log, log_amplitude)), spins

    start = chains, log_psi(params, chains).real
    _, history = jax.lax.scan(flip, start, jax.random.split(key, DRAWS * SPINS))
    return history[SPINS - 1 :: SPINS].swapaxes(0, 1)


def solve_sr(slopes: Array, energies: Array) -> Array:
    """Solves (S + shift) x = force by conjugate gradients, with one allreduce an iteration."""
    own_share = slopes.conj().T @ slopes

    def metric(v: Array) -> Array:
        return mpijax.allreduce(own_share @ v) + SHIFT * v

    force = mpijax.allreduce(energies @ slopes.conj())
    return jax.scipy.sparse.linalg.cg(metric, force, tol=1e-4, maxiter=100)[0]


@jax.jit
def step(params: Array, chains: Array, key: Array) -> tuple[Array, Array, Array]:
    draws = sample(params, chains, mpijax.random.rank_key(key))
    spins = draws.reshape(-1, SPINS)
    energies = local_energy(params, spins)
    slopes = jax.vmap(jax.grad(log_psi, holomorphic=True), (None, 0))(params, spins)
    energy, mean_slope = mpijax.mean((energies, slopes), axis=0)
    scale = np.sqrt(len(spins) * mpijax.size())
    update = solve_sr((slopes - mean_slope) / scale, (energies - energy) / scale)
    return params - STEP_SIZE * update, draws[:, -1], energy.real


@jax.jit
def enumerated_energy(params: Array) -> Array:
    """The variational energy without sampling noise. Each rank takes a share of the states."""
    states = jnp.arange(mpijax.rank(), 2**SPINS, mpijax.size())
    spins = 1.0 - 2 * (states[:, None] >> jnp.arange(SPINS) & 1)
    probabilities = mpijax.softmax(2 * log_psi(params, spins).real)
    return mpijax.sum(probabilities * local_energy(params, spins)).real


def plot(energies: list[float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.semilogy(np.abs(np.array(energies) / EXACT - 1))
    axes.set(xlabel="step", ylabel="relative error of the sampled energy")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="draw the convergence (needs matplotlib)")
    args = parser.parse_args()

    params_key, chains_key, key = jax.random.split(jax.random.key(args.seed), 3)
    params = 0.02 * jax.random.normal(params_key, ((SPINS + 1) * HIDDEN,), complex)
    chains = jax.random.rademacher(mpijax.random.rank_key(chains_key), (CHAINS, SPINS), float)
    energies = []
    for done in range(1, args.steps + 1):
        params, chains, energy = step(params, chains, jax.random.fold_in(key, done))
        energies.append(float(energy))
        if mpijax.rank() == 0:
            bar = f"[{'#' * (20 * done // args.steps):20}] {done}/{args.steps}"
            end = "\n" if done == args.steps else ""
            print(f"\r{bar}  E = {energy:.4f} ", end=end, file=sys.stderr, flush=True)

    final = enumerated_energy(params)
    if mpijax.rank() == 0:
        print(f"energy {final:.6f}, exact {EXACT:.6f}, relative error {abs(final / EXACT - 1):.1e}")
        if args.plot:
            plot(energies, args.plot)


if __name__ == "__main__":
    main()
