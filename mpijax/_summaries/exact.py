"""Exact sums and means, whose bits do not depend on how the samples are split over the ranks.

This file arranges the samples as rows of real floats, which the operation ``exact_sum`` adds up.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, float_dtype, is_inexact, label, widened
from .._ops.exact import Exact, exact_sum
from .._primitive.operation import plan_for
from .._runtime.communicator import CommLike
from .samples import Samples, axis_remark


def _as_floats(x: Array, dtype: Any) -> list[Array]:
    """Splits integers into 16-bit digits, and returns floats that add up to the integers.

    Each of these floats is exact, even in float32.
    """
    *lower, top = range(0, 8 * x.dtype.itemsize, 16)
    digits = [(x >> shift & 0xFFFF, shift) for shift in lower] + [(x >> top, top)]
    return [digit.astype(dtype) * 2.0**shift for digit, shift in digits]


def _as_rows(s: Samples, as_floats: bool) -> Array:
    """Returns the samples with the reduced axes flattened into the first axis.

    Masked samples become zero. The real and imaginary parts of complex samples lie along a new last
    axis. Integers are converted to floats only if ``as_floats`` is set.
    """
    x = jnp.moveaxis(s.masked(s.x, jnp.zeros((), s.x.dtype)), s.axes, range(len(s.axes)))
    x = x.reshape(math.prod(x.shape[: len(s.axes)]), *x.shape[len(s.axes) :])
    if not as_floats and not is_inexact(x):
        return jnp.sum(x, 0, keepdims=True)  # A sum of integers is already exact.
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize > 2:
        return lax.concatenate(_as_floats(x, float_dtype(x.dtype)), 0)
    if not jnp.iscomplexobj(x := widened(x)):
        return x
    return lax.concatenate([lax.expand_dims(part, [x.ndim]) for part in (x.real, x.imag)], x.ndim)


def _count_rows(s: Samples, like: Array) -> Array:
    """Returns rows of floats that add up to the number of samples, exactly even in float32."""
    low, high = jnp.unstack(s.count().words, axis=-1)
    rows = jnp.stack([*_as_floats(low, like.dtype), high.astype(like.dtype) * 2.0**32])
    rows = lax.expand_dims(rows, range(rows.ndim, like.ndim))
    return jnp.broadcast_to(rows, (len(rows), *like.shape[1:]))


def exact_reduce(name: str, samples: PyTree, comm: CommLike) -> PyTree:
    """Returns the exact sum or mean of each leaf, in one collective. ``name`` says which."""
    found, structure = jax.tree.flatten_with_path(samples)
    averages = name == "mean"
    labels, operands = [], []
    for path, s in found:
        operands.append(rows := _as_rows(s, averages))
        operands += [_count_rows(s, rows)] if averages else []
        labels += [label(path), "count"][: 1 + averages]
    plan = plan_for(name, comm, Exact(averages), labels=tuple(labels), remark=axis_remark(samples))

    def finish(s: Samples, row: Array) -> Array:
        result = lax.squeeze(row, [0])
        if jnp.iscomplexobj(s.x):
            result = lax.complex(*jnp.unstack(result, axis=-1))
        return s.shaped(result.astype(float_dtype(s.x.dtype)) if is_inexact(row) else result)

    results = exact_sum.bind(plan, operands)[:: 1 + averages]
    return jax.tree.unflatten(structure, map(finish, [s for _, s in found], results))
