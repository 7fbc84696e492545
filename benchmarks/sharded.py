"""Times sharded programs under mpijax-run, beside Gloo, plain MPI and one process.

    python benchmarks/sharded.py

It starts the jobs itself, since a process has one implementation of XLA's collectives. Arguments
go to sharded_programs.py. NetKet is left out if it is not installed.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from units import duration

PROGRAMS = Path(__file__).with_name("sharded_programs.py")


def job(*options: str, ranks: int = 2, bind: str = "core", **variables: str) -> Any:
    launcher = ["timeout", "1800", "mpiexec", "-n", str(ranks), "--bind-to", bind]
    command = [
        *launcher,
        sys.executable,
        "-m",
        "mpijax_run",
        str(PROGRAMS),
        *options,
        *sys.argv[1:],
    ]
    output = subprocess.check_output(command, env=os.environ | variables, text=True)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def main() -> None:
    ours, plain, alone = job(), job(MPIJAX_SHM="0"), job(ranks=1)
    gloos = [job("--gloo", bind=bind) for bind in ("core", "none")]
    best = {case: min(gloo["seconds"][case] for gloo in gloos) for case in ours["seconds"]}
    peers = {"Gloo": best, "Plain MPI": plain["seconds"], "One process": alone["seconds"]}
    lines = [f"| Case | mpijax | {' | '.join(peers)} |", "|---|---|---|---|---|"]
    for case, seconds in ours["seconds"].items():
        ratios = (f"{peer[case] / seconds:.3g}×" if case in peer else "" for peer in peers.values())
        lines.append(f"| {case} | {duration(seconds)} | {' | '.join(ratios)} |")
    if sums := [plain["seconds"][c] / t for c, t in ours["seconds"].items() if "psum," in c]:
        lines.append(f"| psum, geometric mean | | | {statistics.geometric_mean(sums):.3g}× | |")
    for case, energy in ours["energies"].items():
        gap = abs(energy / gloos[0]["energies"][case] - 1)
        lines += ["", f"{case}: the energy after three differs from Gloo's by {gap:.0e} of it."]
    print(table := "\n".join(lines))
    (output := Path("build/benchmark")).mkdir(parents=True, exist_ok=True)
    (output / "sharded.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
