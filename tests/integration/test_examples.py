"""Each example runs on two ranks and reaches its known answer."""

import re
import runpy
import types

import jax
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.launch import QUICK, ROOT, run
from harness.ranks import MPI, assert_close, mpijax, random

pytestmark = pytest.mark.extended


def example(name, *arguments, ranks=2, settings=QUICK):
    return run(ranks, [ROOT / "examples" / name, *arguments], limit=180, **settings).succeeded()


def last_number(outcome, label):
    return float(re.fullmatch(rf".*{label} (\S+)", outcome.stdout.splitlines()[-1])[1])


@pytest.mark.parametrize("solver", ["sr", "minsr"])
def test_vmc_finds_the_ground_state(tmp_path, solver):
    plot = "--plot", tmp_path / "energy.png"
    outcome = example("vmc_ising.py", "--solver", solver, *plot, settings={})
    assert last_number(outcome, "relative error") < 1e-4
    assert (tmp_path / "energy.png").read_bytes().startswith(b"\x89PNG")


def test_importance_sampling_finds_log_z():
    assert last_number(example("importance_sampling.py"), "absolute error") < 0.02


def test_heat_inverse_has_the_one_process_gradient(tmp_path):
    outcome = example("heat_inverse.py", "--plot", tmp_path / "heat.png", ranks=3)
    assert float(re.search(r"one process's by (\S+)", outcome.stdout)[1]) < 1e-14
    assert last_number(outcome, "relative error") < 0.01
    assert (tmp_path / "heat.png").exists()


def test_poisson_has_the_exact_potential_and_gradient():
    report = example("poisson.py", ranks=4).stdout
    errors = re.findall(r"exact one by (\S+)", report)
    assert "converged: True" in report and len(errors) == 2 and max(map(float, errors)) < 1e-8


def test_smc_finds_the_evidence():
    outcome = example("smc_tempering.py")
    error = float(re.search(r"log evidence \S+ ± (\S+),", outcome.stdout)[1])
    assert last_number(outcome, "absolute error") < 3 * error < 0.1
    assert "unreliable" not in outcome.stdout


def test_parallel_tempering_finds_the_exact_free_energies():
    outcome = example("parallel_tempering.py")
    assert "reliable: True" in outcome.stdout and last_number(outcome, "in error bars") < 3
    assert max(map(float, re.findall(r"± (\S+)", outcome.stdout))) < 0.1


def test_data_parallel_training_matches_one_process():
    outcome = example("data_parallel.py")
    first, last = map(float, re.match(r"loss (\S+) -> (\S+)", outcome.stdout).groups())
    assert last < first / 20 and last_number(outcome, "one process's by") < 1e-9


@on_ranks(shm(2), x64=True, limit=120)
def test_a_vmc_step_is_the_one_process_step_with_either_solver():
    vmc = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/vmc_ising.py")))
    params, key = 0.02 * random((110,), "complex128"), jax.random.key(0)
    chains = np.ones((vmc.CHAINS, vmc.SPINS))
    history = vmc.sample(params, chains, mpijax.random.rank_key(key), 4)
    spins = np.reshape(MPI.COMM_WORLD.allgather(np.asarray(history)), (-1, vmc.SPINS))
    slopes = jax.jacfwd(vmc.log_psi, holomorphic=True)(params, spins)
    slopes, energies = (x - x.mean(0) for x in (slopes, vmc.local_energy(params, spins)))
    metric = slopes.conj().T @ slopes + vmc.SHIFT * len(spins) * np.eye(110)
    expected = params - vmc.STEP_SIZE * np.linalg.solve(metric, 2 * slopes.conj().T @ energies)
    for solver in vmc.SOLVERS:
        assert_close(vmc.step(params, chains, key, solver, 4)[0], expected, 1e-10)
