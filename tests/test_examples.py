"""Each example runs on two ranks and reaches its known answer."""

import re
import runpy

import jax
import numpy as np
from harness.jobs import on_ranks, shm
from harness.launch import QUICK, ROOT, run
from harness.ranks import collectives_in


def example(name, *arguments, ranks=2, settings=QUICK):
    return run(ranks, [ROOT / "examples" / name, *arguments], limit=180, **settings).succeeded()


def last_number(outcome, label):
    return float(re.fullmatch(rf".*{label} (\S+)", outcome.stdout.splitlines()[-1])[1])


def test_vmc_finds_the_ground_state(tmp_path):
    outcome = example("vmc_ising.py", "--plot", tmp_path / "energy.png", settings={})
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


def test_minsr_takes_the_same_steps_as_sr():
    options = "--steps", "3", "--draws", "4"
    sr, minsr = (example("vmc_ising.py", "--solver", s, *options).stdout for s in ("sr", "minsr"))
    energies = [float(re.search(r"^energy (\S+),", text, re.M)[1]) for text in (sr, minsr)]
    assert abs(energies[0] - energies[1]) < 1e-3 and energies[0] < -10.4  # it starts at -10


def test_smc_finds_the_evidence():
    assert last_number(example("smc_tempering.py"), "absolute error") < 0.1


def test_data_parallel_training_matches_one_process():
    outcome = example("data_parallel.py")
    first, last = map(float, re.match(r"loss (\S+) -> (\S+)", outcome.stdout).groups())
    assert last < first / 20 and last_number(outcome, "one process's by") < 1e-9


@on_ranks(shm(2), x64=True)
def test_a_vmc_step_has_two_collectives_outside_its_solver():
    vmc = runpy.run_path(str(ROOT / "examples/vmc_ising.py"))
    vmc["SOLVERS"]["none"] = lambda slopes, energies: energies @ slopes
    state = np.zeros(110, complex), np.ones((vmc["CHAINS"], 10)), jax.random.key(0)
    assert collectives_in(lambda: vmc["step"](*state, "none", 16)) == 2 * ["allreduce"]
