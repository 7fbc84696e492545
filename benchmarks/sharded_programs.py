"""Programs written for JAX's sharding. benchmarks/sharded.py runs this in several jobs."""

import argparse
import importlib.util
import json
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import peers
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from timing import Runner, compare
from units import name_size

import mpijax

EACH = PartitionSpec("slabs")
COLLECTIVES: dict[str, Callable[[Any, int], Any]] = {
    "psum": lambda x, _: lax.psum(x, "slabs"),
    "all_gather": lambda x, n: lax.all_gather(x, "slabs")[(lax.axis_index("slabs") + 1) % n],
    "psum_scatter": lambda x, n: jnp.tile(lax.psum_scatter(x, "slabs", tiled=True), n),
    "all_to_all": lambda x, _: lax.all_to_all(x, "slabs", 0, 0, tiled=True),
    "ppermute": lambda x, n: lax.ppermute(x, "slabs", [(i, (i + 1) % n) for i in range(n)]),
}


def repeated(body: Callable[[Any], Any], state: Any) -> Runner:
    def loop(state: Any, repeats: Any) -> Any:
        return lax.fori_loop(0, repeats, lambda _, carry: body(carry), state)

    program, held = jax.jit(loop, donate_argnums=0), [state]

    def run(repeats: int) -> None:
        held[0] = program(held[0], np.int32(repeats)).block_until_ready()

    return run


def collectives(mesh: Mesh) -> Iterator[tuple[str, Runner]]:
    """Every iteration rewrites its buffer, as a real program does."""
    for name, call in COLLECTIVES.items():
        factor = 1 / mesh.size if "sum" in name else -1

        def step(x: Any, call: Any = call, factor: float = factor) -> Any:
            return call(x, mesh.size) * factor

        body = jax.shard_map(step, mesh=mesh, in_specs=EACH, out_specs=EACH, check_vma=False)
        for size in [8, 2**10, 2**16, 2**20, 2**24] if name == "psum" else [8, 2**16, 2**24]:
            own = np.ones(-(-size // 4 // mesh.size) * mesh.size, np.float32)
            x = jax.make_array_from_process_local_data(NamedSharding(mesh, EACH), own)
            yield f"{name}, {name_size(size)}", repeated(body, x)


def fft(mesh: Mesh) -> Runner:
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "sharded.py"))
    return repeated(lambda u: example["solve"](14 * u, mesh), example["wave"](mesh, 64))


def netket(method: str) -> tuple[Runner, float]:
    """Also gives the energy after three steps."""
    import netket as nk

    chain = nk.graph.Chain(20)
    spins = nk.hilbert.Spin(1 / 2, chain.n_nodes)
    sampler = nk.sampler.MetropolisLocal(spins, n_chains=32)
    state = nk.vqs.MCState(sampler, nk.models.RBM(alpha=1), n_samples=512, seed=0, sampler_seed=1)
    hamiltonian, optimiser = nk.operator.IsingJax(spins, chain, h=1.0), nk.optimizer.Sgd(0.02)
    if method == "minSR":
        kind, options = nk.driver.VMC_SR, {"diag_shift": 1e-3, "use_ntk": True}
    else:
        kind, options = nk.driver.VMC, {"preconditioner": nk.optimizer.SR(diag_shift=1e-3)}
    driver = kind(hamiltonian, optimiser, variational_state=state, **options)

    def run(steps: int) -> None:
        driver.run(steps, show_progress=False)
        jax.block_until_ready(state.parameters)

    run(3)
    return run, float(state.expect(hamiltonian).mean.real)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gloo", action="store_true", help="for a start without mpijax-run")
    parser.add_argument("--only", nargs="+", default=["collectives", "fft", "SR", "minSR"])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    if args.gloo:
        peers.start_gloo()

    mesh, seconds, energies = Mesh(jax.devices(), "slabs"), {}, {}

    def measure(case: str, runner: Runner, duration: float = 0.04) -> None:
        """Shared memory and plain MPI take turns, so that noise hits both alike."""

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
    for method in ("SR", "minSR") if importlib.util.find_spec("netket") else ():
        if method in args.only:
            case = f"NetKet {method} step"
            steps, energies[case] = netket(method)
            measure(case, steps, 0.6)
    if jax.process_index() == 0:
        print(json.dumps({"seconds": seconds, "energies": energies}))


if __name__ == "__main__":
    main()
