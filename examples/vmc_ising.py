"""Variational Monte Carlo for the periodic transverse-field Ising chain at h = 1.

Every rank runs its own Metropolis chains for a complex restricted Boltzmann machine. Stochastic
reconfiguration computes one parameter update from the samples of all ranks:

    mpiexec -n 2 python examples/vmc_ising.py
"""

import argparse
import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import mpijax
from mpijax import linalg
from mpijax.stats import ChainStats, chain_stats

jax.config.update("jax_enable_x64", True)

SPINS = 10
HIDDEN = 10
CHAINS = 32  # Each rank runs this many chains.
STEP_SIZE = 0.025
SHIFT = 1e-3
# Both solvers compute the same update: "sr" in parameter space, and "minsr" in sample space.
SOLVERS = {"sr": "normal", "minsr": "dual"}
EXACT = -2 / np.sin(np.pi / (2 * SPINS))


def log_psi(params: Array, spins: Array) -> Array:
    weights, bias = params[:-HIDDEN].reshape(SPINS, HIDDEN), params[-HIDDEN:]
    return jnp.log(jnp.cosh(spins @ weights + bias)).sum(-1)


def flip_ratios(params: Array, spins: Array) -> Array:
    """Returns, for each site, the factor by which flipping its spin changes the wave function."""
    weights, bias = params[:-HIDDEN].reshape(SPINS, HIDDEN), params[-HIDDEN:]
    slopes = jnp.tanh(spins @ weights + bias)[:, None, :]
    return (jnp.cosh(2 * weights) - spins[..., None] * slopes * jnp.sinh(2 * weights)).prod(-1)


def local_energy(params: Array, spins: Array) -> Array:
    return -(spins * jnp.roll(spins, 1, -1)).sum(-1) - flip_ratios(params, spins).sum(-1)


def sample(params: Array, chains: Array, key: Array, draws: int) -> Array:
    """Continues the chains by a sweep per draw. Returns spins of shape (chains, draws, spins)."""

    def flip(spins: Array, chance: tuple[Array, Array]) -> tuple[Array, Array]:
        site, threshold = chance
        ratio = flip_ratios(params, spins)[jnp.arange(CHAINS), site]
        accepted = threshold < ratio.real**2 + ratio.imag**2
        spins *= 1 - 2 * accepted[:, None] * jax.nn.one_hot(site, SPINS)
        return spins, spins

    site_key, accept_key = jax.random.split(key)
    shape = draws * SPINS, CHAINS
    chances = jax.random.randint(site_key, shape, 0, SPINS), jax.random.uniform(accept_key, shape)
    _, history = jax.lax.scan(flip, chains, chances)
    return history[SPINS - 1 :: SPINS].swapaxes(0, 1)


@functools.partial(jax.jit, static_argnames=["solver", "draws"])
def step(
    params: Array, chains: Array, key: Array, solver: str, draws: int
) -> tuple[Array, Array, ChainStats]:
    """Samples and updates the parameters. Returns the parameters, the chains and the energy."""
    history = sample(params, chains, mpijax.random.rank_key(key), draws)
    spins = history.reshape(-1, SPINS)
    energies = local_energy(params, spins)
    energy = chain_stats(energies.reshape(CHAINS, draws))
    jacobian = linalg.log_jacobian(log_psi, params, spins, holomorphic=True)
    update, _ = linalg.sr(
        jacobian, energies, damping=SHIFT, holomorphic=True, method=SOLVERS[solver]
    )
    return params - STEP_SIZE * update, history[:, -1], energy._replace(mean=energy.mean.real)


@jax.jit
def enumerated_energy(params: Array) -> Array:
    """Returns the variational energy as an exact sum over all states, which the ranks divide up."""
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
    parser.add_argument("--solver", choices=SOLVERS, default="sr")
    parser.add_argument("--draws", type=int, help="from each chain in each step (16; minsr 4)")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="draw the convergence (needs matplotlib)")
    args = parser.parse_args()
    draws = args.draws or {"sr": 16, "minsr": 4}[args.solver]

    key, shared = jax.random.key(args.seed), np.random.default_rng(args.seed)
    params = 0.014 * shared.normal(size=((SPINS + 1) * HIDDEN, 2)) @ [1, 1j]
    chains = shared.choice([-1.0, 1.0], (mpijax.size(), CHAINS, SPINS))[mpijax.rank()]
    energies = []
    for done in range(1, args.steps + 1):
        params, chains, energy = step(
            params, chains, jax.random.fold_in(key, done), args.solver, draws
        )
        energies.append(float(energy.mean))
        if mpijax.rank() == 0:
            bar = f"[{'#' * (20 * done // args.steps):20}] {done}/{args.steps}"
            end = "\n" if done == args.steps else ""
            print(f"\r{bar}  E = {energy}   ", end=end, file=sys.stderr, flush=True)

    final = enumerated_energy(params)
    if mpijax.rank() == 0:
        print(f"sampled energy {energy}")
        print(f"energy {final:.6f}, exact {EXACT:.6f}, relative error {abs(final / EXACT - 1):.1e}")
        if args.plot:
            plot(energies, args.plot)


if __name__ == "__main__":
    main()
