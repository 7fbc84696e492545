"""A complete variational Monte Carlo run for the periodic 4 × 4 Heisenberg model.

The run takes the same steps on any number of ranks. It can be stopped, and then resumed from a
checkpoint on a different number of ranks:

    mpiexec -n 2 python examples/vmc_heisenberg.py --checkpoints run --plot energy.png

vmc_heisenberg.sbatch runs it as a chain of Slurm jobs.
"""

import argparse
import signal
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import mpijax
from mpijax import linalg, stats

jax.config.update("jax_enable_x64", True)

SIDE, SPINS = 4, 16
EXACT = -11.228483  # This is the ground-state energy of H = ΣS·S, from the Lanczos method.
CHAINS = mpijax.partition(101)
DRAWS = 8  # Each step draws this many samples from each chain.
SHIFT = 1e-3
IS_ROOT = mpijax.rank() == 0

SITES = np.arange(SPINS).reshape(SIDE, SIDE)
BONDS = np.concatenate([np.stack([SITES, np.roll(SITES, 1, a)], -1).reshape(-1, 2) for a in (0, 1)])
# Multiplying a configuration by row b of FLIPS flips both spins of bond b.
FLIPS = 1.0 - 2 * (BONDS[:, :, None] == np.arange(SPINS)).any(1)
TRANSLATIONS = np.array([np.roll(SITES, shift, (0, 1)).ravel() for shift in np.ndindex(SIDE, SIDE)])
CHECKERBOARD = (-1.0) ** np.indices((SIDE, SIDE)).sum(0).ravel()


class LogAmplitude(nn.Module):
    """The log amplitude of a translation-invariant restricted Boltzmann machine.

    The amplitudes are positive. The signs follow Marshall's rule, which ``local_energy`` applies.
    """

    @nn.compact
    def __call__(self, spins: Array) -> Array:
        layer = nn.Dense(6, param_dtype=float, kernel_init=nn.initializers.normal(0.05))
        return jnp.log(jnp.cosh(layer(spins[..., TRANSLATIONS])).prod((-2, -1)))


NETWORK = LogAmplitude()
OPTIMISER = optax.sgd(0.015, momentum=0.5)


class State(NamedTuple):
    params: Any
    optimiser: Any
    chains: Array  # This holds the current spins of this rank's chains only.


def local_energy(params: Any, spins: Array) -> Array:
    aligned = spins[BONDS].prod(-1)
    ratios = jnp.exp(NETWORK.apply(params, spins * FLIPS) - NETWORK.apply(params, spins))
    return jnp.sum(aligned / 4 - (aligned < 0) * ratios / 2)


def run_chain(params: Any, spins: Array, key: Array, draws: int) -> Array:
    """Runs one chain of Metropolis moves that swap the spins of a bond, with a sweep per draw."""

    def move(current: tuple[Array, Array], chance: tuple[Array, Array]) -> Any:
        (spins, amplitude), (bond, threshold) = current, chance
        proposed = spins * jnp.asarray(FLIPS)[bond]
        new = NETWORK.apply(params, proposed)
        accepted = (proposed.sum() == 0) & (threshold < jnp.exp(2 * (new - amplitude)))
        spins = jnp.where(accepted, proposed, spins)
        return (spins, jnp.where(accepted, new, amplitude)), spins

    first, second = jax.random.split(key)
    moves = (draws * SPINS,)
    chances = jax.random.randint(first, moves, 0, len(BONDS)), jax.random.uniform(second, moves)
    _, history = jax.lax.scan(move, (spins, NETWORK.apply(params, spins)), chances)
    return history[SPINS - 1 :: SPINS]


def sample(state: State, key: Array, draws: int) -> tuple[Array, Array]:
    """Returns this rank's spins and local energies, with leading axes (chains, draws).

    Each chain's random key depends on the chain's global index, so the samples do not depend on the
    number of ranks.
    """
    keys = mpijax.random.item_keys(key, CHAINS)
    spins = jax.vmap(lambda s, k: run_chain(state.params, s, k, draws))(state.chains, keys)
    return spins, jax.vmap(jax.vmap(lambda s: local_energy(state.params, s)))(spins)


@mpijax.jit
def step(state: State, key: Array) -> tuple[State, Array]:
    """Takes one step of stochastic reconfiguration, and returns the new state and the energy."""
    spins, energies = sample(state, key, DRAWS)
    jacobian = linalg.log_jacobian(NETWORK.apply, state.params, spins.reshape(-1, SPINS))
    direction, info = linalg.sr(jacobian, energies.ravel(), damping=SHIFT)
    updates, optimiser = OPTIMISER.update(direction, state.optimiser)
    return State(optax.apply_updates(state.params, updates), optimiser, spins[:, -1]), info.energy


@mpijax.jit
def measure(state: State, key: Array) -> tuple[stats.ChainStats, stats.DerivedStats]:
    """Estimates the energy and the Binder ratio of the staggered magnetisation, with error bars."""
    spins, energies = sample(state, key, 200)
    m = spins @ CHECKERBOARD
    return stats.chain_stats(energies), stats.derived(lambda x: x[1] / x[0] ** 2, (m**2, m**4))


class Checkpoints:
    """Saves and restores the state with Orbax. All ranks must call the methods together.

    Only rank 0 accesses the files. Orbax takes every rank for process 0, so several ranks would
    race to write the same files.

    An interrupted save is harmless, because Orbax renames a checkpoint only when it is complete,
    and deletes an older checkpoint only after that.
    """

    def __init__(self, folder: Path) -> None:
        if IS_ROOT:
            import orbax.checkpoint as ocp

            options = ocp.CheckpointManagerOptions(
                max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
            )
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
            self._args = ocp.args

    def save(self, state: State, energies: list[float]) -> None:
        whole = state._replace(chains=mpijax.gatherv(state.chains, CHAINS))
        if IS_ROOT:
            contents = [*jax.tree.leaves(whole), np.array(energies)]
            self._manager.save(
                len(energies), args=self._args.StandardSave(jax.device_get(contents))
            )

    def restore(self, fresh: State) -> tuple[State, list[float]]:
        contents = None
        if IS_ROOT and (latest := self._manager.latest_step()):
            contents = self._manager.restore(latest, args=self._args.StandardRestore())
        if (contents := mpijax.bcast_object(contents)) is None:
            return fresh, []
        whole = jax.tree.unflatten(jax.tree.structure(fresh), contents[:-1])
        return whole._replace(chains=whole.chains[CHAINS.slice]), contents[-1].tolist()


def plot(energies: list[float], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    axes.plot(energies, label="sampled")
    axes.axhline(EXACT, color="black", linestyle=":", label="exact")
    axes.set(xlabel="step", ylabel="energy", ylim=(EXACT - 0.2, EXACT + 1.5))
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="save, and resume, here")
    parser.add_argument("--every", type=int, default=20, help="steps between two checkpoints")
    parser.add_argument("--plot", metavar="FILE", help="draw the convergence")
    args = parser.parse_args()

    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    for_network, for_steps, for_measuring = jax.random.split(jax.random.key(args.seed), 3)
    params = NETWORK.init(for_network, CHECKERBOARD)
    chains = np.tile(CHECKERBOARD, (CHAINS.total, 1))[CHAINS.slice]
    state, energies = State(params, OPTIMISER.init(params), chains), []
    checkpoints = args.checkpoints and Checkpoints(args.checkpoints)
    if checkpoints:
        state, energies = checkpoints.restore(state)

    with tqdm(initial=len(energies), total=args.steps, disable=not IS_ROOT) as bar:
        for done in range(len(energies) + 1, args.steps + 1):
            state, energy = step(state, jax.random.fold_in(for_steps, done))
            energies.append(float(energy))
            bar.set_postfix_str(f"E = {energy:.4f}", refresh=False)
            bar.update()
            # A signal may reach only one rank, or reach the ranks in different steps. The ranks
            # therefore agree on whether to stop.
            must_stop = mpijax.any(bool(signals))
            if checkpoints and (must_stop or done % args.every == 0 or done == args.steps):
                checkpoints.save(state, energies)
            if must_stop:
                if IS_ROOT:
                    bar.write(f"stopped after step {done}")
                return

    energy, binder = measure(state, for_measuring)
    if IS_ROOT:
        print(f"energy {energy}, exact {EXACT:.4f}")
        print(f"Binder ratio {binder}")
        print(f"relative error {abs(energy.mean / EXACT - 1):.1e}")
        if args.plot:
            plot(energies, args.plot)


if __name__ == "__main__":
    main()
