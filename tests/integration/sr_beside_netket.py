"""Under mpijax-run: ``sr`` gives the update of NetKet's ``VMC_SR``, on global and local arrays."""

import functools

import jax
import netket as nk
import numpy as np

from mpijax import linalg

DAMPING, MOMENTUM = 1e-3, 0.8


@functools.partial(jax.jit, static_argnums=(0, 1))
def our_update(model, holomorphic, params, samples, energies, previous):
    def log_psi(params, x):
        return model.apply({"params": params}, x)

    flat = samples.reshape(-1, samples.shape[-1])
    jacobian = linalg.log_jacobian(log_psi, params, flat, holomorphic=holomorphic)
    options = {"holomorphic": holomorphic, "momentum": MOMENTUM, "previous": previous}
    return linalg.sr(jacobian, energies.ravel(), damping=DAMPING, **options)[0]


def local(tree):
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)), tree)


chain = nk.graph.Chain(6)
spins = nk.hilbert.Spin(1 / 2, chain.n_nodes)
hamiltonian = nk.operator.IsingJax(spins, chain, h=1.0)
init = {"kernel_init": jax.nn.initializers.normal(0.2)}
for model, holomorphic, use_ntk in [
    (nk.models.RBM(alpha=1, param_dtype=float, **init), False, False),
    (nk.models.RBMModPhase(alpha=2, **init), False, True),
    (nk.models.RBM(alpha=2, param_dtype=complex, **init), True, True),
]:
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=16)
    state = nk.vqs.MCState(sampler, model, n_samples=64, seed=0, sampler_seed=1)
    options = {"diag_shift": DAMPING, "momentum": MOMENTUM, "use_ntk": use_ntk, "on_the_fly": False}
    driver = nk.driver.VMC_SR(
        hamiltonian, nk.optimizer.Sgd(0.02), variational_state=state, **options
    )
    previous = jax.tree.map(lambda p: 0 * p, state.parameters)
    for _ in range(2):  # The second step has momentum.
        _, expected = driver.compute_loss_and_update()
        arrays = state.parameters, state.samples, state.local_estimators(hamiltonian).data, previous
        of_global_arrays = local(our_update(model, holomorphic, *arrays))
        with jax.set_mesh(None):
            among_ranks = our_update(model, holomorphic, *local(arrays))
        for found in (of_global_arrays, among_ranks):
            for ours, theirs in zip(*map(jax.tree.leaves, (found, local(expected))), strict=True):
                assert ours.dtype == theirs.dtype
                np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-8)
        driver.update_parameters(previous := expected)
