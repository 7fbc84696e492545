"""Maxima, minima and their indices, for data that is distributed over the ranks.

Each function takes one collective. NaN propagates, and complex numbers are ordered by real part and
then by imaginary part.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import sort_keys
from ._arrays.leaves import PyTree, is_inexact
from ._ops import operators
from ._ops import reduce as reducing
from ._ops.partial_derivatives import ties
from ._primitive.anchors import tie
from ._primitive.eager import public
from ._primitive.operation import plan_for
from ._primitive.plan import Plan
from ._summaries.global_samples import ENTRIES, Entries
from ._summaries.records import Axes, BoundedCount, FirstMax
from ._summaries.samples import Axis, Samples, axis_remark, samples_of, summarise
from .comm import CommLike


def _local_extreme(op: str, x: Array, axes: Axes) -> Array:
    """Returns the maximum or minimum of this rank's entries, or the identity of ``op`` if empty."""

    def reduce_real(values: Array) -> Array:
        initial = operators.identity(op, values.dtype)
        extreme = getattr(jnp, op)(values, axes, initial=initial, keepdims=True)
        if not is_inexact(values):
            return extreme
        # On a CPU, jax 0.10.2 drops NaN from the maximum or minimum of a large array.
        return jnp.where(jnp.isnan(values).any(axes, keepdims=True), jnp.nan, extreme)

    if not jnp.iscomplexobj(x):
        return jnp.squeeze(reduce_real(x), axes)
    real = reduce_real(jnp.where(jnp.isnan(x.imag), jnp.nan, x.real))
    imag = reduce_real(jnp.where(x.real == real, x.imag, operators.identity(op, real.dtype)))
    return jnp.squeeze(jax.lax.complex(real, jnp.where(jnp.isnan(real), real, imag)), axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _global_extremes(plan: Plan, axes: tuple[Axes, ...], x: PyTree) -> PyTree:
    """Reduces each leaf along its axes and over the ranks. ``plan.name`` is "max" or "min"."""
    leaves, structure = jax.tree.flatten(x)
    local = [_local_extreme(plan.name, leaf, a) for leaf, a in zip(leaves, axes, strict=True)]
    return reducing.reduce_with(
        reducing.allreduce, plan, jax.tree.unflatten(structure, local), plan.name
    )


@_global_extremes.defjvp
def _global_extremes_jvp(plan: Plan, axes: tuple[Axes, ...], primals: Any, tangents: Any) -> Any:
    """Averages the tangents of all entries that equal the extreme, on whichever ranks they lie.

    One allreduce counts the ties, and a second allreduce sums their tangents.
    """
    results = _global_extremes(plan, axes, *primals)
    extremes, structure = jax.tree.flatten(results)
    leaves, tangent_leaves = jax.tree.leaves(primals), jax.tree.leaves(tangents)
    inexact = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    is_tie = {i: ties(leaves[i], jnp.expand_dims(extremes[i], axes[i])) for i in inexact}
    plan = reducing.summing(plan.replace(labels=("",) * len(inexact)))
    counts = reducing.allreduce.bind(plan, [jnp.sum(is_tie[i], axes[i]) for i in inexact])
    sums = [jnp.sum(is_tie[i] * tangent_leaves[i], axes[i]) for i in inexact]
    sums = reducing.allreduce.bind_tangents(plan, sums, [extremes[i] for i in inexact[:1]])
    out: list[Any] = [np.zeros(y.shape, jax.dtypes.float0) for y in extremes]
    for i, total, count in zip(inexact, sums, counts, strict=True):
        out[i] = (total / jnp.maximum(count, 1)).astype(extremes[i].dtype)
    return results, jax.tree.unflatten(structure, out)


def _max_or_min(op: str, samples: PyTree, comm: CommLike) -> PyTree:
    masked = jax.tree.map(lambda s: s.masked(s.x, operators.identity(op, s.x.dtype)), samples)
    axes = tuple(s.axes for s in jax.tree.leaves(samples))
    plan = plan_for(op, comm, reducing.Reduction(), remark=axis_remark(samples))
    return jax.tree.map(Samples.shaped, samples, _global_extremes(plan, axes, masked))


@public("axis", "keepdims", sharding=ENTRIES)
def max(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Returns the largest entry over all ranks.

    This is ``np.max`` of the ranks' arrays, concatenated along the reduced axis. NaN propagates,
    and complex numbers are ordered by real part and then by imaginary part. If there are no
    entries, the result is the dtype's lowest value, which is ``-inf`` for floats. Tied entries
    share the gradient equally, on whichever ranks they lie.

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
        One allreduce of the local maxima. A derivative takes two more.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1.0], [2.0, 6.0]][mpijax.rank()])
        >>> float(mpijax.max(x))
        6.0
    """
    return _max_or_min("max", samples_of(x, axis, where, keepdims), comm)


@public("axis", "keepdims", sharding=ENTRIES)
def min(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """Returns the smallest entry over all ranks.

    This is ``np.min`` of the ranks' arrays, concatenated along the reduced axis. If there are no
    entries, the result is the dtype's highest value, which is ``inf`` for floats. NaN, complex
    numbers and ties are treated as in ``max``.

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
        One allreduce of the local minima. A derivative takes two more.
    """
    return _max_or_min("min", samples_of(x, axis, where, keepdims), comm)


def _arg_extreme_summary(op: str, s: Samples) -> tuple[FirstMax, BoundedCount]:
    """Returns this rank's best entry with its local index, and this rank's number of entries.

    The merge always picks the largest sort key. The keys are therefore inverted for a minimum, and
    NaN gets the largest possible key.
    """
    x = jax.lax.stop_gradient(s.flattened())
    count = x.shape[-1]
    best = _local_extreme(op, x, (x.ndim - 1,))
    index = jnp.argmax(ties(x, best[..., None]) > 0, -1) if count else jnp.zeros(best.shape, int)
    keys = [
        sort_keys.to_key(part)
        for part in ([best.real, best.imag] if jnp.iscomplexobj(x) else [best])
    ]
    keys = [jnp.where(jnp.isnan(best), ~jnp.zeros_like(k), k if op == "max" else ~k) for k in keys]
    # On a rank without entries the index is a constant. Make it depend on `x`, so that vmap
    # batches the collective on this rank as it does on the other ranks.
    (index,) = tie([index], [] if count else [x])
    return FirstMax(index, keys, count), BoundedCount.of(count)


def _arg_extreme(op: str, x: PyTree, axis: Axis, comm: CommLike) -> PyTree:
    summary = functools.partial(_arg_extreme_summary, op)
    errors = reducing.CountErrors(if_none="x has no entries on any rank")
    return summarise(
        f"arg{op}", comm, samples_of(x, axis), summary, lambda _, m: m[0], count_errors=errors
    )


# Padding by the last entry never changes the index of the first extreme.
_IN_ORDER = Entries(mask=None, is_ordered=True)


@public("axis", sharding=_IN_ORDER)
def argmax(x: PyTree, axis: Axis = None, *, comm: CommLike = None) -> PyTree:
    """Returns the global index of the first largest entry over all ranks.

    This is ``np.argmax`` of the ranks' arrays, concatenated along ``axis`` in rank order. Entries
    are ordered as in ``max``, so the first NaN is chosen if there is one.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to search. Several axes, or all axes with ``None``, are flattened on
            each rank before the ranks' arrays are concatenated.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` of integer indices without the searched axes, the same on all ranks.

    Raises:
        jax.errors.JaxRuntimeError: If no rank has any entries, or if the number of entries does not
            fit JAX's default integer type.

    Communication:
        One allreduce of each rank's best entry, its index, and the number of entries.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1.0], [2.0, 6.0]][mpijax.rank()])
        >>> int(mpijax.argmax(x))
        2
    """
    return _arg_extreme("max", x, axis, comm)


@public("axis", sharding=_IN_ORDER)
def argmin(x: PyTree, axis: Axis = None, *, comm: CommLike = None) -> PyTree:
    """Returns the global index of the first smallest entry over all ranks.

    This is ``np.argmin`` of the ranks' arrays, concatenated along ``axis`` in rank order. Entries
    are ordered as in ``min``, so the first NaN is chosen if there is one.

    Args:
        x: This rank's data, a pytree of arrays. Each leaf is reduced separately. The lengths of the
            reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to search, as for ``argmax``.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``x`` of integer indices without the searched axes, the same on all ranks.

    Raises:
        jax.errors.JaxRuntimeError: If no rank has any entries, or if the number of entries does not
            fit JAX's default integer type.

    Communication:
        One allreduce of each rank's best entry, its index, and the number of entries.
    """
    return _arg_extreme("min", x, axis, comm)
