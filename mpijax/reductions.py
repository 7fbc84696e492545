"""NumPy's reductions, for data that is distributed over the ranks.

Each function returns what NumPy returns for the ranks' arrays, concatenated along the reduced axis.
Every rank summarises its own entries, and one collective merges the summaries. ``axis=None``
reduces all axes, and ``axis=()`` reduces across ranks only.

This module shadows the built-in ``sum``, ``any`` and ``all``.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays.leaves import PyTree, as_arrays, float_dtype, is_inexact, widened
from ._arrays.scaling import scaled_far, times
from ._ops import reduce as reducing
from ._platform import checks
from ._primitive.anchors import tie
from ._primitive.eager import public
from ._primitive.operation import plan_for
from ._spmd.axes import choose
from ._spmd.splits import Rows
from ._summaries.exact import exact_reduce
from ._summaries.global_samples import ENTRIES, Entries
from ._summaries.quotients import quotients
from ._summaries.records import Total, WeightedSum
from ._summaries.samples import Axis, Samples, as_real, axis_remark, per_leaf, samples_of, summarise
from ._summaries.spread import Spread, SpreadResult, recentred
from ._summaries.weight_sums import WeightSums
from .comm import CommLike


@public("axis", "keepdims", "exact", sharding=ENTRIES)
def sum(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    exact: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """Sums the entries of all ranks.

    This is ``np.sum`` of the ranks' arrays, concatenated along the reduced axis. Unlike
    ``allreduce``, it also reduces over the local entries.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        exact: Whether to round the sum correctly, like ``math.fsum``. The result then has the same
            bits however the entries are ordered or split over the ranks.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks.

    Communication:
        One allreduce of the local sums. With ``exact``, each entry of the result travels as 568
        bytes, and there is one collective for every 4,096 of those entries.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1.0], [2.0, 6.0]][mpijax.rank()])
        >>> float(mpijax.sum(x))
        9.0
        >>> x = jnp.array([[1e30, 1.0], [-1e30]][mpijax.rank()])
        >>> float(mpijax.sum(x, exact=True))
        1.0
    """

    def summary(s: Samples) -> Total:
        values = widened(s.x) if is_inexact(s.x) else s.x
        return Total(jnp.sum(s.masked(values, jnp.zeros((), values.dtype)), s.axes))

    def finish(s: Samples, total: Array) -> Array:
        return total.astype(s.x.dtype) if is_inexact(s.x) else total

    samples = samples_of(x, axis, where, keepdims)
    if checks.flag(exact, "exact"):
        return exact_reduce("sum", samples, comm)
    return summarise("sum", comm, samples, summary, finish)


@public("axis", "keepdims", "exact", sharding=ENTRIES)
def mean(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    exact: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """Computes the mean of the entries of all ranks.

    This is ``np.mean`` of the ranks' arrays, concatenated along the reduced axis. Every entry has
    the same weight, so the result differs from the mean of the ranks' means when the ranks hold
    different numbers of entries.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        exact: Whether to divide the correctly rounded ``sum`` by the count. The result then has the
            same bits however the entries are ordered or split over the ranks.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks. Integers and booleans
        have floating-point means.

    Communication:
        One allreduce of the local sums and counts. With ``exact``, both travel as they do for an
        exact ``sum``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1.0], [2.0, 6.0]][mpijax.rank()])
        >>> float(mpijax.mean(x))
        3.0
    """

    def summary(s: Samples) -> Any:
        return Total(jnp.sum(s.masked(widened(s.x), 0), s.axes)), s.count()

    def finish(s: Samples, result: Array) -> Array:
        return s.shaped(result).astype(float_dtype(s.x.dtype))

    samples = samples_of(x, axis, where, keepdims)
    if checks.flag(exact, "exact"):
        return exact_reduce("mean", samples, comm)
    return jax.tree.map(finish, samples, quotients("mean", comm, samples, summary))


def _ddof_factor(weight: Array, ddof: Array) -> Array:
    """Returns the factor that turns a variance with ``ddof=0`` into a variance with ``ddof``.

    ``weight`` is the number of samples or their total weight. The factor is NaN if no degrees of
    freedom remain.
    """
    freedom = weight - ddof.astype(weight.dtype)
    return jnp.where(freedom > 0, weight / freedom, jnp.nan)


def _var_or_std(name: str, samples: PyTree, ddof: Any, comm: CommLike) -> PyTree:
    """Computes "var" or "std". ``ddof`` may be traced, so the ranks compare it in the merge."""
    ddof = as_real(ddof, "ddof")

    def summary(s: Samples) -> Spread:
        x = s.masked(widened(s.x), 0)
        mask = None if s.where is None else s.where.astype(x.real.dtype)
        return Spread(x, s.axes, mask, bounded=True)

    def finish(s: Samples, spread: SpreadResult) -> Array:
        factor = _ddof_factor(spread.weight, ddof)
        result = spread.root(factor) if name == "std" else spread.variance * factor
        return result.astype(jnp.finfo(float_dtype(s.x.dtype)).dtype)

    return summarise(name, comm, samples, summary, finish, agreed=("ddof", ddof))


@public("axis", "keepdims", sharding=ENTRIES)
def var(
    x: PyTree,
    axis: Axis = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Computes the variance of the entries of all ranks.

    This is ``np.var`` of the ranks' arrays, concatenated along the reduced axis. The ranks merge
    centred moments rather than sums of squares, so a small variance survives a large mean.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        ddof: The divisor is the number of entries minus ``ddof``, and the result is NaN unless that
            is positive. It may be traced, and must be the same on all ranks.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks. The variance of complex
        entries is real.

    Communication:
        One allreduce of each rank's count, mean and variance.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1.0], [2.0, 6.0]][mpijax.rank()])
        >>> round(float(mpijax.var(x, ddof=1)), 3)
        7.0
    """
    return _var_or_std("var", samples_of(x, axis, where, keepdims), ddof, comm)


@public("axis", "keepdims", sharding=ENTRIES)
def std(
    x: PyTree,
    axis: Axis = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Computes the standard deviation of the entries of all ranks.

    This is the square root of ``var``, but it is also correct where the variance itself would
    overflow or underflow.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        ddof: The number subtracted from the count in the divisor, as for ``var``.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks. The result is real.

    Communication:
        One allreduce of each rank's count, mean and variance.
    """
    return _var_or_std("std", samples_of(x, axis, where, keepdims), ddof, comm)


@public("axis", "keepdims", sharding=ENTRIES)
def prod(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Multiplies the entries of all ranks.

    This is ``np.prod`` of the ranks' arrays, concatenated along the reduced axis. The derivative is
    correct where entries are zero.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks.

    Communication:
        One allreduce of the local products.
    """

    def local_product(s: Samples) -> Array:
        if not is_inexact(s.x):
            return jnp.prod(s.masked(s.x, jnp.ones((), s.x.dtype)), s.axes)
        product = jnp.prod(s.masked(widened(s.x), 1), s.axes)
        # The product of no entries is a constant. Make it depend on `x`, so that a rank without
        # entries still takes part in the backward pass.
        return tie([product], [] if s.x.size else [s.x])[0]

    samples = samples_of(x, axis, where, keepdims)
    products = reducing.reduce_with(
        reducing.allreduce,
        plan_for("prod", comm, reducing.Reduction(), remark=axis_remark(samples)),
        jax.tree.map(local_product, samples),
        "prod",
    )
    return jax.tree.map(
        lambda s, y: s.shaped(y.astype(s.x.dtype) if is_inexact(s.x) else y), samples, products
    )


def _any_or_all(name: str, decisive: bool, samples: PyTree, comm: CommLike) -> PyTree:
    """Searches all ranks for the truth value that decides: True for "any", False for "all"."""

    def summary(s: Samples) -> Total:
        return Total(jnp.any(s.masked(s.x.astype(bool) == decisive, False), s.axes))

    return summarise(name, comm, samples, summary, lambda _, found: found == decisive)


@public("axis", "keepdims", sharding=ENTRIES)
def any(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Tests whether any entry on any rank is true.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks. The leaves are boolean,
        and False if there are no entries.

    Communication:
        One allreduce of the local results.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> bool(mpijax.any(mpijax.rank() == 1))
        True
    """
    return _any_or_all("any", True, samples_of(x, axis, where, keepdims), comm)


@public("axis", "keepdims", sharding=ENTRIES)
def all(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Tests whether all entries on all ranks are true.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        keepdims: Whether to keep the reduced axes, with length one.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks. The leaves are boolean,
        and True if there are no entries.

    Communication:
        One allreduce of the local results.
    """
    return _any_or_all("all", False, samples_of(x, axis, where, keepdims), comm)


def _with_weights(samples: PyTree, weights: PyTree, x: PyTree, axis: Axis) -> PyTree:
    """Attaches ``weights`` to the samples of each leaf, in a shape that broadcasts with them.

    As in ``np.average``, the weights have either the shape of the leaf, or the shape of its reduced
    axes in the order in which ``axis`` lists them.
    """

    def expand(s: Samples, w: Array | None) -> Array | None:
        if w is None or w.shape == s.x.shape:
            return w
        given = s.axes if axis is None else np.atleast_1d(axis).astype(int) % max(s.x.ndim, 1)
        if w.shape != tuple(s.x.shape[i] for i in given):
            raise ValueError(
                f"mpijax: weights has shape {w.shape}, but must have the shape of x, {s.x.shape}, "
                "or the shape of its reduced axes"
            )
        kept = [i for i in range(s.x.ndim) if i not in s.axes]
        return jnp.expand_dims(w.transpose(np.argsort(given).tolist()), kept)

    leaves, structure = jax.tree.flatten(samples)
    pairs = zip(leaves, per_leaf(weights, x, "weights"), strict=True)
    return jax.tree.unflatten(
        structure, [dataclasses.replace(s, weights=expand(s, w)) for s, w in pairs]
    )


def _weighted_samples(x: PyTree, arguments: dict[str, Any]) -> PyTree:
    axis = arguments.get("axis")
    return _with_weights(samples_of(x, axis), arguments.get("weights"), x, axis)


@public("axis", sharding=Entries(weights="weights", samples_of=_weighted_samples, mask="weights"))
def average(
    x: PyTree, axis: Axis = None, *, weights: PyTree = None, comm: CommLike = None
) -> PyTree:
    """Computes the weighted mean of the entries of all ranks.

    This is ``np.average`` of the ranks' arrays, concatenated along the reduced axis.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        weights: The weights of this rank's entries, as one array for all leaves or a pytree like
            ``x``. An array has the shape of the leaf, or of its reduced axes. With None, the result
            is ``mean(x, axis)``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` without the reduced axes, the same on all ranks.

    Raises:
        ValueError: If the shape of ``weights`` does not fit ``x``.

    Communication:
        One allreduce of the local weighted sums and total weights.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x, weight = [(1.0, 3.0), (5.0, 1.0)][mpijax.rank()]
        >>> float(mpijax.average(x, weights=weight))
        2.0
    """
    if weights is None:
        return mean(x, axis, comm=comm)

    def summary(s: Samples) -> Any:
        values, w = widened(s.x), widened(s.weights)
        dtype = jnp.result_type(values, w)
        w = w.astype(dtype if jnp.iscomplexobj(w) else jnp.finfo(dtype).dtype)
        one = jnp.ones((), w.dtype)
        return [WeightedSum.of(each, w, s.axes) for each in (values.astype(dtype), one)]

    def finish(s: Samples, result: Array) -> Array:
        return result.astype(float_dtype(jnp.result_type(s.x, s.weights)))

    samples = _with_weights(samples_of(x, axis), weights, x, axis)
    return jax.tree.map(finish, samples, quotients("average", comm, samples, summary))


@public(sharding=Rows(("x", "weights"), "weights"))
def cov(x: PyTree, *, weights: PyTree = None, ddof: float = 1, comm: CommLike = None) -> PyTree:
    """Computes the covariance matrix of the samples of all ranks.

    This is ``np.cov(x, rowvar=False, aweights=weights, ddof=ddof)`` of the ranks' concatenated
    samples. Unlike NumPy's, the divisor stays accurate when one weight dominates the others.

    Args:
        x: This rank's samples, a pytree of arrays of shape ``(samples, variables)``, or
            ``(samples,)`` for one variable. The number of samples may differ between ranks.
        weights: Real weights of shape ``(samples,)``, as one array for all leaves or a pytree like
            ``x``. A negative weight makes the result NaN.
        ddof: The number subtracted from the count in the divisor. It may be traced, and must be the
            same on all ranks.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x``, the same on all ranks. Each leaf has shape ``(variables, variables)``,
        or is a scalar if there is one variable.

    Raises:
        ValueError: If ``x`` or ``weights`` has another shape.
        TypeError: If ``weights`` is complex.

    Communication:
        One allreduce of each rank's total weight, means and covariance matrix. With ``weights``, a
        derivative takes one more allreduce than that of the other reductions.
    """
    x, ddof_array = as_arrays(x), as_real(ddof, "ddof")
    for leaf in jax.tree.leaves(x):
        if jnp.ndim(leaf) not in (1, 2):
            raise ValueError(
                f"mpijax: x has shape {jnp.shape(leaf)}, but must be (samples, variables)"
            )

    def summary(s: Samples) -> tuple[Spread, WeightSums | None]:
        rows = widened(s.x if s.x.ndim == 2 else s.x[:, None])
        if s.weights is None:
            return Spread(rows, (0,), outer=True), None
        if s.weights.size != len(rows):
            raise ValueError(f"mpijax: weights has shape {s.weights.shape}, but must be (samples,)")
        if jnp.iscomplexobj(s.weights):
            raise TypeError("mpijax: weights must be real")
        w = s.weights.astype(rows.real.dtype).reshape(len(rows), 1)
        w = jnp.where(w >= 0, w, jnp.nan)
        return Spread(rows, (0,), w, outer=True), WeightSums(w[:, 0])

    def finish(s: Samples, merged: Any) -> Array:
        spread, sums = merged
        if sums is None:
            exponent, factor = 0, _ddof_factor(spread.weight[:1, None], ddof_array)
        else:
            exponent, factor = sums.ddof_factor(ddof_array)
            spread = spread._replace(deviation=recentred(choose(comm), summary(s)[0], spread))
        matrix = scaled_far(times(spread.deviation, factor), spread.exponent + exponent)
        return jnp.squeeze(matrix).astype(float_dtype(s.x.dtype))

    samples = _with_weights(samples_of(x, 0), weights, x, 0)
    return summarise("cov", comm, samples, summary, finish, remark="", agreed=("ddof", ddof_array))
