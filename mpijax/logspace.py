"""``logsumexp`` and related functions, for data that is distributed over the ranks.

Each function takes one collective. To avoid overflow, a sum of exponentials travels in the form
``exp(shift) * (top + rest)``: ``shift`` is the largest exponent, ``top`` is the sum of the terms
that have this exponent, and ``rest`` is the sum of the other terms.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._arrays.leaves import PyTree, as_arrays, float_dtype, widened
from ._arrays.scaling import quotient
from ._primitive.eager import public
from ._summaries.global_samples import Entries
from ._summaries.merging import merge
from ._summaries.records import LogSum, LogSumResult
from ._summaries.samples import Axis, Samples, axis_remark, per_leaf, samples_of, summarise
from .comm import CommLike


def _log_sum(s: Samples) -> LogSum:
    """Summarises this rank's sum of ``weights * exp(x)``. Masked entries contribute zero."""
    factors = None if s.weights is None else s.masked(widened(s.weights), 0)
    return LogSum(s.masked(widened(s.x), -jnp.inf), factors, s.axes)


def _log_abs_and_sign(result: LogSumResult) -> tuple[Array, Array]:
    """Returns ``log(abs(top + rest))`` and the sign of the sum. The caller adds the shift.

    Where ``rest`` is small, ``log1p(rest / top)`` keeps the digits that adding would lose. A sum of
    zero has a gradient of zero rather than NaN.
    """
    _, top, rest = result
    is_zero = top + rest == 0
    total = jnp.where(is_zero, 1, top + rest)
    rest_is_small = jnp.abs(rest) < jnp.abs(top) / 2
    ratio = quotient(jnp.where(rest_is_small, rest, 0), jnp.where(rest_is_small, top, 1))
    log_abs = jnp.log(jnp.abs(jnp.where(rest_is_small, top, total))) + jnp.log1p(ratio).real
    # The barrier makes XLA compute both logarithms in one kernel.
    log_abs = jax.lax.optimization_barrier(log_abs)
    sign = quotient(total, jnp.abs(total)) if jnp.iscomplexobj(total) else jnp.sign(total)
    return jnp.where(is_zero, -jnp.inf, log_abs), jnp.where(is_zero, 0, sign)


def log_total(result: LogSumResult) -> Array:
    """Returns ``log(top + rest)``, or NaN for a negative real sum. The caller adds the shift."""
    log_abs, sign = _log_abs_and_sign(result)
    if jnp.iscomplexobj(sign):
        return jax.lax.complex(log_abs, jnp.angle(jnp.where(sign == 0, 1, sign)))
    return jnp.where(sign < 0, jnp.nan, log_abs)


def _broadcast_with_factor(a: Array, b: Array | None) -> tuple[Array, Array | None]:
    """Returns ``a`` and its factor ``b`` with a common shape and dtype."""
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


def _samples_with_factors(a: PyTree, arguments: dict[str, Any]) -> PyTree:
    """Checks the arguments of ``logsumexp``, and returns ``Samples`` whose weights are ``b``."""
    leaves, structure = jax.tree.flatten(as_arrays(a, "a"))
    pairs = list(map(_broadcast_with_factor, leaves, per_leaf(arguments.get("b"), a, "b")))
    broadcast, get = jax.tree.unflatten(structure, [a for a, _ in pairs]), arguments.get
    samples = samples_of(broadcast, get("axis"), get("where"), get("keepdims", False))
    each = zip(jax.tree.leaves(samples), pairs, strict=True)
    return jax.tree.unflatten(structure, [dataclasses.replace(s, weights=b) for s, (_, b) in each])


@public("axis", "keepdims", "return_sign", sharding=Entries("a", "b", _samples_with_factors))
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
    """Computes ``log(sum(b * exp(a)))`` over all ranks' entries, without overflow.

    This is ``scipy.special.logsumexp`` of the ranks' arrays, concatenated along the reduced axis.
    If every term is zero or masked, the result is ``-inf`` and its gradient is zero.

    Args:
        a: This rank's logarithms, a pytree of arrays. Each leaf is reduced separately. The lengths
            of the reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        b: Factors of ``exp(a)``, which may be negative or complex: one array that broadcasts with
            every leaf, or a pytree like ``a``.
        keepdims: Whether to keep the reduced axes, with length one.
        return_sign: Whether to return the sign of the sum separately. Without it, a negative real
            sum results in NaN.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``a`` without the reduced axes, the same on all ranks. With ``return_sign``, a
        pair of such pytrees, which hold the logarithm of the sum's absolute value, and the sum's
        sign or complex phase.

    Communication:
        One allreduce of three numbers for each entry of the result.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1.0], [2.0, 6.0]][mpijax.rank()])
        >>> round(float(mpijax.logsumexp(x)), 3)
        6.025
    """
    samples = _samples_with_factors(a, {"axis": axis, "b": b, "keepdims": keepdims, "where": where})
    merged = merge("logsumexp", comm, jax.tree.map(_log_sum, samples), axis_remark(samples))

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


@public("axis", sharding=Entries("a"))
def logmeanexp(
    a: PyTree, axis: Axis = None, *, where: PyTree = None, comm: CommLike = None
) -> PyTree:
    """Computes ``log(mean(exp(a)))`` over all ranks' entries, without overflow.

    Masked entries are not counted in the mean. Entries of ``-inf`` are counted, as zeros.

    Args:
        a: This rank's logarithms, a pytree of arrays. Each leaf is reduced separately. The lengths
            of the reduced axes may differ between ranks, and may be zero.
        axis: The axis or axes to reduce, in addition to the ranks. ``None`` reduces all axes, and
            ``()`` reduces across ranks only.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree like ``a`` without the reduced axes, the same on all ranks.

    Communication:
        One allreduce of three numbers for each entry of the result, and of the counts.
    """

    def finish(s: Samples, merged: Any) -> Array:
        result, count = merged
        log_mean = log_total(result) - jnp.log(count.astype(result.shift.dtype))
        return (result.shift + log_mean).astype(float_dtype(s.x.dtype))

    samples = samples_of(as_arrays(a, "a"), axis, where)
    return summarise("logmeanexp", comm, samples, lambda s: (_log_sum(s), s.count()), finish)


def _normalise(name: str, a: PyTree, axis: Axis, where: PyTree, comm: CommLike) -> PyTree:
    """Computes "softmax" or "log_softmax", whichever ``name`` is."""

    def finish(s: Samples, result: LogSumResult) -> Array:
        # Subtract the shift before the logarithm of the sum. Adding those two first would round
        # away the logarithm's digits when the entries are large.
        shifted = s.masked(widened(s.x) - jnp.expand_dims(result.shift, s.axes), 0)
        if name == "softmax":
            total = jnp.where(result.shift == jnp.inf, jnp.nan, result.top + result.rest)
            total = s.masked(jnp.expand_dims(total, s.axes), 1)
            return s.masked(jnp.exp(shifted) / total, 0).astype(float_dtype(s.x.dtype))
        logs = shifted - jnp.expand_dims(log_total(result), s.axes)
        return s.masked(logs, -jnp.inf).astype(float_dtype(s.x.dtype))

    return summarise(name, comm, samples_of(as_arrays(a, "a"), axis, where), _log_sum, finish)


@public("axis", sharding=Entries("a", like="a"))
def softmax(a: PyTree, axis: Axis = None, *, where: PyTree = None, comm: CommLike = None) -> PyTree:
    """Divides this rank's ``exp(a)`` by the sum of ``exp(a)`` over all ranks, without overflow.

    This is the local slice of ``scipy.special.softmax`` of the ranks' concatenated arrays.

    Args:
        a: This rank's logarithms, a pytree of arrays. Each leaf is normalised separately.
        axis: The axis or axes to normalise over, in addition to the ranks. ``None`` means all axes,
            and ``()`` normalises across ranks only.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree with the shapes of this rank's ``a``. Masked entries are 0.

    Communication:
        One allreduce, as for ``logsumexp``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.softmax(jnp.zeros(2)).tolist()
        [0.25, 0.25]
    """
    return _normalise("softmax", a, axis, where, comm)


@public("axis", sharding=Entries("a", like="a"))
def log_softmax(
    a: PyTree, axis: Axis = None, *, where: PyTree = None, comm: CommLike = None
) -> PyTree:
    """Subtracts the ``logsumexp`` over all ranks from this rank's ``a``.

    This is the local slice of ``scipy.special.log_softmax`` of the ranks' concatenated arrays.

    Args:
        a: This rank's logarithms, a pytree of arrays. Each leaf is normalised separately.
        axis: The axis or axes to normalise over, as for ``softmax``.
        where: A boolean mask of the entries to include: one array that broadcasts to every leaf, or
            a pytree with the structure of the data.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        A pytree with the shapes of this rank's ``a``. Masked entries are ``-inf``.

    Communication:
        One allreduce, as for ``logsumexp``.
    """
    return _normalise("log_softmax", a, axis, where, comm)
