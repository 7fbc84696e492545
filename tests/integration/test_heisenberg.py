"""examples/vmc_heisenberg.py, against Lanczos, and across a stop, a kill and a change of ranks."""

import itertools
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse.linalg
from harness.launch import ROOT, finish, run, start

pytestmark = pytest.mark.extended

EXAMPLE = ROOT / "examples" / "vmc_heisenberg.py"


def by_lanczos():
    """The ground state's energy and Binder ratio, among the states of total spin zero along z."""
    states = np.sort([sum(1 << i for i in up) for up in itertools.combinations(range(16), 8)])
    size, columns = len(states), np.arange(len(states))
    hamiltonian = scipy.sparse.csr_array((size, size))
    for i in range(16):
        for j in ((i + 4) % 16, i - i % 4 + (i + 1) % 4):
            differ = (states >> i ^ states >> j) & 1
            swapped = np.searchsorted(states, states ^ differ * (1 << i | 1 << j))
            hamiltonian += scipy.sparse.csr_array((np.full(size, 0.5), (swapped, columns)))
    hamiltonian -= 32 / 4 * scipy.sparse.eye_array(size)  # S·S is half the swap, less a quarter
    (energy,), vector = scipy.sparse.linalg.eigsh(hamiltonian, 1, which="SA")
    m = sum((-1) ** (i + i // 4) * (2.0 * (states >> i & 1) - 1) for i in range(16))
    return energy, (vector[:, 0] ** 2 @ m**4) / (vector[:, 0] ** 2 @ m**2) ** 2


def estimate(report, label):
    return map(float, re.search(rf"{label} (\S+) ± ([\d.]+)", report).groups())


def saved_steps(folder):
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


def saved(folder, step):
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer().restore(folder / str(step) / "default")


def rank_processes(folder):
    """Of the job that was given this folder."""
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_text().split("\0")
        except OSError:
            continue
        if words[1:2] == [str(EXAMPLE)] and str(folder) in words:
            yield int(process.name)


def wait_until(condition, job):
    while not condition():
        assert job.poll() is None, job.communicate()
        time.sleep(0.001)


def test_it_finds_the_ground_state(tmp_path):
    report = run(2, [EXAMPLE, "--plot", tmp_path / "energy.png"], limit=300).succeeded().stdout
    energy, binder = by_lanczos()
    assert f"exact {energy:.4f}" in report
    found, error = estimate(report, "energy")
    assert energy - 4 * error < found < 0.995 * energy
    found, error = estimate(report, "Binder ratio")
    assert abs(found - binder) < 4 * error + 0.02 * binder
    assert (tmp_path / "energy.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_is_stopped_killed_and_resumed_on_three_ranks_is_the_same_run(tmp_path):
    broken, straight = tmp_path / "broken", tmp_path / "straight"

    def arguments(folder, steps=1000, every=1000):
        return [EXAMPLE, "--checkpoints", folder, "--steps", steps, "--every", every]

    job = start(2, arguments(broken, every=10), limit=200)
    wait_until(lambda: saved_steps(broken), job)
    os.kill(max(rank_processes(broken)), signal.SIGTERM)
    (stopped,) = re.findall(r"stopped after step (\d+)", finish(job).succeeded().stdout)
    assert saved_steps(broken) == sorted({10, int(stopped)})

    job = start(2, arguments(broken, every=1), limit=200)
    wait_until(lambda: any(broken.glob("*tmp*/*/*")), job)  # it is writing a checkpoint
    for pid in list(rank_processes(broken)):
        os.kill(pid, signal.SIGKILL)
    assert finish(job).status != 0

    steps = saved_steps(broken)[-1] + 3
    resumed = run(3, arguments(broken, steps), limit=200).succeeded()
    assert f" {steps - 3}/{steps} " in resumed.stderr and " 0/" not in resumed.stderr
    run(2, arguments(straight, steps), limit=200).succeeded()
    (*found, chains, energies), expected = saved(broken, steps), saved(straight, steps)
    np.testing.assert_array_equal(chains, expected[-2])
    for a, b in zip([*found, energies], [*expected[:-2], expected[-1]], strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-10)
