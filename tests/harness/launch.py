"""Runs a command on several ranks, under a time limit."""

import contextlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from .asserts import showing_values
from .hosts import Unavailable, two_hosts

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
_LAUNCHER = subprocess.getoutput(f"timeout 20 {MPIEXEC} --version").replace("OpenRTE", "Open MPI")
IS_OPEN_MPI = "Open MPI" in _LAUNCHER
# Open MPI's shared-memory component was called vader until version 5.
_OPEN_MPI_SHM = "vader" if "(Open MPI) 4." in _LAUNCHER else "sm"


# Compiling takes most of the suite's time. This spares LLVM's work and leaves XLA's own passes on.
QUICK = {
    "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    " --xla_cpu_parallel_codegen_split_count=1"
}
if importlib.metadata.version("jaxlib").startswith("0.10."):  # its older emitters take half as long
    QUICK["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# Most programs recur on other ranks, in other jobs and in later runs.
CACHE = {
    "JAX_COMPILATION_CACHE_DIR": str(ROOT / "build" / "jax-cache"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
}

# Set by `make test-gpu`: the ranks of the pools then run on real GPUs, by this route.
ON_GPU = os.environ.get("TEST_GPU_TRANSPORT")

# Set by `make test-arm`: every time limit is this many times longer, to allow for emulation.
SLOWDOWN = int(os.environ.get("TEST_SLOWDOWN", 1))

# Set by `make test`: the run then fails unless it has called every public function.
CHECKS_REACH = bool(os.environ.get("TEST_REACH")) and sys.version_info >= (3, 12)


@contextlib.contextmanager
def hosts_or_skip():
    if IS_OPEN_MPI:
        pytest.skip("only MPICH is started on the test hosts")
    try:
        with two_hosts() as hosts:
            yield hosts
    except Unavailable as reason:
        pytest.skip(str(reason))


def environment(**settings):
    """The variables for a job. ``shm=0`` stands for MPIJAX_SHM=0; capitals are taken as given."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("MPIJAX_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)
    return {
        **inherited,
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": f"self,{_OPEN_MPI_SHM}",  # looking for networks takes Open MPI a second
        "JAX_PLATFORMS": "cpu",
        **CACHE,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
        **{k if k.isupper() else f"MPIJAX_{k.upper()}": str(v) for k, v in settings.items()},
    }


def start(ranks, arguments, *, limit, cwd=TESTS, hosts=None, **settings):
    """Starts Python with ``arguments``. With ``ranks=None`` there is no launcher."""
    options = ["--oversubscribe", "--bind-to", "none"] if IS_OPEN_MPI else []
    launcher = [] if ranks is None else [MPIEXEC, *options, "-n", str(ranks)]
    launcher = hosts.launcher(MPIEXEC, ranks) if hosts else launcher
    limit *= SLOWDOWN
    return subprocess.Popen(
        ["timeout", "-k", "5", str(limit), *launcher, sys.executable, *map(str, arguments)],
        env=environment(**settings),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    ended: float  # by time.time()

    @property
    def output(self):
        return self.stdout + self.stderr

    def succeeded(self):
        assert self.status == 0, self.output
        return self


def finish(process):
    stdout, stderr = process.communicate()
    assert process.returncode != 124, f"the job hung:\n{stdout}{stderr}"
    return Outcome(process.returncode, stdout, stderr, time.time())


def run(ranks, arguments, *, limit=90, **settings):
    return finish(start(ranks, arguments, limit=limit, **settings))


PRELUDE = """\
import os, sys, time
import jax, jax.numpy as jnp, numpy as np
import mpijax
from mpi4py import MPI
rank = mpijax.rank()
"""


def write_script(folder, source, prelude=PRELUDE):
    path = folder / "job.py"
    path.write_text(showing_values(prelude + textwrap.dedent(source)))
    return path
