"""Reductions over data spread across ranks.

Each gives what NumPy gives for the ranks' arrays joined along the reduced axis, in one collective.
``axis=None`` reduces everything and ``axis=()`` reduces across ranks only.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays.leaves import PyTree, as_arrays, float_dtype, is_inexact, widened
from ._arrays.scaling import scaled, times
from ._ops import reduce as reducing
from ._platform import checks
from ._primitive.anchors import tie
from ._primitive.eager import public
from ._primitive.operation import plan_for
from ._summaries.exact import exactly
from ._summaries.quotients import quotients
from ._summaries.records import Total, WeightedSum
from ._summaries.samples import Axis, Samples, as_real, axis_remark, per_leaf, samples_of, summarise
from ._summaries.spread import Spread, SpreadResult
from .comm import CommLike


@public("axis", "keepdims", "exact")
def sum(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    exact: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """The sum of all ranks' entries. ``sum(jnp.array([1]) | jnp.array([2, 6]))`` is 9.

    With ``exact`` it is correctly rounded, like ``math.fsum``, so it has the same bits for any
    split of the entries.
    """

    def summary(s: Samples) -> Total:
        values = widened(s.x) if is_inexact(s.x) else s.x
        return Total(jnp.sum(s.masked(values, jnp.zeros((), values.dtype)), s.axes))

    def finish(s: Samples, total: Array) -> Array:
        return total.astype(s.x.dtype) if is_inexact(s.x) else total

    samples = samples_of(x, axis, where, keepdims)
    if checks.flag(exact, "exact"):
        return exactly("sum", samples, comm)
    return summarise("sum", comm, samples, summary, finish)


@public("axis", "keepdims", "exact")
def mean(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    exact: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """The mean of all ranks' entries, which is not the mean of the ranks' means.

    ``mean(jnp.array([1]) | jnp.array([2, 6]))`` is 3. With ``exact`` it is the exact
    ``sum`` over the count, and has the same bits for any split of the entries.
    """

    def summary(s: Samples) -> Any:
        return Total(jnp.sum(s.masked(widened(s.x), 0), s.axes)), s.count()

    def finish(s: Samples, result: Array) -> Array:
        return s.shaped(result).astype(float_dtype(s.x.dtype))

    samples = samples_of(x, axis, where, keepdims)
    if checks.flag(exact, "exact"):
        return exactly("mean", samples, comm)
    return jax.tree.map(finish, samples, quotients("mean", comm, samples, summary))


def _correction(weight: Array, lost: Array) -> Array:
    """From the variance with ddof 0 to the one with less weight."""
    freedom = weight - lost.astype(weight.dtype)
    return jnp.where(freedom > 0, weight / freedom, jnp.nan)


def _dispersion(name: str, samples: PyTree, ddof: Any, comm: CommLike) -> PyTree:
    ddof = as_real(ddof, "ddof")

    def summary(s: Samples) -> Spread:
        x = s.masked(widened(s.x), 0)
        mask = None if s.where is None else s.where.astype(x.real.dtype)
        return Spread(x, s.axes, mask, bounded=True)

    def finish(s: Samples, spread: SpreadResult) -> Array:
        factor = _correction(spread.weight, ddof)
        result = spread.root(factor) if name == "std" else spread.variance * factor
        return result.astype(jnp.finfo(float_dtype(s.x.dtype)).dtype)

    return summarise(name, comm, samples, summary, finish, agreed=("ddof", ddof))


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
    return _dispersion("var", samples_of(x, axis, where, keepdims), ddof, comm)


@public("axis", "keepdims")
def std(
    x: PyTree,
    axis: Axis = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The square root of ``var``."""
    return _dispersion("std", samples_of(x, axis, where, keepdims), ddof, comm)


@public("axis", "keepdims")
def prod(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The product of all ranks' entries."""

    def local(s: Samples) -> Array:
        if not is_inexact(s.x):
            return jnp.prod(s.masked(s.x, jnp.ones((), s.x.dtype)), s.axes)
        product = jnp.prod(s.masked(widened(s.x), 1), s.axes)
        return tie([product], [] if s.x.size else [s.x])[0]

    samples = samples_of(x, axis, where, keepdims)
    products = reducing.reduce_with(
        reducing.allreduce,
        plan_for("prod", comm, reducing.Reduction(), remark=axis_remark(samples)),
        jax.tree.map(local, samples),
        "prod",
    )
    return jax.tree.map(
        lambda s, y: s.shaped(y.astype(s.x.dtype) if is_inexact(s.x) else y), samples, products
    )


def _is_any(name: str, wanted: bool, samples: PyTree, comm: CommLike) -> PyTree:
    def summary(s: Samples) -> Total:
        return Total(jnp.any(s.masked(s.x.astype(bool) == wanted, False), s.axes))

    return summarise(name, comm, samples, summary, lambda _, found: found == wanted)


@public("axis", "keepdims")
def any(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Whether any entry on any rank is true."""
    return _is_any("any", True, samples_of(x, axis, where, keepdims), comm)


@public("axis", "keepdims")
def all(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Whether all entries on all ranks are true."""
    return _is_any("all", False, samples_of(x, axis, where, keepdims), comm)


def _with_weights(samples: PyTree, weights: PyTree, x: PyTree, axis: Axis) -> PyTree:
    """Weights have the samples' shape, or as in NumPy that of the reduced axes, as given."""

    def expand(s: Samples, w: Array | None) -> Array | None:
        if w is None or w.shape == s.x.shape:
            return w
        given = s.axes if axis is None else np.atleast_1d(axis).astype(int) % max(s.x.ndim, 1)
        if w.shape != tuple(s.x.shape[i] for i in given):
            raise ValueError(
                f"mpijax: weights has shape {w.shape}, but must have that of x, {s.x.shape}, "
                "or of its reduced axes"
            )
        kept = [i for i in range(s.x.ndim) if i not in s.axes]
        return jnp.expand_dims(w.transpose(np.argsort(given).tolist()), kept)

    leaves, structure = jax.tree.flatten(samples)
    pairs = zip(leaves, per_leaf(weights, x, "weights"), strict=True)
    return jax.tree.unflatten(
        structure, [dataclasses.replace(s, weights=expand(s, w)) for s, w in pairs]
    )


@public("axis")
def average(
    x: PyTree, axis: Axis = None, *, weights: PyTree = None, comm: CommLike = None
) -> PyTree:
    """The weighted mean of all ranks' entries."""
    if weights is None:
        return mean(x, axis, comm=comm)

    def summary(s: Samples) -> Any:
        values, w = widened(s.x), widened(s.weights)
        dtype = jnp.result_type(values, w)
        w = w.astype(dtype if jnp.iscomplexobj(w) else jnp.finfo(dtype).dtype)
        return [
            WeightedSum.of(each, w, s.axes) for each in (values.astype(dtype), jnp.ones_like(w))
        ]

    def finish(s: Samples, result: Array) -> Array:
        return result.astype(float_dtype(jnp.result_type(s.x, s.weights)))

    samples = _with_weights(samples_of(x, axis), weights, x, axis)
    return jax.tree.map(finish, samples, quotients("average", comm, samples, summary))


@public()
def cov(x: PyTree, *, weights: PyTree = None, ddof: float = 1, comm: CommLike = None) -> PyTree:
    """The covariance matrix of samples of shape (samples, variables).

    It is ``np.cov(x, rowvar=False, aweights=weights, ddof=ddof)``. Negative weights give NaN.
    """
    x, lost = as_arrays(x), as_real(ddof, "ddof")
    for leaf in jax.tree.leaves(x):
        if jnp.ndim(leaf) not in (1, 2):
            raise ValueError(
                f"mpijax: x has shape {jnp.shape(leaf)}, but must be (samples, variables)"
            )

    def summary(s: Samples) -> tuple[Spread, Spread | None]:
        rows = widened(s.x if s.x.ndim == 2 else s.x[:, None])
        if s.weights is None:
            return Spread(rows, (0,), outer=True), None
        if s.weights.size != len(rows):
            raise ValueError(f"mpijax: weights has shape {s.weights.shape}, but must be (samples,)")
        if jnp.iscomplexobj(s.weights):
            raise TypeError("mpijax: weights must be real")
        w = s.weights.astype(rows.real.dtype).reshape(len(rows), 1)
        w = jnp.where(w >= 0, w, jnp.nan)
        return Spread(rows, (0,), w, outer=True), Spread(w, (0,), w)

    def finish(s: Samples, merged: Any) -> Array:
        spread, own = merged
        if own is None:
            factor = _correction(spread.weight, lost)
        else:  # The weighted mean of the weights is sum(w²) / sum(w).
            each = scaled(own.mean, -own.weight_exponent)
            factor = _correction(own.scaled_weight, lost.astype(each.dtype) * each)
        return jnp.squeeze(times(spread.variance, factor[None])).astype(float_dtype(s.x.dtype))

    samples = _with_weights(samples_of(x, 0), weights, x, 0)
    return summarise("cov", comm, samples, summary, finish, remark="", agreed=("ddof", lost))
