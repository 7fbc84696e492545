"""Resampling for sequential Monte Carlo.

The ranks' particles, in order, fill the ranks' slots, in order. Each rank works out at which slot
the offspring of each of its own particles end, so no rank sees another's weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.leaves import PyTree, is_key
from .._ops.reduce import CountErrors
from .._primitive.eager import public
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, rescale
from ..collectives import allgather, allreduce
from ..comm import Comm, CommLike, resolve
from ..ragged import alltoallv
from ..random import rank_key
from ._layout import as_log_weights, as_rows, check_method
from .importance import scaled_weights

_TICKETS = 2**30  # that a multinomial draw chooses from
_ERRORS = CountErrors(if_limit_is_zero="log_w has a NaN or +inf, or is -inf on all ranks")


class Position(NamedTuple):
    """A point on the line of slots. Fixed point, since a float32 runs out at a few million."""

    whole: Array
    fraction: Array  # in units of 2**-32


_ORIGIN = Position(np.int32(0), np.uint32(0))  # type: ignore[arg-type]


def _ends(lengths: Array, start: Position = _ORIGIN) -> Position:
    whole = jnp.floor(lengths)
    parts = ((lengths - whole) * 2.0**32).astype(jnp.uint32)
    fraction = start.fraction + jnp.cumsum(parts, dtype=jnp.uint32)
    carries = fraction < parts
    return Position(start.whole + jnp.cumsum(whole.astype(int) + carries), fraction)


def _closed(ends: Array, weights: Array, last: Array | int) -> Array:
    """Hands what rounding has left over to the last entry that has any weight."""
    index = jnp.arange(len(weights))
    final = jnp.max(jnp.where(weights > 0, index, -1), initial=-1)
    return jnp.where(index >= final, last, jnp.minimum(ends, last))


def _regular_ends(
    key: Array, w: Array, totals: Array, count: Array, comm: Comm, stratified: bool
) -> tuple[Array, Array]:
    """Slot j takes the particle at j + u, with one u for all slots or one for each."""

    def slots_before(position: Position) -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, position.whole * stratified)
        u = jax.vmap(lambda k: jax.random.bits(k, dtype=jnp.uint32))(
            keys if stratified else key[None]
        )
        return position.whole + (position.fraction > u)

    slots_per_weight = count.astype(w.dtype) / totals.sum()
    rank_ends = _ends(totals * slots_per_weight)
    edges = jnp.pad(_closed(slots_before(rank_ends), totals, count), (1, 0))
    start = Position(*(part[comm.rank - 1] for part in rank_ends)) if comm.rank else _ORIGIN
    ends = _closed(slots_before(_ends(w * slots_per_weight, start)), w, edges[comm.rank + 1])
    return edges[comm.rank], ends


def _draw(key: Array, weights: Array, number: Array | int, block: int) -> Array:
    """How often each entry comes up in ``number`` independent draws."""
    if len(weights) == 0 or block == 0:
        return jnp.zeros(len(weights), int)
    tickets = _closed(_ends(weights * (_TICKETS / weights.sum())).whole, weights, _TICKETS)

    def draw_block(i: Array, counts: Array) -> Array:
        drawn = jax.random.randint(jax.random.fold_in(key, i), (block,), 0, _TICKETS)
        wanted = i * block + jnp.arange(block) < number
        return counts.at[jnp.searchsorted(tickets, drawn, "right")].add(wanted.astype(int))

    return lax.fori_loop(0, -(-number // block), draw_block, jnp.zeros(len(weights), int))


def _multinomial_ends(key: Array, w: Array, totals: Array, comm: Comm) -> tuple[Array, Array]:
    among_ranks, within = jax.random.split(rank_key(key, comm=comm))
    shares = allreduce(_draw(among_ranks, totals, len(w), len(w)), comm=comm)
    start = shares[: comm.rank].sum()
    return start, start + jnp.cumsum(_draw(within, w, shares[comm.rank], len(w)))


def _rows(x: Array, index: Array) -> Array:
    """``x[index]``. Without rows it gives zeros that are tied to ``x``; see anchors.py."""
    if len(x) and len(index):
        return x[index]
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.zeros_like(x, shape=(len(index), *x.shape[1:]))
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, len(index) - len(x), 0)] + [(0, 0, 0)] * (x.ndim - 1)
    )


def _deliver(particles: PyTree, start: Array, ends: Array, slot_ends: Array, comm: Comm) -> PyTree:
    """Sends each particle once to each rank on which it has offspring."""
    n, last = len(ends), ends[-1] if len(ends) else start
    cuts = jnp.sort(
        jnp.concatenate([start[None], ends, jnp.clip(slot_ends, start, last)]), stable=False
    )
    is_run = cuts[1:] > cuts[:-1]
    first_slots = cuts[jnp.nonzero(is_run, size=n + comm.size)[0]]
    runs_before = jnp.searchsorted(
        jnp.where(jnp.arange(len(is_run)) < is_run.sum(), first_slots, slot_ends[-1]), slot_ends
    )
    parents = jnp.searchsorted(ends, first_slots, "right")

    outgoing = jax.tree.map(lambda leaf: _rows(leaf, parents), particles), first_slots
    (arrived, first_slots), counts = alltoallv(
        outgoing, jnp.diff(runs_before, prepend=0), capacity=n, comm=comm
    )
    slots = jnp.arange(n)
    first_slots = jnp.where(slots < counts.sum(), first_slots - (slot_ends[comm.rank] - n), n)
    sources = jnp.cumsum(jnp.zeros(n + 1, int).at[first_slots].add(1))[:n] - 1
    return jax.tree.map(lambda leaf: _rows(leaf, sources), arrived)


def _check_key(key: Any) -> None:
    if not isinstance(key, Array | np.ndarray) or not (
        key.shape == () if is_key(key) else key.ndim == 1 and key.dtype == jnp.uint32
    ):
        raise TypeError("mpijax: key must be one random key, such as jax.random.key(0)")


@public("method")
def resample(
    key: Array,
    log_w: Array,
    particles: PyTree,
    method: str = "systematic",
    *,
    comm: CommLike = None,
) -> PyTree:
    """Draws new particles in proportion to the weights over all ranks, with rank 0's ``key``.

    ``log_w`` is (particles,) and ``particles`` a pytree of (particles, ...). Each rank keeps its
    number of them, and only those that change rank travel. ``method`` is ``"systematic"``,
    ``"stratified"`` or ``"multinomial"``.
    """
    check_method(method, ("systematic", "stratified", "multinomial"))
    _check_key(key)
    log_w, comm = lax.stop_gradient(as_log_weights(log_w)), resolve(comm)
    particles = as_rows(particles, len(log_w), "particles")

    shift, w = scaled_weights(log_w)
    keys, shifts, totals, sizes = allgather((key, shift, w.sum(), len(w)), comm=comm)
    units = rescale(shifts, shifts.max())
    w, totals = w * units[comm.rank], totals * units
    most = jnp.where(totals.sum() > 0, jnp.inf, 0)
    count = merge("resample", comm, BoundedCount.of(len(w), most), f"method={method}", _ERRORS)

    if method == "multinomial":
        start, ends = _multinomial_ends(keys[0], w, totals, comm)
    else:
        start, ends = _regular_ends(
            keys[0], w, totals, count.as_integer(), comm, method == "stratified"
        )
    return _deliver(particles, start, ends, jnp.cumsum(sizes), comm)
