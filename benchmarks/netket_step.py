"""Builds the NetKet steps that the benchmarks time. As a script, it times the larger model.

benchmarks/sharded.py runs the script under mpijax-run and as one plain process. This file imports
neither mpijax nor mpi4py, so that the plain process is what a NetKet user would run without MPI.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def optimisation(
    method: str, alpha: int = 1, chains: int = 32, samples: int = 512, **state_options: Any
) -> tuple[Callable[[int], None], float]:
    """Sets up "SR" or "minSR" for an RBM on an Ising chain of 20 spins, and takes three steps.

    Returns a function that takes a given number of further steps, and the energy after the first
    three steps. The energy shows whether two implementations compute the same thing.
    """
    import netket as nk

    chain = nk.graph.Chain(20)
    spins = nk.hilbert.Spin(1 / 2, chain.n_nodes)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=chains)
    model = nk.models.RBM(alpha=alpha, param_dtype=float)
    state = nk.vqs.MCState(
        sampler, model, n_samples=samples, seed=0, sampler_seed=1, **state_options
    )
    hamiltonian, optimiser = nk.operator.IsingJax(spins, chain, h=1.0), nk.optimizer.Sgd(0.02)
    if method == "minSR":
        kind, options = nk.driver.VMC_SR, {"diag_shift": 1e-3, "use_ntk": True}
    else:
        kind, options = nk.driver.VMC, {"preconditioner": nk.optimizer.SR(diag_shift=1e-3)}
    driver = kind(hamiltonian, optimiser, variational_state=state, **options)

    def run(steps: int) -> None:
        driver.run(steps, show_progress=False)
        jax.block_until_ready(state.parameters)

    run(3)
    return run, float(state.expect(hamiltonian).mean.real)


def main() -> None:
    """Prints, on each process, the median time of a step and the cores that the process may use."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    run, _ = optimisation("minSR", alpha=16, chains=64, samples=2048, n_discard_per_chain=2)
    run(1)  # This step reuses the samples that were drawn for the energy, so it is not timed.
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        run(1)
        times.append(time.perf_counter() - start)
    report = {"seconds": statistics.median(times), "cores": sorted(os.sched_getaffinity(0))}
    # The line and its newline are one write, so that the ranks' reports cannot interleave.
    print(json.dumps(report) + "\n", end="", flush=True)


if __name__ == "__main__":
    main()
