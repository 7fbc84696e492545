"""Starts the jobs of the benchmarks that compare separate processes."""

import json
import subprocess
import sys
from typing import Any

MPIJAX_RUN = ["-m", "mpijax_run"]


def mpiexec(ranks: int = 2, bind: str = "core") -> list[str]:
    return ["mpiexec", "-n", str(ranks), "--bind-to", bind]


def reports(launcher: list[str], *arguments: str) -> list[Any]:
    """Runs Python under the launcher, and returns the lines of JSON that the job prints."""
    command = ["timeout", "1800", *launcher, sys.executable, *arguments]
    output = subprocess.check_output(command, text=True)
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]
