"""Optimises a NetKet wave function with mpijax's stochastic reconfiguration.

Each rank has its own NetKet state, with its own share of the Markov chains. NetKet draws the
samples and computes the local energies, and ``linalg.sr`` makes one update from all ranks' samples:

    pip install ".[netket]"
    mpiexec -n 2 --bind-to core python examples/vmc_netket.py
"""

import argparse
import functools
from typing import Any

import jax
import netket as nk
import numpy as np

import mpijax
from mpijax import linalg

SPINS, CHAINS, DRAWS = 20, 64, 32
LEARNING_RATE, DAMPING = 0.02, 1e-3
EXACT = -2 / np.sin(np.pi / (2 * SPINS))  # The critical Ising ring maps to free fermions.


def set_up(alpha: int) -> tuple[nk.vqs.MCState, nk.operator.IsingJax]:
    """Returns this rank's state, with the same parameters on all ranks, and the Hamiltonian."""
    chain = nk.graph.Chain(SPINS)
    spins = nk.hilbert.Spin(1 / 2, SPINS)
    chains = mpijax.partition(CHAINS).counts[mpijax.rank()]
    state = nk.vqs.MCState(
        nk.sampler.MetropolisLocal(spins, n_chains=chains),
        nk.models.RBM(alpha=alpha, param_dtype=float),
        n_samples=chains * DRAWS,
        n_discard_per_chain=2,
        seed=0,
        sampler_seed=1 + mpijax.rank(),
    )
    return state, nk.operator.IsingJax(spins, chain, h=1.0)


@functools.partial(mpijax.jit, static_argnums=0)
def updated(model: Any, variables: Any, samples: jax.Array, energies: jax.Array) -> Any:
    """Returns the model's new variables, and the ``SRInfo`` of the step."""
    jacobian = linalg.log_jacobian(model.apply, variables, samples.reshape(-1, SPINS))
    update, info = linalg.sr(jacobian, energies.ravel(), damping=DAMPING)
    return jax.tree.map(lambda p, u: p - LEARNING_RATE * u, variables, update), info


def step(state: nk.vqs.MCState, hamiltonian: nk.operator.IsingJax) -> float:
    """Takes one step, and returns the energy before that step."""
    energies = state.local_estimators(hamiltonian).data
    state.variables, info = updated(state.model, state.variables, state.samples, energies)
    if not info.converged:
        raise FloatingPointError(f"the update has a residual of {info.residual}")
    return float(info.energy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--alpha", type=int, default=16, help="hidden units for each spin")
    args = parser.parse_args()
    state, hamiltonian = set_up(args.alpha)
    for done in range(1, args.steps + 1):
        energy = step(state, hamiltonian)
        if mpijax.rank() == 0:
            print(f"step {done}: E = {energy:.4f}, relative error {abs(energy / EXACT - 1):.1e}")


if __name__ == "__main__":
    main()
