"""Times examples/vmc_netket.py against NetKet's own driver, in each way that it can use two cores.

    python benchmarks/vmc_step.py [--steps N]

Every way takes a few steps. The fastest way and the example then take a whole run, whose energies
are plotted against the wall time in build/benchmark/vmc_step.png.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from jobs import MPIJAX_RUN, mpiexec, reports
from matplotlib.figure import Figure
from units import duration

STEP = str(Path(__file__).with_name("netket_step.py"))
EXACT = -2 / np.sin(np.pi / 40)
COMPILING_STEPS, TRIAL_STEPS, AVERAGED_STEPS = 2, 7, 10


def seconds_per_step(report: Any) -> float:
    return statistics.median(report["seconds"][COMPILING_STEPS:])


def plot(runs: dict[str, Any], path: Path) -> None:
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, report in runs.items():
        axes.plot(np.cumsum(report["seconds"]), report["energies"], ".-", label=name)
    axes.axhline(EXACT, color="black", linestyle=":", label="exact")
    axes.set(xlabel="wall time on two cores, with compilation (s)", ylabel="energy", xlim=0)
    axes.set_title("20 Ising spins, 6,740 parameters, 2,048 samples")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    steps = str(parser.parse_args().steps)

    ranks = reports(mpiexec(), STEP, "--mpijax", "--steps", steps)
    ours, cores = ranks[0], ",".join(str(core) for rank in ranks for core in rank["cores"])
    launchers = {
        "one process": (["taskset", "--cpu-list", cores], []),
        "two ranks under `mpijax-run`": (mpiexec(), MPIJAX_RUN),
    }
    ways = {
        f"NetKet, {name}, `on_the_fly={bool(option)}`": (launcher, *module, STEP, *option)
        for name, (launcher, module) in launchers.items()
        for option in ([], ["--on-the-fly"])
    }
    theirs = {name: reports(*way, "--steps", str(TRIAL_STEPS))[0] for name, way in ways.items()}
    fastest = min(theirs, key=lambda name: seconds_per_step(theirs[name]))
    theirs[fastest] = reports(*ways[fastest], "--steps", steps)[0]

    print("| Update | Time of a step | Ratio |\n|---|---|---|")
    for name, report in {"`linalg.sr`, two ranks": ours, **theirs}.items():
        seconds = seconds_per_step(report)
        print(f"| {name} | {duration(seconds)} | {seconds / seconds_per_step(ours):.2f}× |")
    runs = {"NetKet with mpijax's update": ours, "NetKet's fastest way": theirs[fastest]}
    for name, report in runs.items():
        last = report["energies"][-AVERAGED_STEPS:]
        print(f"{name}: the last steps have {np.mean(last):.4f} ± {np.std(last):.4f}")
    print(f"The exact energy is {EXACT:.4f}.")
    (output := Path("build/benchmark")).mkdir(parents=True, exist_ok=True)
    plot(runs, output / "vmc_step.png")


if __name__ == "__main__":
    main()
