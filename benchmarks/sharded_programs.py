"""Times programs written for JAX's sharding, and prints the times as one line of JSON.

benchmarks/sharded.py runs this script once for each implementation of XLA's collectives.
"""

import argparse
import json
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import baselines
import jax
import jax.numpy as jnp
import netket_step
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from timing import Runner, compare
from units import name_size

import mpijax

SPLIT = PartitionSpec("slabs")
COLLECTIVES: dict[str, Callable[[Any, int], Any]] = {
    "psum": lambda x, _: lax.psum(x, "slabs"),
    "all_gather": lambda x, n: lax.all_gather(x, "slabs")[(lax.axis_index("slabs") + 1) % n],
    "psum_scatter": lambda x, n: jnp.tile(lax.psum_scatter(x, "slabs", tiled=True), n),
    "all_to_all": lambda x, _: lax.all_to_all(x, "slabs", 0, 0, tiled=True),
    "ppermute": lambda x, n: lax.ppermute(x, "slabs", [(i, (i + 1) % n) for i in range(n)]),
}


def repeated(body: Callable[[Any], Any], state: Any) -> Runner:
    """Returns a runner that repeats ``body`` in one jitted loop, on a donated global array."""

    def loop(state: Any, repeats: Any) -> Any:
        return lax.fori_loop(0, repeats, lambda _, carry: body(carry), state)

    program, held = jax.jit(loop, donate_argnums=0), [state]

    def run(repeats: int) -> None:
        held[0] = program(held[0], np.int32(repeats)).block_until_ready()

    return run


def collectives(mesh: Mesh) -> Iterator[tuple[str, Runner]]:
    """Yields each collective at several sizes.

    Every iteration rewrites its buffer, as a real program does.
    """
    for name, call in COLLECTIVES.items():
        factor = 1 / mesh.size if "sum" in name else -1

        def step(x: Any, call: Any = call, factor: float = factor) -> Any:
            return call(x, mesh.size) * factor

        body = jax.shard_map(step, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT, check_vma=False)
        for size in [8, 2**10, 2**16, 2**20, 2**24] if name == "psum" else [8, 2**16, 2**24]:
            own = np.ones(-(-size // 4 // mesh.size) * mesh.size, np.float32)
            x = jax.make_array_from_process_local_data(NamedSharding(mesh, SPLIT), own)
            yield f"{name}, {name_size(size)}", repeated(body, x)


def fft(mesh: Mesh) -> Runner:
    """Returns a runner for the Poisson solve of examples/sharded.py, on a grid of 64³."""
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sharded.py"))
    return repeated(lambda u: example["solve"](14 * u, mesh), example["wave"](mesh, 64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gloo", action="store_true", help="use Gloo; start without mpijax-run")
    parser.add_argument("--only", nargs="+", default=["collectives", "fft"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if args.gloo:
        baselines.start_gloo()

    mesh, seconds, energies = Mesh(jax.devices(), "slabs"), {}, {}

    def measure(case: str, runner: Runner, duration: float = 0.04) -> None:
        """Times shared memory and plain MPI in turn, so that noise affects both equally."""

        def switch(name: str) -> None:
            mpijax.config.shm = name == "default"
            runner(1)

        names = ["default"] + ["Plain MPI"] * (mesh.size > 1 and not args.gloo)
        seconds[case] = compare(dict.fromkeys(names, runner), args.rounds, duration, switch)

    if "collectives" in args.only and mesh.size > 1:
        for case, runner in collectives(mesh):
            measure(case, runner)
    if "fft" in args.only:
        measure("Poisson by FFT, 64³", fft(mesh))
    for method in ("SR", "minSR"):
        if method in args.only:
            case = f"NetKet {method} step"
            steps, energies[case] = netket_step.optimisation(method)
            measure(case, steps, 0.6)
    if jax.process_index() == 0:
        print(json.dumps({"seconds": seconds, "energies": energies}))


if __name__ == "__main__":
    main()
