"""The largest and smallest of data spread across ranks, each in one collective.

NaN wins, and complex numbers are ordered by real part, then by imaginary part.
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
from ._summaries.records import Axes, BoundedCount, FirstMax
from ._summaries.samples import Axis, Samples, axis_remark, samples_of, summarise
from .comm import CommLike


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
    return reducing.reduce_with(
        reducing.allreduce, plan, jax.tree.unflatten(structure, local), plan.name
    )


@_extremes.defjvp
def _extremes_jvp(plan: Plan, axes: tuple[Axes, ...], primals: Any, tangents: Any) -> Any:
    """Ties share equally, however they are spread over the ranks."""
    results = _extremes(plan, axes, *primals)
    extremes, structure = jax.tree.flatten(results)
    leaves, dots = jax.tree.leaves(primals), jax.tree.leaves(tangents)
    moving = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
    found = {i: ties(leaves[i], jnp.expand_dims(extremes[i], axes[i])) for i in moving}
    plan = reducing.summing(plan.replace(labels=("",) * len(moving)))
    counts = reducing.allreduce.bind(plan, [jnp.sum(found[i], axes[i]) for i in moving])
    sums = [jnp.sum(found[i] * dots[i], axes[i]) for i in moving]
    sums = reducing.allreduce.bind_tangents(plan, sums, [extremes[i] for i in moving[:1]])
    out: list[Any] = [np.zeros(y.shape, jax.dtypes.float0) for y in extremes]
    for i, total, count in zip(moving, sums, counts, strict=True):
        out[i] = (total / jnp.maximum(count, 1)).astype(extremes[i].dtype)
    return results, jax.tree.unflatten(structure, out)


def _extreme(op: str, samples: PyTree, comm: CommLike) -> PyTree:
    masked = jax.tree.map(lambda s: s.masked(s.x, operators.identity(op, s.x.dtype)), samples)
    axes = tuple(s.axes for s in jax.tree.leaves(samples))
    plan = plan_for(op, comm, reducing.Reduction(), remark=axis_remark(samples))
    return jax.tree.map(Samples.shaped, samples, _extremes(plan, axes, masked))


@public("axis", "keepdims")
def max(
    x: PyTree,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: PyTree = None,
    comm: CommLike = None,
) -> PyTree:
    """The largest entry: NaN if there is one, and the dtype's lowest value if there are none."""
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


def _first_extreme(op: str, s: Samples) -> tuple[FirstMax, BoundedCount]:
    x = jax.lax.stop_gradient(s.flattened())
    count = x.shape[-1]
    best = _local_extreme(op, x, (x.ndim - 1,))
    index = jnp.argmax(ties(x, best[..., None]) > 0, -1) if count else jnp.zeros(best.shape, int)
    keys = [
        sort_keys.to_key(part)
        for part in ([best.real, best.imag] if jnp.iscomplexobj(x) else [best])
    ]
    keys = [jnp.where(jnp.isnan(best), ~jnp.zeros_like(k), k if op == "max" else ~k) for k in keys]
    (index,) = tie([index], [] if count else [x])
    return FirstMax(index, keys, count), BoundedCount.of(count)


def _arg_extreme(op: str, x: PyTree, axis: Axis, comm: CommLike) -> PyTree:
    summary = functools.partial(_first_extreme, op)
    errors = reducing.CountErrors(if_none="x has no entries on any rank")
    return summarise(
        f"arg{op}", comm, samples_of(x, axis), summary, lambda _, m: m[0], count_errors=errors
    )


@public("axis")
def argmax(x: PyTree, axis: Axis = None, *, comm: CommLike = None) -> PyTree:
    """The index of the first largest entry in the ranks' arrays, joined along ``axis``."""
    return _arg_extreme("max", x, axis, comm)


@public("axis")
def argmin(x: PyTree, axis: Axis = None, *, comm: CommLike = None) -> PyTree:
    """The index of the first smallest entry. See ``argmax``."""
    return _arg_extreme("min", x, axis, comm)
