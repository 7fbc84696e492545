"""Resamples weighted particles, for sequential Monte Carlo.

The new population has one slot for each old particle. The slots are numbered through all ranks, in
rank order, and the particles fill them in that same order with their offspring (their copies). Each
rank computes ``start``, the slot at which its particles' offspring begin, and ``ends``, the slot at
which each particle's offspring end. For that it needs only the total weights of the other ranks,
and never their single weights.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays.leaves import PyTree, is_key
from .._ops.merges import rescale
from .._ops.reduce import CountErrors
from .._primitive.eager import public
from .._spmd import loops
from .._spmd.axes import AnyComm, AxisComm, choose, sum_before
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.records import BoundedCount
from ..collectives import allgather, allreduce
from ..comm import CommLike
from ..ragged import exchange_rows
from ..random import rank_key
from ._layout import as_log_weights, as_rows, check_method
from ._weights import scaled_weights

METHODS = ("systematic", "stratified", "multinomial")

# A multinomial draw picks a random integer below this number.
_RESOLUTION = 2**30
_ERRORS = CountErrors(if_limit_is_zero="log_w has a NaN or +inf, or is -inf on all ranks")


class Position(NamedTuple):
    """A position measured in slots, as a fixed-point number.

    A float32 would have no bits left for the fraction beyond a few million slots.
    """

    whole: Array
    fraction: Array  # The unit is 2**-32.


_ORIGIN = Position(np.int32(0), np.uint32(0))  # type: ignore[arg-type]


def _cumulative_positions(lengths: Array, start: Position = _ORIGIN) -> Position:
    """Returns ``start + cumsum(lengths)``, in fixed point."""
    whole = jnp.floor(lengths)
    parts = ((lengths - whole) * 2.0**32).astype(jnp.uint32)
    fraction = start.fraction + jnp.cumsum(parts, dtype=jnp.uint32)
    carries = fraction < parts
    return Position(start.whole + jnp.cumsum(whole.astype(int) + carries), fraction)


def _end_at(ends: Array, weights: Array, last: Array | int) -> Array:
    """Makes the cumulative sums ``ends`` finish exactly at ``last``.

    Whatever rounding has left over goes to the last entry with a positive weight.
    """
    index = jnp.arange(len(weights))
    final = jnp.max(jnp.where(weights > 0, index, -1), initial=-1)
    return jnp.where(index >= final, last, jnp.minimum(ends, last))


def _systematic_ends(
    key: Array, w: Array, totals: Array, count: Array, comm: AnyComm, stratified: bool
) -> tuple[Array, Array]:
    """Returns ``start`` and ``ends`` for systematic or stratified resampling.

    The weights are scaled to add up to the number of slots, and laid end to end. Slot j takes the
    particle at the position j + u, with u uniform in [0, 1). Systematic resampling uses one u for
    all slots, and stratified resampling draws a new u for each slot. ``totals`` holds each rank's
    total weight.
    """

    def slots_before(position: Position) -> Array:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, position.whole * stratified)
        u = jax.vmap(lambda k: jax.random.bits(k, dtype=jnp.uint32))(
            keys if stratified else key[None]
        )
        return position.whole + (position.fraction > u)

    slots_per_weight = count.astype(w.dtype) / totals.sum()
    rank_ends = _cumulative_positions(totals * slots_per_weight)
    edges = jnp.pad(_end_at(slots_before(rank_ends), totals, count), (1, 0))
    start = Position(*(jnp.pad(part, (1, 0))[comm.rank] for part in rank_ends))
    ends = _end_at(
        slots_before(_cumulative_positions(w * slots_per_weight, start)), w, edges[comm.rank + 1]
    )
    return edges[comm.rank], ends


def _multinomial_counts(key: Array, weights: Array, number: Array | int, block: int) -> Array:
    """Returns how often each entry is chosen in ``number`` independent weighted draws.

    ``number`` may be traced, so the draws are made in a loop, ``block`` at a time.
    """
    if len(weights) == 0 or block == 0:
        return jnp.zeros(len(weights), int)
    upper_bounds = _end_at(
        _cumulative_positions(weights * (_RESOLUTION / weights.sum())).whole, weights, _RESOLUTION
    )

    def draw_block(i: Array, counts: Array) -> Array:
        drawn = jax.random.randint(jax.random.fold_in(key, i), (block,), 0, _RESOLUTION)
        wanted = i * block + jnp.arange(block) < number
        return counts.at[jnp.searchsorted(upper_bounds, drawn, "right")].add(wanted.astype(int))

    return loops.fori_loop(0, -(-number // block), draw_block, jnp.zeros(len(weights), int))


def _multinomial_ends(key: Array, w: Array, totals: Array, comm: AnyComm) -> tuple[Array, Array]:
    """Returns ``start`` and ``ends`` for multinomial resampling.

    First each slot draws the rank of its parent. Then each rank draws the parents among its own
    particles, as many times as that rank was chosen.
    """
    among_ranks, within = jax.random.split(rank_key(key, comm=comm))
    shares = allreduce(_multinomial_counts(among_ranks, totals, len(w), len(w)), comm=comm)
    start = sum_before(shares, comm)
    return start, start + jnp.cumsum(_multinomial_counts(within, w, shares[comm.rank], len(w)))


def draw_offspring(
    key: Array, w: Array, totals: Array, count: Array, method: str, comm: AnyComm
) -> tuple[Array, Array]:
    """Returns ``start`` and ``ends``. ``key`` and the ranks' ``totals`` are the same everywhere."""
    if method == "multinomial":
        return _multinomial_ends(key, w, totals, comm)
    return _systematic_ends(key, w, totals, count, comm, method == "stratified")


def _take_rows(x: Array, index: Array) -> Array:
    """Returns ``x[index]``, or zeros if there are no rows.

    The zeros still depend on ``x``, so that this rank takes part in the backward pass (see
    _primitive/anchors.py).
    """
    if len(x) and len(index):
        return x[index]
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.zeros_like(x, shape=(len(index), *x.shape[1:]))
    return lax.pad(
        x, jnp.zeros((), x.dtype), [(0, len(index) - len(x), 0)] + [(0, 0, 0)] * (x.ndim - 1)
    )


def send_offspring(
    particles: PyTree, start: Array, ends: Array, slot_ends: Array, comm: AnyComm
) -> PyTree:
    """Sends each particle once to each rank on which it has offspring, and copies it there.

    ``slot_ends`` holds the slot at which each rank's share of the new population ends.
    """
    n, last = len(ends), ends[-1] if len(ends) else start
    # Cut the offspring into runs: consecutive slots that have the same parent and lie on the same
    # rank. For each run, the parent and the run's first slot are sent.
    cuts = jnp.sort(
        jnp.concatenate([start[None], ends, jnp.clip(slot_ends, start, last)]), stable=False
    )
    is_run = cuts[1:] > cuts[:-1]
    first_slots = cuts[jnp.nonzero(is_run, size=n + comm.size)[0]]
    runs_before = jnp.searchsorted(
        jnp.where(jnp.arange(len(is_run)) < is_run.sum(), first_slots, slot_ends[-1]), slot_ends
    )
    # The entries after the last run are not sent, but checkify still wants them in range.
    parents = jnp.minimum(jnp.searchsorted(ends, first_slots, "right"), n - 1)

    outgoing = jax.tree.map(lambda leaf: _take_rows(leaf, parents), particles), first_slots
    (arrived, first_slots), counts = exchange_rows(
        outgoing, jnp.diff(runs_before, prepend=0), n, comm
    )
    # Fill each local slot from the last run that starts at or before that slot.
    slots = jnp.arange(n)
    first_slots = jnp.where(slots < counts.sum(), first_slots - (slot_ends[comm.rank] - n), n)
    sources = jnp.cumsum(jnp.zeros(n + 1, int).at[first_slots].add(1))[:n] - 1
    return jax.tree.map(lambda leaf: _take_rows(leaf, sources), arrived)


def check_key(key: Any) -> None:
    if not isinstance(key, Array | np.ndarray) or not (
        key.shape == () if is_key(key) else key.ndim == 1 and key.dtype == jnp.uint32
    ):
        raise TypeError("mpijax: key must be one random key, such as jax.random.key(0)")


def _unless_invalid(is_valid: Array, particles: PyTree) -> PyTree:
    """Returns the particles, or else JAX's fill value for their dtype, which for floats is NaN."""

    def filled(leaf: Array) -> Array:
        rows = jnp.where(is_valid, jnp.arange(len(leaf)), len(leaf))
        return leaf.at[rows].get(mode="fill") if len(leaf) and not is_key(leaf) else leaf

    return jax.tree.map(filled, particles)


@public("method", sharding=Rows(("log_w", "particles"), like="particles"))
def resample(
    key: Array,
    log_w: Array,
    particles: PyTree,
    method: str = "systematic",
    *,
    comm: CommLike = None,
) -> PyTree:
    """Draws a new population of particles, in proportion to their weights over all ranks.

    Each rank keeps its number of particles. The result is differentiable with respect to the
    particles, but not the weights.

    Args:
        key: One random key. Rank 0's key is used, and the other ranks' keys are ignored.
        log_w: This rank's real log weights, of shape (particles,). They need not be normalised.
        particles: A pytree of arrays of shape (particles, ...).
        method: ``"systematic"``, ``"stratified"`` or ``"multinomial"``, the same on all ranks.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        This rank's new particles, with the structure and shapes of ``particles``.

    Raises:
        TypeError: If ``key`` is not one random key.
        ValueError: If the method is unknown, or ``particles`` lacks a row for each weight.
        jax.errors.JaxRuntimeError: On all ranks, if a log weight is NaN or ``+inf``, or if all log
            weights are ``-inf``.

    Communication:
        Collective: an allgather of each rank's total weight, an allreduce (two for
        ``"multinomial"``), and an alltoallv. Only particles with offspring on another rank travel,
        at most once to each such rank.

    Examples:
        On two ranks, as rank 0 sees it. Only the last particle of rank 1 has any weight:

        >>> particles = jnp.arange(2) + 2 * mpijax.rank()
        >>> log_w = jnp.where(particles == 3, 0.0, -jnp.inf)
        >>> mpijax.stats.resample(jax.random.key(0), log_w, particles).tolist()
        [3, 3]
    """
    check_method(method, METHODS)
    check_key(key)
    log_w, comm = lax.stop_gradient(as_log_weights(log_w)), choose(comm)
    particles = as_rows(particles, len(log_w), "particles")

    shift, w = scaled_weights(log_w)
    keys, shifts, totals, sizes = allgather((key, shift, w.sum(), len(w)), comm=comm)
    factors = rescale(shifts, shifts.max())
    w, totals = w * factors[comm.rank], totals * factors
    # A limit of zero makes all ranks raise the error for invalid weights.
    max_count = jnp.where(totals.sum() > 0, jnp.inf, 0)
    count = merge("resample", comm, BoundedCount.of(len(w), max_count), f"method={method}", _ERRORS)

    start, ends = draw_offspring(keys[0], w, totals, count.as_integer(), method, comm)
    offspring = send_offspring(particles, start, ends, jnp.cumsum(sizes), comm)
    # Among the shards of a shard_map, nothing can raise for invalid weights.
    return _unless_invalid(max_count > 0, offspring) if isinstance(comm, AxisComm) else offspring
