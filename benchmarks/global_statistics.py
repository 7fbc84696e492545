"""Times mpijax's statistics of a global array beside JAX's and NetKet's, and prints JSON.

benchmarks/sharded.py runs this script under mpijax-run. Both sides get the same array, and are
jitted functions that Python calls, so their dispatch is timed too.
"""

import argparse
import importlib.util
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from timing import compare, from_python

import mpijax

Function = Callable[[Any], Any]


def cases() -> Iterator[tuple[str, tuple[int, ...], Function, Function]]:
    """Yields the name of a case, the shape of its samples, mpijax's function and the peer's."""
    for length in (4096, 10**6):
        yield "logsumexp", (length,), mpijax.logsumexp, jax.nn.logsumexp
        yield "var", (length,), mpijax.var, jnp.var
    median = (lambda x: mpijax.stats.quantile(x, 0.5), lambda x: jnp.quantile(x, 0.5))
    yield "quantile", (10**7,), *median
    if importlib.util.find_spec("netket"):
        import netket

        for shape in [(512, 8), (64, 1024)]:
            yield "chain_stats", shape, mpijax.stats.chain_stats, netket.stats.statistics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    jax.config.update("jax_enable_x64", True)
    seconds = {}
    for name, shape, ours, theirs in cases():
        mesh = jax.sharding.get_mesh()  # Importing NetKet sets a mesh, which all arrays must use.
        mesh = Mesh(jax.devices(), "i") if mesh.empty else mesh
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        draw = jax.jit(jax.random.normal, static_argnums=1, out_shardings=sharding)
        x = draw(jax.random.key(0), shape)
        runners = {"mpijax": from_python(jax.jit(ours), x), "peer": from_python(jax.jit(theirs), x)}
        case = f"`{name}` of {' × '.join(f'{n:,}' for n in shape)}"
        seconds[case] = compare(runners, min(rounds, 3) if name == "quantile" else rounds, 0.1)
    if jax.process_index() == 0:
        print(json.dumps(seconds))


if __name__ == "__main__":
    main()
