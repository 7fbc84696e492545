"""Times sharded programs under mpijax-run, and compares with Gloo, plain MPI and one process.

    python benchmarks/sharded.py [--only CASE ...] [--rounds N]

This script starts the jobs itself, because a process can have only one implementation of XLA's
collectives. The NetKet cases are skipped if NetKet is not installed, unless --only names them.
"""

import argparse
import importlib.util
import statistics
from pathlib import Path

from jobs import MPIJAX_RUN, mpiexec, reports
from units import duration

PROGRAMS = str(Path(__file__).with_name("sharded_programs.py"))
STATISTICS = str(Path(__file__).with_name("global_statistics.py"))
PLAIN_CASES, NETKET_CASES = ["collectives", "fft", "statistics"], ["SR", "minSR"]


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
    if small_cases := [case for case in args.only if case != "statistics"]:
        tables.append(against_gloo(small_cases, args.rounds))
    if "statistics" in args.only:
        tables.append(statistics_of_global_arrays(args.rounds))
    print(text := "\n\n".join(tables))
    (output := Path("build/benchmark")).mkdir(parents=True, exist_ok=True)
    (output / "sharded.md").write_text(text + "\n")


if __name__ == "__main__":
    main()
