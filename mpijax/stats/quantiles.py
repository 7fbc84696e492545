"""Computes quantiles and normal scores of the samples of all ranks, without gathering them.

Both work on sort keys: unsigned integers that have the same order as the samples.
"""

import dataclasses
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
from .._ops import sorting
from .._primitive.eager import public
from .._primitive.operation import plan_for
from .._spmd import loops
from .._spmd.axes import AnyComm, choose
from .._spmd.global_arrays import local_unless_global
from .._summaries.global_samples import Entries
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Total
from .._summaries.samples import Axis, Samples, as_real, axis_remark, samples_of
from ..collectives import allgather, allreduce
from ..comm import CommLike


class SampleCount(NamedTuple):
    """The number of samples on all ranks, and whether any sample is NaN."""

    samples: Array
    has_nan: Array

    @staticmethod
    def of(
        name: str, x: Array, comm: AnyComm, remark: str, where: Array | None = None, **options: Any
    ) -> "SampleCount":
        """Counts the entries of ``x`` on all ranks, in one allreduce.

        This is the first collective of a statistic, so it also carries the arguments on which the
        ranks must agree. ``remark`` and ``options`` are passed to ``merge``. With ``where``, only
        the selected entries count.
        """
        # A sum of magnitudes is NaN only if a term is, and it compiles faster than `any`.
        local = BoundedCount.of(x.size), Total(jnp.isnan(abs(lax.stop_gradient(x)).sum()))
        left_out = None if where is None else Total(jnp.sum(~where))
        count, has_nan, left_out = merge(name, comm, (*local, left_out), remark, **options)
        return SampleCount(count.as_integer() - (0 if left_out is None else left_out), has_nan)


def _pad_with_max(keys: Array, length: int) -> Array:
    """Appends ``length`` copies of the largest possible key.

    The result is never empty. Under vmap, a search in an empty array would lose the batch axis.
    """
    return lax.pad(keys, ~jnp.zeros((), keys.dtype), [(0, length, 0)])


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def select(x: Array, positions: Array, comm: AnyComm) -> Array:
    """Returns the values at ``positions`` in the sorted samples of all ranks.

    It bisects on the sort key, from the highest bit down. For each bit, one allreduce counts the
    samples that lie below the guess.
    """
    keys = _pad_with_max(sorting.sort(sort_keys.to_key(x)), 1)
    bits = 8 * keys.dtype.itemsize

    def try_bit(i: Array, found: Array) -> Array:
        guess = found | (jnp.ones((), keys.dtype) << jnp.asarray(bits - 1 - i).astype(keys.dtype))
        below = allreduce(sorting.searchsorted(keys, guess).astype(positions.dtype), comm=comm)
        return jnp.where(below <= positions, guess, found)

    found = loops.fori_loop(
        jnp.int32(0), jnp.int32(bits), try_bit, jnp.zeros(positions.shape, keys.dtype)
    )
    return sort_keys.from_key(found, x.dtype)


@select.defjvp
def _select_jvp(comm: AnyComm, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, positions = primals
    values = select(x, positions, comm)

    return values, _mean_of_ties(tangents[0], x, values, comm)


def _mean_of_ties(tangents: Array, x: Array, values: Array, comm: AnyComm) -> Array:
    """Returns for each value the mean of ``tangents`` over all ranks' samples that equal it."""
    wanted = sort_keys.to_key(lax.stop_gradient(values))
    # The table holds the wanted keys, and one more entry for the samples that match none of them.
    table = _pad_with_max(jnp.sort(wanted.ravel(), stable=False), 1)
    # Work in blocks, because a search keeps several copies of its keys in memory, and because a
    # float32 sum stops growing in a long scatter-add.
    block = min(max(4096, len(table)), len(x) + 1)
    padding = block - len(x) % block

    def places_of(keys: Array) -> Array:
        places = jnp.searchsorted(table, keys)
        return jnp.where(table[places] == keys, places, values.size)

    def by_place(terms: Array) -> Array:
        blocks = terms.reshape(places.shape), places
        return lax.map(lambda b: jax.ops.segment_sum(b[0], b[1], len(table)), blocks).sum(0)

    keys = _pad_with_max(sort_keys.to_key(lax.stop_gradient(x)), padding)
    places = lax.map(places_of, keys.reshape(-1, block))
    plan = reducing.summing(plan_for("quantile", comm, labels=("",)))
    (counts,) = reducing.allreduce.bind(plan, [by_place(jnp.ones(len(keys), int))])
    local = by_place(lax.pad(tangents, jnp.zeros((), tangents.dtype), [(0, padding, 0)]))
    (totals,) = reducing.allreduce.bind_tangents(plan, [local], [values])
    return (totals / jnp.maximum(counts, 1).astype(totals.dtype))[jnp.searchsorted(table, wanted)]


def interpolate(low: Array, high: Array, fraction: Array) -> Array:
    """Returns the point at ``fraction`` of the way from ``low`` to ``high``.

    If one end is infinite, the result is that infinity. If ``high - low`` overflows, the result is
    computed as a weighted mean instead.
    """
    near = jnp.isfinite(high - low)
    stepped = low + fraction * (jnp.where(near, high, 0) - jnp.where(near, low, 0))
    weighted_mean = (1 - fraction) * jnp.where(near, 0, low) + fraction * jnp.where(near, 0, high)
    return jnp.where(low == high, low, jnp.where(near, stepped, weighted_mean))


def _quantile_of(x: Array, where: Array | None, q: Array, comm: AnyComm, remark: str) -> Array:
    """Returns the quantiles of one observable, given this rank's samples as a vector."""
    x = x if where is None else jnp.where(where, x, jnp.inf)  # Masked samples sort last.
    count, has_nan = SampleCount.of("quantile", x, comm, remark, where, agreed=("q", q))
    place = q * (count - 1).astype(q.dtype)
    lower = jnp.floor(place)
    positions = jnp.clip(jnp.stack([lower, jnp.ceil(place)]).astype(count.dtype), 0, count - 1)
    low, high = select(x, positions, comm)
    result = interpolate(low, high, (place - lower).astype(x.dtype))
    return jnp.where(has_nan | (count == 0) | ~((q >= 0) & (q <= 1)), jnp.nan, result)


@public("axis", sharding=Entries(leading="q"))
def _quantile(x: PyTree, q: Array, axis: Axis, where: PyTree = None, *, comm: CommLike) -> PyTree:
    """Implements ``quantile``. ``where`` masks the padding of global arrays."""
    samples, comm = samples_of(x, axis, where), choose(comm)
    remark = axis_remark(samples)

    def of_leaf(s: Samples) -> Array:
        if jnp.iscomplexobj(s.x):
            raise TypeError(
                "mpijax: x is complex and has no quantiles; pass x.real, x.imag or abs(x)"
            )
        columns = widened(s.flattened())
        kept = columns.shape[:-1]
        masks = None if s.where is None else dataclasses.replace(s, x=s.where).flattened()
        of_column = functools.partial(_quantile_of, q=widened(q), comm=comm, remark=remark)
        # Avoid vmap for a single column: checkify cannot handle the gradient's batched scatter.
        if not kept:
            return of_column(columns, masks).astype(float_dtype(s.x.dtype))
        rows = jax.tree.map(lambda a: a.reshape(math.prod(kept), a.shape[-1]), (columns, masks))
        result = jax.vmap(of_column, out_axes=-1)(*rows)
        return result.reshape(q.shape + kept).astype(float_dtype(s.x.dtype))

    return jax.tree.map(of_leaf, samples)


@local_unless_global
def quantile(x: PyTree, q: Any, axis: Axis = None, *, comm: CommLike = None) -> PyTree:
    """Computes quantiles of the samples of all ranks, with linear interpolation.

    This is ``np.quantile`` of the ranks' arrays, joined along the reduced axes. Next to an infinite
    sample the result is that infinity, where NumPy returns NaN. Tied samples share the gradient
    equally.

    Args:
        x: This rank's real samples: an array, or a pytree of arrays.
        q: The level or array of levels, between 0 and 1. It must be the same on all ranks, and may
            be traced. A traced level that is out of range yields NaN.
        axis: The axis or axes to reduce. By default all axes are reduced.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        For each leaf, an array with the axes of ``q``, followed by the axes that were not reduced.
        It is NaN if a sample is NaN, or if there are no samples. All ranks get the same result.

    Raises:
        TypeError: If ``x`` is complex.
        ValueError: If a level that is not traced is out of range.

    Communication:
        Collective. For each leaf, it takes one small allreduce to count the samples, and one for
        each bit of the dtype: 33 in float32 and 65 in float64. The samples do not travel.

    Examples:
        On two ranks, which hold 0, 1, 2 and 3, 4, 5, as rank 0 sees it:

        >>> x = jnp.arange(3.0) + 3 * mpijax.rank()
        >>> mpijax.stats.quantile(x, [0.5, 1.0]).tolist()
        [2.5, 5.0]
    """
    levels = as_real(q, "q", scalar=False)
    traced = any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(q))
    if not traced and not np.all((np.asarray(q) >= 0) & (np.asarray(q) <= 1)):
        raise ValueError(f"mpijax: q={q} must lie between 0 and 1")
    return _quantile(x, levels, axis, comm=comm)


@jax.custom_batching.custom_vmap
def _add_at(totals: Array, places: tuple[Array, ...], terms: Array) -> Array:
    """Adds the terms at the places, which are index arrays that have the shape of ``terms``."""
    return totals.at[places].add(terms)


@_add_at.def_vmap
def _add_at_batch(size: int, is_batched: Any, *arguments: Any) -> tuple[Array, bool]:
    """Indexes the batch axis like any other, because checkify cannot handle a batched scatter."""
    totals, places, terms = jax.tree.map(
        lambda x, has_axis: x if has_axis else lax.broadcast(x, (size,)), [*arguments], is_batched
    )
    return _add_at(totals, (lax.broadcasted_iota(int, terms.shape, 0), *places), terms), True


def normal_scores(chains: Array, counted: SampleCount, comm: AnyComm) -> Array:
    """Rank-normalises the samples: replaces each by the normal quantile of its sorted position.

    The position is that among the samples of all ranks, and tied samples get their average
    position. The ranks allgather their sorted samples one block at a time, so that no rank holds
    all the samples at once.
    """
    x = lax.stop_gradient(chains).ravel()
    count, has_nan = counted
    # The block length depends only on the number of draws, so it is the same on all ranks.
    block = min(max(4 * chains.shape[1], 256), 2**14)
    own_rounds = -(-len(x) // block)
    keys, order = sorting.sort_with_order(sort_keys.to_key(x))
    padded = _pad_with_max(keys, block)
    unsigned = jnp.dtype(f"uint{8 * count.dtype.itemsize}")

    def count_block(i: Array, steps: Array) -> Array:
        """Adds block ``i`` of every rank to ``steps``.

        Each gathered sample adds 1 at the first local sample that is not below it, and 1 at the
        first local sample that is above it.
        """
        start = i * block
        own_block = lax.dynamic_slice_in_dim(padded, start, block), len(x) - start
        all_blocks, remaining = allgather(own_block, comm=comm)
        is_sample = (jnp.arange(block) < remaining[:, None]).astype(unsigned)
        # Searching for key + 1 from the left is the same as searching for the key from the right.
        sides = jnp.stack([all_blocks, all_blocks + 1])
        places = jnp.minimum(sorting.searchsorted(padded, sides), len(x))
        return _add_at(steps, (places,), jnp.broadcast_to(is_sample, places.shape))

    rounds = allreduce(own_rounds, "max", comm=comm)
    steps = loops.fori_loop(0, rounds, count_block, jnp.zeros(len(x) + 1, unsigned))
    # For each sample, the cumulative sum is the number of samples below it plus the number not
    # above it. That equals 2 * position - 1, with positions counted from 1. Count from the nearer
    # end, so that the upper tail keeps its precision when converted to floats.
    upward = sorting.cumsum(steps)[:-1]
    downward = 2 * count.astype(unsigned) - upward
    nearer = jnp.minimum(upward, downward).astype(x.dtype)
    scores = jax.scipy.special.ndtri((nearer / 2 + 1 / 8) / (count.astype(x.dtype) + 1 / 4))
    # The middle position gets a score of exactly zero, so that constant samples have no variance.
    scores = jnp.where(upward == downward, 0, jnp.where(upward > downward, -scores, scores))
    scores = jnp.where(has_nan, jnp.nan, scores)
    return (_add_at(jnp.zeros_like(x), (order,), scores) if len(x) else x).reshape(chains.shape)
