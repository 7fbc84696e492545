"""Summaries of samples, any number of which can be merged over the ranks in one allreduce.

A summary holds this rank's samples, and condenses them into a record: a few numbers along the last
axis of an array. A C++ kernel merges the records of all ranks (csrc/reduce/summaries.h), and the
summary unpacks the merged record into its result.

JAX cannot differentiate those kernels, so a summary also defines a ``residual``. This is a local
function of the samples, in which the merged result is held fixed. Its derivative, summed over the
ranks, is the derivative of the result. A summary may instead write that local derivative out, as
its ``tangent``.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._arrays import sort_keys
from .._arrays.leaves import PyTree, is_inexact
from .._arrays.scale_hints import branch_hint
from .._arrays.scaling import scaled, times, weight_exponent, weighted
from .._arrays.shortcuts import with_shortcut
from .._ops.reduce import CountErrors

Axes = tuple[int, ...]


def static(**options: Any) -> Any:
    """Declares a field of a summary that is static metadata rather than a pytree leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def stack(*fields: Any, dtype: Any = None) -> Array:
    """Broadcasts the fields, and stacks them along a new last axis to form records."""
    return jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(f, dtype) for f in fields)), axis=-1)


def tangent_of(function: Callable[[Any], Any], x: PyTree, tangents: PyTree) -> Any:
    """Returns the tangent of ``function(x)``. Some of ``tangents`` may be symbolic zeros."""
    leaves, structure = jax.tree.flatten(x)
    dots = enumerate(jax.tree.leaves(tangents))
    nonzero = {i: dot for i, dot in dots if not isinstance(dot, SymbolicZero)}

    def of_varying(varying: dict[int, Array]) -> Any:
        mixed = [varying.get(i, leaf) for i, leaf in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, mixed))

    return jax.jvp(of_varying, ({i: leaves[i] for i in nonzero},), (nonzero,))[1]


def unless_zero(tangent: Any) -> Array | None:
    """Returns the tangent, or None if it is a symbolic zero."""
    return None if isinstance(tangent, SymbolicZero) else tangent


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Summary:
    """The base class of summaries. Each subclass becomes a frozen dataclass and a pytree.

    Attributes:
        op: The name of the reduction operator that merges the records.
    """

    op: str

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def record(self) -> Array:
        """Returns the array that this rank contributes to the allreduce."""
        raise NotImplementedError

    def unpack(self, record: Array) -> Any:
        """Returns the result that the merged record stands for."""
        return record

    def residual(self, result: Any) -> Any:
        """Returns local values whose derivatives, summed over the ranks, are those of ``result``.

        They form a pytree like ``result``, with None for each part that has no derivative.
        """
        return jax.tree.map(lambda _: None, result)

    def tangent(self, dots: Any, result: Any) -> Any:
        """Returns this rank's term in the tangent of ``result``, in the form of ``residual``.

        ``dots`` is a summary of the same type that holds tangents, which may be symbolic zeros.
        """
        return tangent_of(lambda summary: summary.residual(result), self, dots)


class Total(Summary):
    """The sum of ``x`` over the ranks."""

    x: Array
    op = "sum"

    def record(self) -> Array:
        return self.x

    def residual(self, result: Array) -> Array | None:
        return self.x if is_inexact(self.x) else None


class Least(Summary):
    """The minimum of ``x`` over the ranks. It has no derivative."""

    x: Array
    op = "min"

    def record(self) -> Array:
        return self.x


class Largest(Summary):
    """The maximum of ``x`` over the ranks. It has no derivative."""

    x: Array
    op = "max"

    def record(self) -> Array:
        return self.x


class ScaledResult(NamedTuple):
    """The number ``value * 2**exponent``."""

    exponent: Any
    value: Array


class ScaledSum(Summary):
    """The sum of ``x * 2**exponent`` over the ranks. The result has the largest exponent."""

    x: Array
    exponent: Array
    op = "scaled_sum"

    @staticmethod
    def exponent_in(record: Array) -> Array:
        return record[..., 0].real.astype(jnp.int32)

    def record(self) -> Array:
        return stack(self.exponent, self.x, dtype=self.x.dtype)

    def unpack(self, record: Array) -> ScaledResult:
        return ScaledResult(self.exponent_in(record), record[..., 1])

    def residual(self, result: ScaledResult) -> ScaledResult:
        return ScaledResult(None, scaled(self.x, self.exponent - result.exponent))


def _reduce(function: Callable[[Array, Axes], Array], x: Array, axes: Axes) -> Array:
    """Returns ``function(x, axes)``, a reduction, which takes a vector if it has one result.

    XLA's CPU back end reduces a column of shape (n, 1) many times more slowly than a vector.
    """
    kept = [n for i, n in enumerate(x.shape) if i not in axes]
    return function(x.ravel(), (0,)).reshape(kept) if math.prod(kept) == 1 else function(x, axes)


class WeightedSum(ScaledSum):
    """The sum of ``x * weights`` over ``axes`` and ranks, with the largest weight's exponent."""

    weights: Array
    axes: Axes = static()

    @staticmethod
    def of(x: Array, weights: Array, axes: Axes) -> "WeightedSum":
        return WeightedSum(x, _reduce(weight_exponent, weights, axes), weights, axes)

    def _sum(self, exponent: Array) -> Array:
        terms = weighted(self.x, self.weights, jnp.expand_dims(exponent, self.axes))
        return jnp.sum(terms, self.axes)

    def _plain_sum(self) -> tuple[Array, Array]:
        """Scales the sum instead of its terms, so it needs a sum of moderate size."""
        is_real = not jnp.iscomplexobj(self.weights)
        terms = times(self.x, self.weights) if is_real else self.x * self.weights
        total, info = _reduce(jnp.sum, terms, self.axes), jnp.finfo(terms.dtype)

        # A term that overflows makes the sum infinite or NaN. Each term that underflows loses less
        # than the smallest normal number, which is negligible in a sum that is large enough.
        def is_moderate(part: Array) -> Array:
            return jnp.isfinite(part) & (abs(part) > terms.size * float(info.tiny / info.eps))

        is_accurate = is_moderate(total.real)
        if jnp.iscomplexobj(total):
            is_accurate &= is_moderate(total.imag)
        # The test depends on `x`. As a hint, it leaves the sum linear for jax.linear_transpose.
        return scaled(total, -self.exponent), branch_hint(is_accurate)

    def record(self) -> Array:
        entries = max(self.x.size, self.weights.size)
        total = with_shortcut(entries, self._plain_sum, lambda: self._sum(self.exponent))
        return ScaledSum(total, self.exponent).record()

    def residual(self, result: ScaledResult) -> ScaledResult:
        return ScaledResult(None, self._sum(result.exponent))


class Agreed(Summary):
    """Checks that all ranks have the same real numbers ``x``, which may be traced.

    The record holds the bits of ``x`` and their complement, and is merged by a bitwise or. A bit
    that ends up set in both differs between the ranks, and then all ranks raise an error.
    """

    x: Array
    op = "agreed"

    def record(self) -> Array:
        words = _words(sort_keys.to_key(self.x.astype(float)))
        return stack(words, ~words)


def _words(count: Array | int) -> Array:
    """Splits non-negative integers into two uint32 words, low then high, along a new last axis."""
    if isinstance(count, int):
        return jnp.asarray(np.array([count % 2**32, count >> 32], np.uint32))
    # Shift in two steps, so that neither shift spans the whole width of a 32-bit integer.
    return stack(count, count >> 31 >> 1).astype(jnp.uint32)


def _largest_integer() -> int:
    return jnp.iinfo(jnp.result_type(int)).max


class Count(Summary):
    """An exact 64-bit count, stored as two uint32 words (low, high) so that it needs no x64."""

    words: Array
    op = "count"

    @staticmethod
    def of(shape: tuple[int, ...], axes: Axes, where: Array | None) -> "Count":
        """Counts the entries along ``axes`` that ``where`` selects, or all if ``where`` is None."""
        max_count = math.prod(shape[axis] for axis in axes)
        if where is None:
            return Count(_words(max_count))
        if max_count > max(2**32 - 1, _largest_integer()):
            raise OverflowError(
                "mpijax: counting a where= mask of 2**32 or more entries on one rank needs "
                "jax_enable_x64; enable it, or reduce the array in parts"
            )
        return Count(_words(jnp.sum(where, axes, jnp.uint32 if max_count < 2**32 else jnp.uint64)))

    def record(self) -> Array:
        return self.words

    def unpack(self, record: Array) -> "Count":
        return Count(record)

    def plus(self, other: "Count") -> "Count":
        words = self.words + other.words
        return Count(words.at[..., 1].add((words[..., 0] < other.words[..., 0]).astype(jnp.uint32)))

    def astype(self, dtype: Any) -> Array:
        low, high = self.words[..., 0].astype(dtype), self.words[..., 1].astype(dtype)
        return low + high * 2**16 * 2**16

    def as_integer(self) -> Array:
        """Returns the count in JAX's default integer type. It must fit, as a bounded count does."""
        return self.astype(jnp.result_type(int))


class BoundedCount(Summary):
    """A count with a limit, which is the same on all ranks.

    If the merged count exceeds the limit, all ranks raise one of the ``count_errors`` that were
    passed to ``merge``.

    Attributes:
        words: This rank's count, in the form that ``Count`` has.
        limit: The limit, in the same form.
        known: This rank's count and a bound on the limit as Python numbers, if tracing knows them.
    """

    words: Array
    limit: Array
    known: tuple[int, float] | None = static(default=None)
    op = "bounded_count"

    @staticmethod
    def of(count: int, limit: Array | float = math.inf) -> "BoundedCount":
        """Summarises a local count. The limit is capped at JAX's largest default integer."""
        largest = _largest_integer()
        if not isinstance(limit, Array):
            return BoundedCount(_words(count), _words(int(min(limit, largest))), (count, limit))
        capped = jnp.where(limit < float(largest), limit.astype(int), largest)
        return BoundedCount(_words(count), _words(capped), (count, math.inf))

    def check_while_tracing(self, name: str, size: int, errors: CountErrors) -> None:
        """Raises the error that the kernel would, if each of ``size`` ranks has this count."""
        if self.known is None:
            return
        total, limit = size * self.known[0], self.known[1]
        for is_wrong, message in [
            (total == 0, errors.if_none),
            (limit == 0, errors.if_limit_is_zero),
            (total > _largest_integer(), errors.if_above_int32),
            (total > limit, errors.if_above_limit),
        ]:
            if is_wrong and message:
                raise ValueError(f"mpijax: {name}: {message.format(total)}")

    def record(self) -> Array:
        return jnp.concatenate([self.words, self.limit])

    def unpack(self, record: Array) -> Count:
        return Count(record[:2])


class FirstMax(Summary):
    """The index of the first sample with the largest keys, among the samples of all ranks.

    Attributes:
        index: The local index of this rank's first largest sample.
        keys: One or two sort keys of that sample, which are compared in order.
        count: The number of samples on this rank.
    """

    index: Array
    keys: list[Array]
    count: int = static()
    op = "first_max"

    def record(self) -> Array:
        shape = (*self.index.shape, 2)
        keys = [_words(key)[..., ::-1] for key in self.keys] + [jnp.zeros(shape, jnp.uint32)]
        return jnp.concatenate(
            [jnp.broadcast_to(_words(self.count), shape), _words(self.index), *keys[:2]], -1
        )

    def unpack(self, record: Array) -> Array:
        return Count(record[..., 2:4]).as_integer()


class LogSumResult(NamedTuple):
    """The number ``exp(shift) * (top + rest)``.

    ``top`` sums the terms whose exponent equals ``shift``, and ``rest`` sums the other terms. They
    are kept apart so that ``log1p`` can preserve a tiny ``rest``. Only ``rest`` has a derivative,
    which is the derivative of ``top + rest``.
    """

    shift: Array
    top: Array
    rest: Any


def _times_exp(b: Array, gap: Array) -> Array:
    """Returns ``b * exp(gap)``, in two steps where ``exp(gap)`` alone would underflow."""
    floor = math.log(jnp.finfo(gap.dtype).tiny) + 1
    excess = jnp.clip(jax.lax.stop_gradient(gap.real) - floor, floor, 0).astype(gap.dtype)
    return b * jnp.exp(gap - excess) * jnp.exp(excess)


class LogSum(Summary):
    """The sum of ``b * exp(a)`` over ``axes`` and ranks. If ``b`` is None, it counts as 1."""

    a: Array
    b: Array | None
    axes: Axes = static()
    op = "logsum"

    def record(self) -> Array:
        if self.b is not None or jnp.iscomplexobj(self.a):
            return self._general_record()
        return with_shortcut(self.a.size, self._plain_record, self._general_record)

    def _plain_record(self) -> tuple[Array, Array]:
        """Counts the whole sum as ``top``, which loses nothing unless one term dominates."""
        shift = jnp.max(self.a, self.axes, keepdims=True)
        total = jnp.sum(jnp.exp(self.a - shift), self.axes)
        return stack(jnp.squeeze(shift, self.axes), total, jnp.zeros_like(total)), total >= 1.125

    def _general_record(self) -> Array:
        a = self.a if self.b is None else jnp.where(self.b != 0, self.a, -jnp.inf)
        shift = jnp.max(a.real, self.axes, keepdims=True, initial=-jnp.inf)
        at_top = a.real == shift
        gaps = jnp.where(at_top, 0, a.real - shift)  # This avoids inf - inf, which is NaN.
        gaps = jax.lax.complex(gaps, a.imag) if jnp.iscomplexobj(a) else gaps
        terms = jnp.exp(gaps) if self.b is None else _times_exp(self.b, gaps)
        terms = jnp.where(a.real == -jnp.inf, 0, terms)
        # Stack the masks of `top` and `rest`, so that XLA computes both sums in one kernel.
        sides = np.array([True, False]).reshape(2, *[1] * a.ndim)
        top, rest = jnp.sum(jnp.where(at_top == sides, terms, 0), [axis + 1 for axis in self.axes])
        return stack(jnp.squeeze(shift, self.axes), top, rest)

    def unpack(self, record: Array) -> LogSumResult:
        return LogSumResult(record[..., 0].real, record[..., 1], record[..., 2])

    def residual(self, result: LogSumResult) -> Any:
        shift = jnp.expand_dims(jnp.where(result.shift == -jnp.inf, 0, result.shift), self.axes)
        gap = self.a - shift
        if self.b is None:
            terms = jnp.exp(gap)
        else:
            # Cap the gap, so that exp stays finite. Where b is zero, a may be far above the shift.
            ceiling = math.log(jnp.finfo(gap.dtype).max) - 1
            terms = _times_exp(self.b, jnp.where(gap.real < ceiling, gap, ceiling))
        return result._replace(shift=None, top=None, rest=jnp.sum(terms, self.axes))  # type: ignore[arg-type]
