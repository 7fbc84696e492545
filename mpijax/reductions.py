"""Reductions over data spread across ranks.

Each gives what NumPy gives for the ranks' arrays joined along the reduced axis, in one collective.
``axis=None`` reduces everything and ``axis=()`` reduces across ranks only.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._core import operations, operators
from ._core.dispatch import public
from ._core.leaves import PyTree, float_dtype, is_inexact, widened
from ._core.plan import Plan
from ._core.primitive import plan_for
from ._core.reducing import reduce_with
from ._core.samples import Axis, Samples, samples_of, summarise
from ._core.slopes import ties
from ._core.summaries import Axes, Spread, SpreadResult, Total
from .comm import CommLike


@public("axis", "keepdims")
def sum(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The sum of all ranks' entries. ``sum([1] | [2, 6])`` is 9."""

    def summary(s: Samples) -> Total:
        values = widened(s.x) if is_inexact(s.x) else s.x
        return Total(jnp.sum(s.masked(values, jnp.zeros((), values.dtype)), s.axes))

    def finish(s: Samples, total: Array) -> Array:
        return total.astype(s.x.dtype) if is_inexact(s.x) else total

    return summarise("sum", comm, samples_of(x, axis, where, keepdims), summary, finish)


@public("axis", "keepdims")
def mean(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The mean of all ranks' entries. ``mean([1] | [2, 6])`` is 3, not the mean of the means."""

    def summary(s: Samples) -> Any:
        return Total(jnp.sum(s.masked(widened(s.x), 0), s.axes)), s.count()

    def finish(s: Samples, merged: Any) -> Array:
        total, count = merged
        return (total / count.astype(total.real.dtype)).astype(float_dtype(s.x.dtype))

    return summarise("mean", comm, samples_of(x, axis, where, keepdims), summary, finish)


def _spread(s: Samples) -> Spread:
    x = s.masked(widened(s.x), 0)
    return Spread(x, s.axes, None if s.where is None else s.where.astype(x.real.dtype))


def _variance(spread: SpreadResult, ddof: Any) -> Array:
    freedom = spread.weight - ddof
    return jnp.where(freedom > 0, spread.variance * (spread.weight / freedom), jnp.nan)


def _real_like(s: Samples, result: Array) -> Array:
    return result.astype(jnp.finfo(float_dtype(s.x.dtype)).dtype)


@public("axis", "keepdims")
def var(
    x: PyTree,
    axis: Axis = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The variance of all ranks' entries, merged from each rank's count, mean and variance."""
    samples = samples_of(x, axis, where, keepdims)
    return summarise("var", comm, samples, _spread, lambda s, m: _real_like(s, _variance(m, ddof)))


def _local_extreme(op: str, x: Array, axes: Axes) -> Array:
    def pick(values: Array) -> Array:
        initial = operators.identity(op, values.dtype)
        return getattr(jnp, op)(values, axes, initial=initial, keepdims=True)

    if not jnp.iscomplexobj(x):
        return jnp.squeeze(pick(x), axes)
    real = pick(jnp.where(jnp.isnan(x.imag), jnp.nan, x.real))
    imag = pick(jnp.where(x.real == real, x.imag, operators.identity(op, real.dtype)))
    return jnp.squeeze(jax.lax.complex(real, jnp.where(jnp.isnan(real), real, imag)), axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _extremes(plan: Plan, axes: tuple[Axes, ...], x: PyTree) -> PyTree:
    leaves, structure = jax.tree.flatten(x)
    local = [_local_extreme(plan.name, leaf, a) for leaf, a in zip(leaves, axes, strict=True)]
    return reduce_with(
        operations.allreduce.bind, plan, jax.tree.unflatten(structure, local), plan.name
    )


@_extremes.defjvp
def _extremes_jvp(plan: Plan, axes: tuple[Axes, ...], primals: Any, tangents: Any) -> Any:
    """Ties share equally, however they are spread over the ranks."""
    results = _extremes(plan, axes, *primals)
    extremes, structure = jax.tree.flatten(results)
    leaves, dots = jax.tree.leaves(primals), jax.tree.leaves(tangents)
    moving = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    found = {i: ties(leaves[i], jnp.expand_dims(extremes[i], axes[i])) for i in moving}
    plan = plan.replace(labels=("",) * len(moving)).using("sum")
    counts = operations.allreduce.bind(plan, [jnp.sum(found[i], axes[i]) for i in moving])
    sums = [jnp.sum(found[i] * dots[i], axes[i]) for i in moving]
    sums = operations.allreduce.bind_tangents(plan, sums, [extremes[i] for i in moving[:1]])
    out: list[Any] = [np.zeros(y.shape, jax.dtypes.float0) for y in extremes]
    for i, total, count in zip(moving, sums, counts, strict=True):
        out[i] = (total / jnp.maximum(count, 1)).astype(extremes[i].dtype)
    return results, jax.tree.unflatten(structure, out)


def _extreme(op: str, samples: PyTree, comm: CommLike) -> PyTree:
    masked = jax.tree.map(lambda s: s.masked(s.x, operators.identity(op, s.x.dtype)), samples)
    axes = tuple(s.axes for s in jax.tree.leaves(samples))
    return jax.tree.map(Samples.shaped, samples, _extremes(plan_for(op, comm), axes, masked))


@public("axis", "keepdims")
def max(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The largest entry: NaN if there is one, and the dtype's lowest value if there are none.

    Complex numbers are ordered by real part, then by imaginary part.
    """
    return _extreme("max", samples_of(x, axis, where, keepdims), comm)


@public("axis", "keepdims")
def min(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The smallest entry. See ``max``."""
    return _extreme("min", samples_of(x, axis, where, keepdims), comm)
