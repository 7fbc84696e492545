"""Reductions of logarithms over data spread across ranks, each in one collective."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._arrays.leaves import PyTree, as_arrays, float_dtype, widened
from ._arrays.scaling import quotient
from ._primitive.eager import public
from ._summaries.merging import merge
from ._summaries.records import LogSum, LogSumResult
from ._summaries.samples import Axis, Samples, axis_remark, per_leaf, samples_of, summarise
from .comm import CommLike


def _log_sum(s: Samples, b: Array | None = None) -> LogSum:
    return LogSum(
        s.masked(widened(s.x), -jnp.inf), None if b is None else s.masked(widened(b), 0), s.axes
    )


def _log_abs_and_sign(result: LogSumResult) -> tuple[Array, Array]:
    """Of ``top + rest``, without the shift. A zero sum has no gradient, rather than NaN."""
    _, top, rest = result
    empty = top + rest == 0
    total = jnp.where(empty, 1, top + rest)
    small = jnp.abs(rest) < jnp.abs(top) / 2
    ratio = quotient(jnp.where(small, rest, 0), jnp.where(small, top, 1))
    log_abs = jnp.log(jnp.abs(jnp.where(small, top, total))) + jnp.log1p(ratio).real
    log_abs = jax.lax.optimization_barrier(log_abs)  # one kernel for both logarithms
    sign = quotient(total, jnp.abs(total)) if jnp.iscomplexobj(total) else jnp.sign(total)
    return jnp.where(empty, -jnp.inf, log_abs), jnp.where(empty, 0, sign)


def log_total(result: LogSumResult) -> Array:
    """log(top + rest), without the shift."""
    log_abs, sign = _log_abs_and_sign(result)
    if jnp.iscomplexobj(sign):
        return jax.lax.complex(log_abs, jnp.angle(jnp.where(sign == 0, 1, sign)))
    return jnp.where(sign < 0, jnp.nan, log_abs)


def _with_factor(a: Array, b: Array | None) -> tuple[Array, Array | None]:
    if b is None:
        return a, None
    try:
        a, b = jnp.broadcast_arrays(a, b)
    except ValueError:
        raise ValueError(
            f"mpijax: b of shape {b.shape} does not broadcast with a of shape {a.shape}"
        ) from None
    dtype = jnp.result_type(a, b)
    return a.astype(dtype), b.astype(dtype)


@public("axis", "keepdims", "return_sign")
def logsumexp(
    a: PyTree,
    axis: Axis = None,
    b: PyTree = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: PyTree = None,
    *,
    comm: CommLike = None,
) -> PyTree:
    """``log(sum(b * exp(a)))`` over all ranks' entries, as ``scipy.special.logsumexp``.

    With no weight anywhere the result is ``-inf`` and its gradient zero. With ``return_sign`` the
    result is the pair (logarithm of the absolute value, sign or complex phase).
    """
    leaves, structure = jax.tree.flatten(as_arrays(a, "a"))
    pairs = [_with_factor(*pair) for pair in zip(leaves, per_leaf(b, a, "b"), strict=True)]
    samples = samples_of(
        jax.tree.unflatten(structure, [a for a, _ in pairs]), axis, where, keepdims
    )
    factors = jax.tree.unflatten(structure, [b for _, b in pairs])
    merged = merge(
        "logsumexp", comm, jax.tree.map(_log_sum, samples, factors), axis_remark(samples)
    )

    def logarithm(s: Samples, result: LogSumResult) -> Array:
        dtype = float_dtype(s.x.dtype)
        if return_sign:
            return s.shaped(result.shift + _log_abs_and_sign(result)[0]).astype(
                jnp.finfo(dtype).dtype
            )
        return s.shaped(result.shift + log_total(result)).astype(dtype)

    def sign(s: Samples, result: LogSumResult) -> Array:
        return s.shaped(_log_abs_and_sign(result)[1]).astype(float_dtype(s.x.dtype))

    logarithms = jax.tree.map(logarithm, samples, merged)
    return (logarithms, jax.tree.map(sign, samples, merged)) if return_sign else logarithms


@public("axis")
def logmeanexp(
    a: PyTree, axis: Axis = None, *, where: PyTree = None, comm: CommLike = None
) -> PyTree:
    """``log(mean(exp(a)))``. Masked entries leave the count; entries of ``-inf`` stay in it."""

    def finish(s: Samples, merged: Any) -> Array:
        result, count = merged
        log_mean = log_total(result) - jnp.log(count.astype(result.shift.dtype))
        return (result.shift + log_mean).astype(float_dtype(s.x.dtype))

    samples = samples_of(as_arrays(a, "a"), axis, where)
    return summarise("logmeanexp", comm, samples, lambda s: (_log_sum(s), s.count()), finish)


def _normalise(name: str, a: PyTree, axis: Axis, where: PyTree, comm: CommLike) -> PyTree:
    def finish(s: Samples, result: LogSumResult) -> Array:
        # Subtracting the shift first keeps the digits of large entries.
        gap = s.masked(widened(s.x) - jnp.expand_dims(result.shift, s.axes), 0)
        if name == "softmax":
            total = jnp.where(result.shift == jnp.inf, jnp.nan, result.top + result.rest)
            total = s.masked(jnp.expand_dims(total, s.axes), 1)
            return s.masked(jnp.exp(gap) / total, 0).astype(float_dtype(s.x.dtype))
        logs = gap - jnp.expand_dims(log_total(result), s.axes)
        return s.masked(logs, -jnp.inf).astype(float_dtype(s.x.dtype))

    return summarise(name, comm, samples_of(as_arrays(a, "a"), axis, where), _log_sum, finish)


@public("axis")
def softmax(a: PyTree, axis: Axis = None, *, where: PyTree = None, comm: CommLike = None) -> PyTree:
    """This rank's ``exp(a)``, divided by the sum over all ranks. Masked entries give 0."""
    return _normalise("softmax", a, axis, where, comm)


@public("axis")
def log_softmax(
    a: PyTree, axis: Axis = None, *, where: PyTree = None, comm: CommLike = None
) -> PyTree:
    """This rank's ``a``, less ``logsumexp`` over all ranks. Masked entries give ``-inf``."""
    return _normalise("log_softmax", a, axis, where, comm)
