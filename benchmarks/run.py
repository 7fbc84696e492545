"""Times mpijax's calls, and compares with mpi4jax, JAX's psum over Gloo, and mpi4py.

    mpiexec -n 2 --bind-to core python benchmarks/run.py

The script writes results.md and results.png to --output. It skips mpi4jax if that is not installed.
"""

import argparse
import importlib.util
import statistics
from pathlib import Path

import baselines
import cases
import jax
import programs
from mpi4py import MPI
from timing import WORLD, compare, cpu_ticks
from units import duration

import mpijax

GROUPS = cases.GROUPS | {"halos": programs.halos, "solvers": programs.solvers, "vmc": programs.vmc}
Times = dict[str, dict[str, float]]  # seconds, by case and implementation


def rows(group: str, results: Times) -> list[str]:
    """Formats one group's results as rows of a Markdown table."""
    lines = []
    for case, times in results.items():
        ours, *others = times.items()
        beside = ", ".join(f"{name} {duration(t)} ({t / ours[1]:.2f}×)" for name, t in others)
        lines.append(f"| {group} | {case} | {duration(ours[1])} | {beside} |")
    if len(results) > 2 and all("mpi4jax" in times for times in results.values()):
        mean = statistics.geometric_mean(t["mpi4jax"] / t["mpijax"] for t in results.values())
        lines.append(f"| {group} | geometric mean | | mpi4jax {mean:.2f}× |")
    return lines


def plot(results: Times, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in results[list(results)[-1]]:
        micros = [1e6 * times.get(name, float("nan")) for times in results.values()]
        style = {"color": "grey", "linestyle": ":"} if name == "floor" else {"marker": "o"}
        axes.loglog(cases.SIZES, micros, label=name, **style)
    axes.set_xticks(cases.SIZES, list(results))
    axes.minorticks_off()
    axes.set(title=title, xlabel="float32 allreduce in a compiled loop", ylabel="µs per call")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--no-gloo", action="store_true")
    args = parser.parse_args()

    mpijax.use_local_gpu()
    jax.config.update("jax_enable_x64", True)
    if "allreduce" in args.only and not args.no_gloo and WORLD.size > 1:
        baselines.start_gloo()
    library, version = MPI.get_vendor()
    title = f"{WORLD.size} ranks, {library} {'.'.join(map(str, version))}, jax {jax.__version__}"
    lines = [f"{title}, {jax.default_backend()}, {mpijax.world().transport}", ""]
    lines += ["| Group | Case | mpijax | Others (their time over ours) |", "|---|---|---|---|"]
    results, start = {}, cpu_ticks()
    for group in args.only:
        work = GROUPS[group]()
        results[group] = {case: compare(runners, args.rounds) for case, runners in work}
        lines += rows(group, results[group])
        if WORLD.rank == 0:
            print(*rows(group, results[group]), sep="\n", flush=True)

    if WORLD.rank == 0:
        stolen, ticks = (now - before for now, before in zip(cpu_ticks(), start, strict=True))
        lines += ["", f"Other virtual machines took {stolen / ticks:.1%} of the CPU time."]
        print(lines[-1])
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / "results.md").write_text("\n".join(lines) + "\n")
        if "allreduce" in results and importlib.util.find_spec("matplotlib"):
            plot(results["allreduce"], title, args.output / "results.png")


if __name__ == "__main__":
    main()
