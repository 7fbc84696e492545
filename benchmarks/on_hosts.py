"""Runs run.py in two network namespaces of this machine, connected by a link of limited speed.

    python benchmarks/on_hosts.py --rate 1gbit --only overlap

This needs root, iproute2 and MPICH. Options other than --rate and --ranks are passed to run.py.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))


def main() -> None:
    from harness.hosts import two_hosts

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", default="1gbit", help="the link's speed, in the units of tc")
    parser.add_argument("--ranks", type=int, default=2, help="half of them run on each host")
    args, others = parser.parse_known_args()
    # mpiexec would bind the first rank of both hosts to the same core, so taskset binds the ranks.
    cores = " ".join(map(str, sorted(os.sched_getaffinity(0))))
    bound = f'c=({cores}); exec taskset -c ${{c[PMI_RANK % ${{#c[@]}}]}} "$@"'
    with two_hosts() as hosts:
        hosts.shape(args.rate)
        launcher = ["timeout", "3600", *hosts.launcher("mpiexec", args.ranks)]
        program = [
            sys.executable,
            str(HERE / "run.py"),
            "--no-gloo",
            "--output",
            "build/benchmark/hosts",
            *others,
        ]
        sys.exit(subprocess.run([*launcher, "bash", "-c", bound, "-", *program]).returncode)


if __name__ == "__main__":
    main()
