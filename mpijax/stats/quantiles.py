"""Order statistics over all ranks' samples, without gathering them."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._arrays import sort_keys
from .._arrays.leaves import PyTree, float_dtype, widened
from .._ops import reduce as reducing
from .._primitive.eager import collective, public
from .._primitive.operation import plan_for
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Total
from .._summaries.samples import Axis, Samples, as_real, axis_remark, samples_of
from ..collectives import allgather, allreduce
from ..comm import Comm, CommLike, resolve


class Census(NamedTuple):
    """The number of samples on all ranks, and whether one is NaN."""

    samples: Array
    has_nan: Array

    @staticmethod
    def of(name: str, x: Array, comm: Comm, remark: str, **options: Any) -> "Census":
        """It comes first in a statistic, so it carries the arguments that must agree."""
        local = BoundedCount.of(x.size), Total(jnp.isnan(lax.stop_gradient(x)).any())
        count, has_nan = merge(name, comm, local, remark, **options)
        return Census(count.as_integer(), has_nan)


def _capped(keys: Array, length: int) -> Array:
    """With the largest key appended. Under vmap, a search among no keys would lose the batch."""
    return lax.pad(keys, ~jnp.zeros((), keys.dtype), [(0, length, 0)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def select(x: Array, positions: Array, comm: Comm) -> Array:
    """The values at these positions of the sorted samples, found one bit at a time."""
    keys = _capped(jnp.sort(sort_keys.to_key(x), stable=False), 1)
    bits = 8 * keys.dtype.itemsize

    def try_bit(i: Array, found: Array) -> Array:
        guess = found | (jnp.ones((), keys.dtype) << jnp.asarray(bits - 1 - i).astype(keys.dtype))
        below = allreduce(jnp.searchsorted(keys, guess).astype(positions.dtype), comm=comm)
        return jnp.where(below <= positions, guess, found)

    found = lax.fori_loop(
        jnp.int32(0), jnp.int32(bits), try_bit, jnp.zeros(positions.shape, keys.dtype)
    )
    return sort_keys.from_key(found, x.dtype)


@select.defjvp
def _select_jvp(comm: Comm, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, positions = primals
    values = select(x, positions, comm)

    return values, _mean_of_ties(tangents[0], x, values, comm)


def _mean_of_ties(dots: Array, x: Array, values: Array, comm: Comm) -> Array:
    """For each value, the mean of ``dots`` over all ranks' samples that equal it."""
    wanted = sort_keys.to_key(lax.stop_gradient(values))
    table = _capped(jnp.sort(wanted.ravel(), stable=False), 1)  # other samples share its last place
    # In blocks, since a search keeps several copies of its keys, and a long float32 scatter stalls.
    block = min(max(4096, len(table)), len(x) + 1)
    padding = block - len(x) % block

    def places_of(keys: Array) -> Array:
        places = jnp.searchsorted(table, keys)
        return jnp.where(table[places] == keys, places, values.size)

    def by_place(terms: Array) -> Array:
        blocks = terms.reshape(places.shape), places
        return lax.map(lambda b: jax.ops.segment_sum(b[0], b[1], len(table)), blocks).sum(0)

    keys = _capped(sort_keys.to_key(lax.stop_gradient(x)), padding)
    places = lax.map(places_of, keys.reshape(-1, block))
    plan = reducing.summing(plan_for("quantile", comm, labels=("",)))
    (counts,) = reducing.allreduce.bind(plan, [by_place(jnp.ones(len(keys), int))])
    local = by_place(lax.pad(dots, jnp.zeros((), dots.dtype), [(0, padding, 0)]))
    (totals,) = reducing.allreduce.bind_tangents(plan, [local], [values])
    return (totals / jnp.maximum(counts, 1).astype(totals.dtype))[jnp.searchsorted(table, wanted)]


def between(low: Array, high: Array, share: Array) -> Array:
    """An infinite end wins, and ends that are too far apart to subtract are weighed instead."""
    near = jnp.isfinite(high - low)
    stepped = low + share * (jnp.where(near, high, 0) - jnp.where(near, low, 0))
    weighed = (1 - share) * jnp.where(near, 0, low) + share * jnp.where(near, 0, high)
    return jnp.where(low == high, low, jnp.where(near, stepped, weighed))


def _quantile_of(x: Array, q: Array, comm: Comm, remark: str) -> Array:
    """For samples of one dimension."""
    count, has_nan = Census.of("quantile", x, comm, remark, agreed=("q", q))
    place = q * (count - 1).astype(q.dtype)
    lower = jnp.floor(place)
    positions = jnp.clip(jnp.stack([lower, jnp.ceil(place)]).astype(count.dtype), 0, count - 1)
    low, high = select(x, positions, comm)
    result = between(low, high, (place - lower).astype(x.dtype))
    return jnp.where(has_nan | (count == 0) | ~((q >= 0) & (q <= 1)), jnp.nan, result)


@public("axis")
def _quantile(x: PyTree, q: Array, axis: Axis, *, comm: Comm) -> PyTree:
    samples = samples_of(x, axis)
    remark = axis_remark(samples)

    def of_leaf(s: Samples) -> Array:
        if jnp.iscomplexobj(s.x):
            raise TypeError(
                "mpijax: x is complex and has no quantiles; pass its parts or its modulus"
            )
        columns = widened(s.flattened())
        kept = columns.shape[:-1]
        if not kept:  # checkify cannot handle the batched scatter of the gradient
            return _quantile_of(columns, widened(q), comm, remark).astype(float_dtype(s.x.dtype))
        each = jax.vmap(lambda column: _quantile_of(column, widened(q), comm, remark), out_axes=-1)
        result = each(columns.reshape(math.prod(kept), columns.shape[-1]))
        return result.reshape(q.shape + kept).astype(float_dtype(s.x.dtype))

    return jax.tree.map(of_leaf, samples)


@collective
def quantile(x: PyTree, q: Any, axis: Axis = None, *, comm: CommLike = None) -> PyTree:
    """``np.quantile`` of all ranks' entries, with linear interpolation.

    The samples stay where they are. It takes one small collective for each bit of the dtype.
    """
    levels = as_real(q, "q", scalar=False)
    traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(q))
    if not traced and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError(f"mpijax: q={q} must lie between 0 and 1")
    return _quantile(x, levels, axis, comm=resolve(comm))


@jax.custom_batching.sequential_vmap  # checkify cannot handle a batched scatter
def _add_at(totals: Array, places: Array, terms: Array) -> Array:
    return totals.at[places].add(terms)


def normal_scores(chains: Array, census: Census, comm: Comm) -> Array:
    """Replaces each sample by the normal quantile of its rank among all; ties share their ranks.

    Each rank shows the others its sorted samples a block at a time, so none holds them all.
    """
    x = lax.stop_gradient(chains).ravel()
    count, has_nan = census
    block = min(max(4 * chains.shape[1], 256), 2**14)  # the same on all ranks
    own_rounds = -(-len(x) // block)
    keys, order = lax.sort_key_val(sort_keys.to_key(x), jnp.arange(len(x)), is_stable=False)
    padded = _capped(keys, block)
    unsigned = jnp.dtype(f"uint{8 * count.dtype.itemsize}")

    def show_block(i: Array, steps: Array) -> Array:
        start = i * block
        shown = lax.dynamic_slice_in_dim(padded, start, block), len(x) - start
        theirs, remaining = allgather(shown, comm=comm)
        real = (jnp.arange(block) < remaining[:, None]).astype(unsigned)
        sides = jnp.stack([theirs, theirs + 1])  # the left of the next key is the right of this one
        return _add_at(steps, jnp.minimum(jnp.searchsorted(padded, sides), len(x)), real)

    rounds = allreduce(own_rounds, "max", comm=comm)
    steps = lax.fori_loop(0, rounds, show_block, jnp.zeros(len(x) + 1, unsigned))
    # The number of samples below plus the number not above is twice the rank, less one. Counting
    # from the nearer end keeps the digits of the upper tail.
    upward = jnp.cumsum(steps)[:-1]
    downward = 2 * count.astype(unsigned) - upward
    nearer = jnp.minimum(upward, downward).astype(x.dtype)
    scores = jax.scipy.special.ndtri((nearer / 2 + 1 / 8) / (count.astype(x.dtype) + 1 / 4))
    scores = jnp.where(has_nan, jnp.nan, jnp.where(upward > downward, -scores, scores))
    return (_add_at(jnp.zeros_like(x), order, scores) if len(x) else x).reshape(chains.shape)
