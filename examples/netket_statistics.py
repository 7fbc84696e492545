"""Analyses the samples of a NetKet state with mpijax, on the global arrays that NetKet makes.

It optimises a small wave function, and estimates its energy with ``chain_stats``. It then reweights
the same samples with ``importance_stats``, to estimate the energy of a nearby wave function without
sampling again. Both estimates are printed beside the exact sum over all configurations.

    pip install ".[netket]"
    mpiexec -n 2 mpijax-run examples/netket_statistics.py
"""

import copy

import jax
import netket as nk

import mpijax


def main() -> None:
    chain = nk.graph.Chain(8)
    spins = nk.hilbert.Spin(1 / 2, chain.n_nodes)
    hamiltonian = nk.operator.IsingJax(spins, chain, h=1.0)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=32)
    model = nk.models.RBM(alpha=1, param_dtype=float)
    state = nk.vqs.MCState(sampler, model, n_samples=4096, seed=0, sampler_seed=1)
    optimiser = nk.optimizer.Sgd(0.03)
    driver = nk.driver.VMC_SR(hamiltonian, optimiser, variational_state=state, diag_shift=1e-2)
    driver.run(20, show_progress=False)

    # The samples have the shape (chains, draws, spins), and the chains are split over the devices.
    samples = state.samples
    energy = mpijax.stats.chain_stats(local_energies(state, hamiltonian, samples))

    nearby = copy.copy(state)
    nearby.parameters = jax.tree.map(lambda p: 0.9 * p, state.parameters)
    # The weights keep the shape (chains, draws), so that the error counts the autocorrelation.
    log_w = 2 * (nearby.log_value(samples) - state.log_value(samples)).real
    reweighted = mpijax.stats.importance_stats(log_w, local_energies(nearby, hamiltonian, samples))

    exact = [exact_energy(each, hamiltonian) for each in (state, nearby)]
    if jax.process_index() == 0:
        print(f"sampled:    {energy.mean:.4f} ± {energy.error_of_mean:.4f}, exact {exact[0]:.4f}")
        mean, error = reweighted.mean, reweighted.error_of_mean
        print(f"reweighted: {mean:.4f} ± {error:.4f}, exact {exact[1]:.4f}")


def local_energies(
    state: nk.vqs.MCState, hamiltonian: nk.operator.IsingJax, x: jax.Array
) -> jax.Array:
    """Returns ⟨x|H|ψ⟩ / ⟨x|ψ⟩ for configurations ``x``, which need not be the state's samples."""
    connected, elements = hamiltonian.get_conn_padded(x)
    ratios = jax.numpy.exp(state.log_value(connected) - state.log_value(x)[..., None])
    return (elements * ratios).sum(-1)


def exact_energy(state: nk.vqs.MCState, hamiltonian: nk.operator.IsingJax) -> float:
    psi = jax.device_get(state.to_array())
    return float(psi @ (hamiltonian.to_sparse() @ psi))


if __name__ == "__main__":
    main()
