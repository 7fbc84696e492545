"""Builds a copy of the checkout in a temporary folder, and tries it on this node's GPUs.

Start it with .ci/check-gpu. REHEARSE=1 takes the same steps, shortened, on the test doubles.
"""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

REHEARSES = os.environ.get("REHEARSE", "0") not in ("", "0")
SECONDS = 1500 if REHEARSES else 470  # a rehearsal may have to compile on two cores
CORES = len(os.sched_getaffinity(0))
UNIFIED = {"TF_FORCE_UNIFIED_MEMORY": "true", "XLA_CLIENT_MEM_FRACTION": "0.2"}


def output_of(command):
    return subprocess.getoutput(f"timeout 20 {command} 2>/dev/null").strip()


IS_OPEN_MPI = bool(re.search("Open MPI|OpenRTE", output_of("mpiexec --version")))
GPUS = output_of("nvidia-smi --query-gpu=name,driver_version --format=csv,noheader").splitlines()


@dataclass
class Step:
    name: str
    command: list
    variables: dict = field(default_factory=dict)
    needs: tuple = ()  # packages
    skipped: str = ""  # why
    shown: str = "(?!)"  # the lines of its output that belong in the report; by default none
    seconds: float = 90


def on_ranks(ranks, *arguments, bound=False):
    options = ["--oversubscribe"] * IS_OPEN_MPI + ["--bind-to", "core" if bound else "none"]
    return [
        "mpiexec",
        *options,
        "-n",
        str(ranks),
        sys.executable,
        "-m",
        "harness.start_on_gpu",
        *arguments,
    ]


def operations(name, ranks, route, features="nccl", skipped="", **variables):
    options = ["-q", "-x", "-p", "no:cacheprovider", "--noconftest", "tests/on_gpu.py"]
    options += ["-k", "gradients" if ranks == 1 else "operations"] * REHEARSES
    variables |= {"MPIJAX_GPU_TRANSPORT": route, "FEATURES": features}
    command = on_ranks(ranks, "-m", "pytest", *options)
    return Step(name, command, variables, ("pytest",), skipped)


def benchmark(*options):
    return ["benchmarks/run.py", "--no-gloo", "--rounds", "1" if REHEARSES else "3", *options]


def steps(routes):
    """The most telling first. ``routes()`` gives what the self-check has found."""
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    yield Step(
        "self-check", on_ranks(2, "-m", "mpijax"), {"FEATURES": "nccl aware"}, shown=r"^\w[\w ]*: "
    )

    def lacking(route):
        return "" if route in routes() else f"the self-check found no {route} route"

    few = "" if REHEARSES or len(GPUS) > 1 else "it needs two GPUs"
    yield operations("two ranks on one GPU, auto", 2, "auto", "nccl shared", **one_gpu)
    # This step takes all GPUs in one process, so it must not choose a GPU for its rank.
    devices = {"JAX_NUM_CPU_DEVICES": "2"} if REHEARSES else {"JAX_PLATFORMS": "cuda,cpu"}
    sharded, variables = on_ranks(1, "tests/sharded_on_gpu.py"), {"FEATURES": "no gpu", **devices}
    needs = ("pytest", "threadpoolctl")
    yield Step("global arrays and shard_map", sharded, variables, needs, shown="^devices")
    yield operations("one rank, nccl", 1, "nccl", skipped=lacking("nccl"))
    yield operations("two GPUs, nccl", 2, "nccl", skipped=lacking("nccl") or few)
    yield Step(
        "two GPUs, aborting two NCCL communicators",
        on_ranks(2, "tests/abort_on_gpu.py"),
        {"FEATURES": "nccl", "MPIJAX_GPU_TRANSPORT": "nccl", "MPIJAX_SHM": "0"},
        skipped=lacking("nccl") or few,
        seconds=40,
    )
    yield operations("two ranks on one GPU, staged", 2, "staged", "shared", **one_gpu)
    yield operations("one rank, staged", 1, "staged")
    yield operations(
        "two ranks on one GPU, mpi", 2, "mpi", "aware shared", lacking("mpi"), **one_gpu
    )
    yield operations("one rank, mpi", 1, "mpi", "aware", lacking("mpi"))
    yield operations("unified memory", 2, "auto", "nccl unified", **UNIFIED)
    vmc = on_ranks(2, "examples/vmc_ising.py", "--steps", "2" if REHEARSES else "100")
    yield Step("the VMC example", vmc, {"FEATURES": "nccl"}, ("threadpoolctl",), shown="^energy")
    beside = on_ranks(2, *benchmark("--only", "host"))
    yield Step("beside a copy through the host", beside, {"FEATURES": "nccl"}, shown=r"^\|")
    for ranks in (2,) if REHEARSES else (4, 8, 16):
        command = on_ranks(ranks, *benchmark("--only", "allreduce"), bound=True)
        skipped = f"it needs {ranks} cores" * (ranks > CORES)
        name, on_cpu = (
            f"shared memory on {ranks} ranks",
            {"JAX_PLATFORMS": "cpu", "FEATURES": "no gpu"},
        )
        yield Step(name, command, on_cpu, skipped=skipped, shown=r"^\|")


class Check:
    def __init__(self, folder):
        self.folder, self.began = folder, time.monotonic()
        self.report, self.has_failed = [], False
        self.variables = {
            "PYTHONPATH": os.pathsep.join([str(folder), str(folder / "tests")]),
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "MPIJAX_TIMEOUT": "60",
        }

    def run(self, step):
        """Gives whether it passed."""
        began = time.monotonic()
        left = self.began + SECONDS - began
        missing = [name for name in step.needs if not importlib.util.find_spec(name)]
        skipped = step.skipped or (missing and f"{missing[0]} is not installed")
        if skipped or left < 10:
            self.note(f"skipped  {step.name}: {skipped or 'the time is up'}")
            return False
        limit = min(step.seconds * (5 if REHEARSES else 1), left - 5)
        done = subprocess.run(
            ["timeout", "-k", "5", str(limit), *step.command],
            cwd=self.folder,
            env=os.environ | self.variables | step.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        lines, passed = done.stdout.splitlines(), done.returncode == 0
        how = {0: "", 124: ", stopped by its time limit"}.get(
            done.returncode, f", status {done.returncode}"
        )
        verdict = "passed" if passed else "FAILED"
        self.note(f"{verdict:8} {step.name} ({time.monotonic() - began:.0f} s{how})")
        if not passed:
            print(done.stdout, flush=True)
        wanted = step.shown if passed else "(?i)error|fail|fake device"
        shown = list(dict.fromkeys(line for line in lines if re.search(wanted, line)))
        self.report += [
            f"           {line[:240]}" for line in (shown if passed else (shown or lines)[-4:])
        ]
        self.has_failed |= not passed
        return passed

    def note(self, line):
        print(line, flush=True)
        self.report.append(line)

    def build(self):
        kind = "None" if REHEARSES else "Release"
        configure = f'cmake -S . -B build -DCMAKE_BUILD_TYPE={kind} -DPython_EXECUTABLE="$0"'
        script = (
            f"{configure} && cmake --build build -j {CORES} && cmake --install build --prefix ."
        )
        return self.run(Step("build", ["sh", "-c", script, sys.executable], seconds=300))


def versions():
    """Leaves NCCL out: pip's copy may not be the loaded copy, which the self-check reports."""
    found = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    wanted = r"jax|jaxlib|jax[-_]cuda\d+[-_]plugin|mpi4py|mpijax"
    return ", ".join(
        f"{name} {found[name]}" for name in sorted(found) if re.fullmatch(wanted, name)
    )


def main():
    if not GPUS and not REHEARSES:
        sys.exit("nvidia-smi finds no GPU. To try this script on the test doubles, set REHEARSE=1.")
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory(prefix="mpijax-check-") as folder:
        for part in ("csrc", "mpijax", "mpijax_run", "tests", "examples", "benchmarks"):
            ignored = shutil.ignore_patterns("*.so", "__pycache__")
            shutil.copytree(root / part, Path(folder, part), ignore=ignored)
        shutil.copy(root / "CMakeLists.txt", folder)
        check = Check(Path(folder))
        if check.build():
            for step in steps(
                lambda: "".join(line for line in check.report if "GPU routes" in line)
            ):
                check.run(step)
    hardware = "the test doubles, in an unoptimised build" if REHEARSES else "; ".join(GPUS)
    print("\n==== mpijax on a GPU node", f"{hardware}; {CORES} cores", versions(), sep="\n")
    print(*check.report, "FAILED" if check.has_failed else "nothing failed", sep="\n")
    sys.exit(check.has_failed)


if __name__ == "__main__":
    main()
