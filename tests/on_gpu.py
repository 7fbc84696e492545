"""What .ci/check-gpu runs on every rank, for each route. It compiles few programs."""

import jax
import jax.numpy as jnp
import numpy as np
from harness.catalogue import catalogue
from harness.ranks import (
    assert_close,
    assert_same_on_all_ranks,
    everyones,
    mpijax,
    own,
    random,
    uneven,
)


def on_cpu(function, *args):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*args))


def test_operations():
    size, rank, entries = mpijax.size(), mpijax.rank(), catalogue().values()
    xs = everyones((size, 2))
    found = jax.jit(lambda x: [entry.call(x) for entry in entries])(own(*xs))
    assert_close(found, on_cpu(lambda xs: [entry.model(xs, rank) for entry in entries], xs))

    large = everyones((3 * 2**20,))  # more than a staging buffer
    assert_close(mpijax.allreduce(own(*large)), large.sum(0))
    peers = (rank + 1) % size, (rank - 1) % size
    requests = [mpijax.isend(own(*large), peers[0]), mpijax.irecv(large[0], peers[1])]
    assert_close(mpijax.wait_all(requests)[1], large[peers[1]])


def test_gradients():
    xs, entries = everyones((mpijax.size(), 2)), catalogue().values()

    def ours(x):
        return sum(jnp.sin(entry.call(x)).sum() for entry in entries)

    def model(xs):
        return sum(jnp.sin(e.model(xs, r)).sum() for e in entries for r in range(len(xs)))

    assert_close(jax.jit(jax.grad(ours))(own(*xs)), own(*on_cpu(jax.grad(model), xs)), 1e-4)


def test_statistics_and_solvers():
    x, z = 100 + random((6, 40)), random((6,), "complex64")

    @jax.jit
    def statistics(x, z):
        chains, half = mpijax.stats.chain_stats(x), mpijax.sum(jnp.ones_like(x, jnp.bfloat16))
        solution = mpijax.linalg.lstsq(x[:, :2] - 100, z.real, method="normal")
        extremes = mpijax.max(z), mpijax.argmin(x), mpijax.logsumexp(x)
        return chains.mean, chains.variance, half.astype(float), solution, *extremes

    found, wide = statistics(uneven(x), uneven(z)), x.astype(float)
    solution = np.linalg.lstsq(wide[:, :2] - 100, z.real)[0]
    expected = (
        wide.mean(),
        wide.var(),
        x.size,
        solution,
        z.max(),
        x.argmin(),
        np.logaddexp.reduce(wide, None),
    )
    assert_close(found, expected, 1e-4)
    assert_same_on_all_ranks(found)

    with mpijax.Grid(2, periodic=True) as grid:
        rows, columns = grid.slices(x.shape)
        padded = np.pad(x, 1, "wrap")[rows.start : rows.stop + 2, columns.start : columns.stop + 2]
        assert_close(grid.exchange(jnp.pad(x[rows, columns], 1)), padded)
