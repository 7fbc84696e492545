"""NetKet programs run on two ranks under mpijax-run, and can call mpijax on their arrays."""

import importlib.util
import re

import pytest
from harness.launch import QUICK, ROOT, run, write_script

SOURCE = """
    import jax, netket as nk, numpy as np

    chain = nk.graph.Chain(6)
    spins = nk.hilbert.Spin(1 / 2, chain.n_nodes)
    hamiltonian = nk.operator.IsingJax(spins, chain, h=1.0)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=32)
    state = nk.vqs.MCState(sampler, nk.models.RBM(alpha=1), n_samples=512, seed=0, sampler_seed=1)
    driver = nk.driver.VMC_SR(
        hamiltonian, nk.optimizer.Sgd(0.05), variational_state=state, diag_shift=1e-2
    )
    driver.run(60, out=(log := nk.logging.RuntimeLog()), show_progress=False)

    assert jax.config.jax_cpu_collectives_implementation == "mpi"
    assert [len(shard.data) for shard in state.samples.addressable_shards] == [16]
    # The critical Ising ring maps to free fermions. The untrained state is 20 % above this energy.
    exact = -2 / np.sin(np.pi / (2 * chain.n_nodes))
    np.testing.assert_allclose(np.mean(log.data["Energy"]["Mean"][-10:]), exact, rtol=0.005)
"""


pytestmark = [
    pytest.mark.netket,
    pytest.mark.skipif(not importlib.util.find_spec("netket"), reason="needs the `netket` extra"),
]


def test_the_examples_estimates_cover_the_exact_energies():
    example = ROOT / "examples" / "netket_statistics.py"
    report = run(2, ["-m", "mpijax_run", example], limit=240, **QUICK).succeeded().stdout
    rows = [list(map(float, row)) for row in re.findall(r"(\S+) ± (\S+), exact (\S+)", report)]
    assert len(rows) == 2
    for mean, error, exact in rows:
        assert abs(mean - exact) < 4 * error < 0.3


def test_netket_finds_the_ground_energy_of_an_ising_ring(tmp_path):
    run(2, ["-m", "mpijax_run", write_script(tmp_path, SOURCE, "")], limit=240, **QUICK).succeeded()


def test_the_example_with_our_update_approaches_the_ground_energy():
    arguments = [ROOT / "examples" / "vmc_netket.py", "--alpha", "1", "--steps", "100"]
    report = run(2, arguments, limit=240, **QUICK).succeeded().stdout
    assert float(report.split()[-1]) < 3e-3


def test_sr_is_netkets_update_on_the_same_samples():
    script = ROOT / "tests" / "integration" / "sr_beside_netket.py"
    run(2, ["-m", "mpijax_run", script], limit=400, **QUICK).succeeded()
