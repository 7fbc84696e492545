"""Times sharded programs under mpijax-run, and compares with Gloo, plain MPI and one process.

    python benchmarks/sharded.py [--only CASE ...] [--rounds N]

This script starts the jobs itself, because a process can have only one implementation of XLA's
collectives. The case large-minSR compares two bound ranks with one plain process on the same two
cores. The NetKet cases are skipped if NetKet is not installed, unless --only names them.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from units import duration

PROGRAMS = str(Path(__file__).with_name("sharded_programs.py"))
NETKET_STEP = str(Path(__file__).with_name("netket_step.py"))
STATISTICS = str(Path(__file__).with_name("global_statistics.py"))
MPIJAX_RUN = ["-m", "mpijax_run"]
LARGE_MODEL = "large-minSR"
PLAIN_CASES, NETKET_CASES = ["collectives", "fft", "statistics"], ["SR", "minSR", LARGE_MODEL]


def mpiexec(ranks: int = 2, bind: str = "core") -> list[str]:
    return ["mpiexec", "-n", str(ranks), "--bind-to", bind]


def reports(launcher: list[str], *arguments: str) -> list[Any]:
    """Runs Python under the launcher, and returns the lines of JSON that the job prints."""
    command = ["timeout", "1800", *launcher, sys.executable, *arguments]
    output = subprocess.check_output(command, text=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def against_gloo(cases: list[str], rounds: int) -> str:
    """Returns a table for cases of sharded_programs.py. The single process has one core here."""
    program = [PROGRAMS, "--rounds", str(rounds), "--only", *cases]
    (ours,) = reports(mpiexec(), *MPIJAX_RUN, *program)
    (alone,) = reports(mpiexec(ranks=1), *MPIJAX_RUN, *program)
    # Gloo has a helper thread and may be faster unbound, so its better time counts.
    gloos = [reports(mpiexec(bind=bind), *program, "--gloo")[0] for bind in ("core", "none")]
    lines = ["| Case | mpijax | Gloo | Plain MPI | One process |", "|---|---|---|---|---|"]
    psum_ratios = []
    for case, times in ours["seconds"].items():
        gloo = min(each["seconds"][case]["default"] for each in gloos)
        others = [gloo, times["Plain MPI"], alone["seconds"].get(case, {}).get("default")]
        ratios = (f"{other / times['default']:.3g}×" if other else "" for other in others)
        lines.append(f"| {case} | {duration(times['default'])} | {' | '.join(ratios)} |")
        if case.startswith("psum,"):
            psum_ratios.append(times["Plain MPI"] / times["default"])
    if psum_ratios:
        mean = statistics.geometric_mean(psum_ratios)
        lines.append(f"| psum, geometric mean | | | {mean:.3g}× | |")
    for case, energy in ours["energies"].items():
        gap = abs(energy / gloos[0]["energies"][case] - 1)
        lines += ["", f"{case}: after three steps, the energy is within {gap:.0e} of Gloo's."]
    return "\n".join(lines)


def against_one_process(rounds: int) -> str:
    """Returns a table for the larger NetKet model, with the same cores for both jobs."""
    program = [NETKET_STEP, "--rounds", str(rounds)]
    ranks = reports(mpiexec(), *MPIJAX_RUN, *program)
    cores = ",".join(str(core) for rank in ranks for core in rank["cores"])
    (plain,) = reports(["taskset", "--cpu-list", cores], *program)
    slowest = max(rank["seconds"] for rank in ranks)
    return (
        f"| NetKet minSR step, 6,740 parameters, on CPUs {cores} | Time |\n|---|---|\n"
        f"| one plain process | {duration(plain['seconds'])} |\n"
        f"| two ranks under mpijax-run | {duration(slowest)} |"
    )


def statistics_of_global_arrays(rounds: int) -> str:
    """Returns a table of mpijax's statistics beside JAX's and NetKet's, both under mpijax-run."""
    (seconds,) = reports(mpiexec(), *MPIJAX_RUN, STATISTICS, "--rounds", str(rounds))
    lines = ["| Statistic of `float64` samples | mpijax | JAX or NetKet |", "|---|---|---|"]
    for case, times in seconds.items():
        ratio = times["peer"] / times["mpijax"]
        lines.append(f"| {case} | {duration(times['mpijax'])} | {ratio:.3g}× |")
    return "\n".join(lines)


def main() -> None:
    available = PLAIN_CASES + (NETKET_CASES if importlib.util.find_spec("netket") else [])
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PLAIN_CASES + NETKET_CASES, default=available)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    tables = []
    if small_cases := [case for case in args.only if case not in (LARGE_MODEL, "statistics")]:
        tables.append(against_gloo(small_cases, args.rounds))
    if "statistics" in args.only:
        tables.append(statistics_of_global_arrays(args.rounds))
    if LARGE_MODEL in args.only:
        tables.append(against_one_process(args.rounds))
    print(text := "\n\n".join(tables))
    (output := Path("build/benchmark")).mkdir(parents=True, exist_ok=True)
    (output / "sharded.md").write_text(text + "\n")


if __name__ == "__main__":
    main()
