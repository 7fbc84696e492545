"""Writes a pickle that holds a sample of every public type that users store.

tests/integration/test_stored.py checks that today's code still loads the files in this folder, so
never overwrite a file. format_2.pickle was written by this script with the code of commit 12a2c3c
and jax 0.12.2. After adding a type, add a sample here and write a new file, in one process:

    python tests/stored/write_sample.py tests/stored/format_3.pickle
"""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mpijax
from mpijax import linalg, stats


def leaves_by_path(tree) -> dict[str, np.ndarray]:
    """Returns the leaves as a checkpoint library such as Orbax stores them."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf) for path, leaf in leaves}


def sample() -> dict:
    rng = np.random.default_rng(0)
    draws = (3 + rng.normal(size=(2, 16))).astype("float32")
    rows = {"real": draws[0], "complex": (draws[0] + 1j * draws[1]).astype("complex64")}
    weights = rng.uniform(0.5, 2, 16).astype("float32")
    accumulators = {
        "moments": stats.Moments.of(rows, weights),
        "running_chains": stats.RunningChains.of({"energy": draws}, max_lag=4),
    }

    jax.block_until_ready(mpijax.allreduce(weights))
    with mpijax.profile() as profile:
        for _ in range(3):
            mpijax.allreduce(weights)
    _, status = mpijax.sendrecv(weights, dest=0, source=0, tag=7, return_status=True)
    diagonal = jnp.array([1.0, 2.0, 4.0])
    return {
        "inputs": {"draws": draws, "rows": rows, "weights": weights},
        **accumulators,
        "leaves": {name: leaves_by_path(tree) for name, tree in accumulators.items()},
        "chain_stats": stats.chain_stats(draws),
        "derived_stats": stats.derived(lambda mean: mean**2, draws),
        "importance_stats": stats.importance_stats(np.log(weights), draws[0]),
        "solve": linalg.cg(lambda x: diagonal * x, jnp.ones(3)),
        "partition": mpijax.partition(7),
        "profile": profile,
        "profile_row": mpijax.ProfileRow("job.py:3", "mean", 2, 64, 0.5, 0.25, 1),
        "status": status,
        "wildcards": (mpijax.ANY_SOURCE, mpijax.ANY_TAG),
        "world": mpijax.world(),
    }


if __name__ == "__main__":
    contents = pickle.dumps(sample())
    with Path(sys.argv[1]).open("xb") as file:
        file.write(contents)
