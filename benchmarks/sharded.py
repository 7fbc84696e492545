"""Times sharded programs under mpijax-run, beside Gloo, plain MPI and one process.

    python benchmarks/sharded.py

It starts the jobs itself, since a process has one implementation of XLA's collectives. Arguments
go to sharded_programs.py. NetKet is left out if it is not installed.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from units import duration

PROGRAMS = Path(__file__).with_name("sharded_programs.py")


def job(*options: str, ranks: int = 2, bind: str = "core") -> Any:
    launcher = ["timeout", "1800", "mpiexec", "-n", str(ranks), "--bind-to", bind]
    command = [
        *launcher,
        sys.executable,
        *([] if "--gloo" in options else ["-m", "mpijax_run"]),
        str(PROGRAMS),
        *options,
        *sys.argv[1:],
    ]
    output = subprocess.check_output(command, text=True)
    return json.loads(next(line for line in output.splitlines() if line.startswith("{")))


def main() -> None:
    ours, alone = job(), job(ranks=1)["seconds"]
    gloos = [job("--gloo", bind=bind) for bind in ("core", "none")]
    lines = ["| Case | mpijax | Gloo | Plain MPI | One process |", "|---|---|---|---|---|"]
    sums = []
    for case, times in ours["seconds"].items():
        gloo = min(each["seconds"][case]["default"] for each in gloos)
        peers = [gloo, times["Plain MPI"], alone.get(case, {}).get("default")]
        ratios = (f"{peer / times['default']:.3g}×" if peer else "" for peer in peers)
        lines.append(f"| {case} | {duration(times['default'])} | {' | '.join(ratios)} |")
        sums += [times["Plain MPI"] / times["default"]] * case.startswith("psum,")
    if sums:
        lines.append(f"| psum, geometric mean | | | {statistics.geometric_mean(sums):.3g}× | |")
    for case, energy in ours["energies"].items():
        gap = abs(energy / gloos[0]["energies"][case] - 1)
        lines += ["", f"{case}: the energy after three differs from Gloo's by {gap:.0e} of it."]
    print(table := "\n".join(lines))
    (output := Path("build/benchmark")).mkdir(parents=True, exist_ok=True)
    (output / "sharded.md").write_text(table + "\n")


if __name__ == "__main__":
    main()
