"""Builds the NetKet steps that the benchmarks time. As a script, it times the larger model.

benchmarks/vmc_step.py runs the script in several ways. This file imports mpijax only for the option
--mpijax, so that a plain process is what a NetKet user would run without MPI.
"""

import argparse
import json
import os
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def make_driver(
    method: str,
    alpha: int = 1,
    chains: int = 32,
    samples: int = 512,
    on_the_fly: bool | None = None,
    **state_options: Any,
) -> tuple[Any, Any]:
    """Returns a driver for "SR" or "minSR" of an RBM on 20 Ising spins, and the Hamiltonian."""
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
        options["on_the_fly"] = on_the_fly
    else:
        kind, options = nk.driver.VMC, {"preconditioner": nk.optimizer.SR(diag_shift=1e-3)}
    return kind(hamiltonian, optimiser, variational_state=state, **options), hamiltonian


def optimisation(method: str) -> tuple[Callable[[int], None], float]:
    """Sets up the small model, and takes three steps.

    Returns a function that takes a given number of further steps, and the energy after the first
    three steps. The energy shows whether two implementations compute the same thing.
    """
    driver, hamiltonian = make_driver(method)

    def run(steps: int) -> None:
        driver.run(steps, show_progress=False)
        jax.block_until_ready(driver.state.parameters)

    run(3)
    return run, float(driver.state.expect(hamiltonian).mean.real)


def large_step_of_netket(on_the_fly: bool) -> Callable[[], float]:
    """Returns a function that takes a step of the larger model, and returns the energy."""
    from netket.logging import RuntimeLog

    driver, _ = make_driver("minSR", 16, 64, 2048, on_the_fly, n_discard_per_chain=2)

    def step() -> float:
        driver.run(1, out=(log := RuntimeLog()), show_progress=False)
        jax.block_until_ready(driver.state.parameters)
        return float(log.data["Energy"]["Mean"][-1].real)

    return step


def large_step_of_the_example() -> Callable[[], float]:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/vmc_netket.py"))
    state, hamiltonian = example["set_up"](alpha=16)
    return lambda: example["step"](state, hamiltonian)


def main() -> None:
    """Prints, on each process, the time and energy of each step, and the cores that it may use."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--on-the-fly", action="store_true", help="the option of NetKet's driver")
    parser.add_argument("--mpijax", action="store_true", help="use mpijax's update")
    args = parser.parse_args()
    step = large_step_of_the_example() if args.mpijax else large_step_of_netket(args.on_the_fly)
    report: dict[str, Any] = {"seconds": [], "energies": [], "cores": [*os.sched_getaffinity(0)]}
    for _ in range(args.steps):
        start = time.perf_counter()
        report["energies"].append(step())
        report["seconds"].append(time.perf_counter() - start)
    # The line and its newline are one write, so that the ranks' reports cannot interleave.
    print(json.dumps(report) + "\n", end="", flush=True)


if __name__ == "__main__":
    main()
