"""Every blocking operation, beside a one-process model of it.

``call(x)`` runs on a rank whose ``x`` has one row for each rank. ``model(xs, r)`` gives rank r's
result from all ranks' ``x``, stacked.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .ranks import mpijax


class Entry(NamedTuple):
    call: Callable
    model: Callable
    linear: bool = True


def chain(a, b):
    """Associative, but not commutative: composes the affine maps in the last axis."""
    return jnp.stack([a[..., 0] * b[..., 0], a[..., 1] * b[..., 0] + b[..., 1]], axis=-1)


def _fold(rows):
    total = rows[0]
    for row in rows[1:]:
        total = chain(total, row)
    return total


def catalogue(comm=None):
    m, rank, size = mpijax, mpijax.rank(comm=comm), mpijax.size(comm=comm)
    last, on = size - 1, {"comm": comm}
    counts = [(r + 1) % size if size > 1 else 1 for r in range(size)]  # the last rank has none
    starts = np.cumsum([0, *counts])
    # routes[a, b] rows go from rank a to rank b.
    routes = np.array(
        [[(a + b) % 2 == 0 and b <= a for b in range(size)] for a in range(size)], int
    )
    routes[0] = np.roll(routes[0], -1) * size

    def at_root(y, r):
        return y * (r == last)

    def joined(xs):
        return jnp.concatenate([xs[r, :n] for r, n in enumerate(counts)])

    def routed(xs, r):
        edges = np.cumsum(routes, axis=1)
        rows = jnp.concatenate(
            [xs[a, edges[a, r] - routes[a, r] : edges[a, r]] for a in range(size)]
        )
        return jnp.pad(rows, ((0, 2 * size - len(rows)), (0, 0)))

    def relay(x):
        """Passes each rank's x to the next, from the last pair to the first."""
        m.send(x, rank + 1 if rank < last else None, tag=3, **on)
        return m.recv(x, rank - 1 if rank else None, tag=3, **on)

    def ring(x):
        dest, source = jnp.asarray((rank + 1) % size), jnp.asarray((rank - 1) % size)
        return m.sendrecv(x[0], dest=dest, source=source, tag=jnp.asarray(2), **on)

    def own(x):
        return jax.lax.slice_in_dim(x, 0, counts[rank])

    def doubled(x):
        return jnp.tile(x, (size, 1))[: starts[-1]]

    log_sum = jax.scipy.special.logsumexp
    linear = {
        "allreduce": (lambda x: m.allreduce(x, **on), lambda xs, r: xs.sum(0)),
        "mean": (lambda x: m.allreduce(x, "mean", **on), lambda xs, r: xs.mean(0)),
        "reduce": (lambda x: m.reduce(x, "mean", last, **on), lambda xs, r: at_root(xs.mean(0), r)),
        "bcast": (lambda x: m.bcast(x, last, **on), lambda xs, r: xs[last]),
        "allgather": (lambda x: m.allgather(x, **on), lambda xs, r: xs),
        "gather": (lambda x: m.gather(x, last, **on), at_root),
        "scatter": (lambda x: m.scatter(x, last, **on), lambda xs, r: xs[last, r]),
        "reduce_scatter": (lambda x: m.reduce_scatter(x, **on), lambda xs, r: xs[:, r].sum(0)),
        "alltoall": (lambda x: m.alltoall(x, **on), lambda xs, r: xs[:, r]),
        "scan": (lambda x: m.scan(x, **on), lambda xs, r: xs[: r + 1].sum(0)),
        "exclusive scan": (lambda x: m.scan(x, exclusive=True, **on), lambda xs, r: xs[:r].sum(0)),
        "allgatherv": (lambda x: m.allgatherv(own(x), counts, **on), lambda xs, r: joined(xs)),
        "gatherv": (
            lambda x: m.gatherv(own(x), counts, last, **on),
            lambda xs, r: at_root(joined(xs), r),
        ),
        "scatterv": (
            lambda x: m.scatterv(doubled(x), counts, **on),
            lambda xs, r: doubled(xs[0])[starts[r] : starts[r + 1]],
        ),
        "alltoallv": (lambda x: m.alltoallv(x, routes[rank], capacity=2 * size, **on)[0], routed),
        "shift": (lambda x: m.shift(x, **on), lambda xs, r: xs[r - 1]),
        "open shift": (
            lambda x: m.shift(x, -1, periodic=False, **on),
            lambda xs, r: xs[(r + 1) % size] * (r < last),
        ),
        "sendrecv": (ring, lambda xs, r: xs[r - 1, 0]),
        "send and recv": (relay, lambda xs, r: xs[r - 1] * (r > 0)),
    }
    others = {
        "max": (lambda x: m.allreduce(x, "max", **on), lambda xs, r: xs.max(0)),
        "prod": (lambda x: m.reduce(x, "prod", last, **on), lambda xs, r: at_root(xs.prod(0), r)),
        "logaddexp": (
            lambda x: m.reduce_scatter(x, "logaddexp", **on),
            lambda xs, r: log_sum(xs[:, r], 0),
        ),
        "min scan": (lambda x: m.scan(x, "min", **on), lambda xs, r: xs[: r + 1].min(0)),
        "prod scan": (
            lambda x: m.scan(x, "prod", exclusive=True, **on),
            lambda xs, r: xs[:r].prod(0),
        ),
        "function": (lambda x: m.allreduce(x, chain, **on), lambda xs, r: _fold(xs)),
    }
    return {
        **{name: Entry(*pair) for name, pair in linear.items()},
        **{name: Entry(*pair, linear=False) for name, pair in others.items()},
    }
