"""Summaries of samples, any number of which merge across ranks in one collective.

Each turns this rank's samples into a record that a native kernel merges (csrc/reduce/summaries.h).
For derivatives it also has a ``residual``: a local function of the samples, with the merged result
held fixed, whose derivative summed over the ranks is that of the result.
"""

import dataclasses
import math
from typing import Any, NamedTuple, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays import sort_keys
from .._arrays.leaves import is_inexact
from .._arrays.scaling import scaled, weight_exponent, weighted

Axes = tuple[int, ...]


def static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


def stack(*fields: Any, dtype: Any = None) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(f, dtype) for f in fields)), axis=-1)


def rescale(source: Array, target: Array) -> Array:
    """exp(source - target), which is 1 for equal infinities too."""
    return jnp.exp(jnp.where(source == target, 0, source - target))


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
class Summary:
    op: str

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))

    def record(self) -> Array:
        raise NotImplementedError

    def unpack(self, record: Array) -> Any:
        """The result, given the merged record."""
        return record

    def residual(self, result: Any) -> Any:
        """A tree like the result, with None where that has no derivative."""
        return jax.tree.map(lambda _: None, result)


class Total(Summary):
    """The sum over ranks."""

    x: Array
    op = "sum"

    def record(self) -> Array:
        return self.x

    def residual(self, result: Array) -> Array | None:
        return self.x if is_inexact(self.x) else None


class ScaledResult(NamedTuple):
    """value * 2**exponent"""

    exponent: Any
    value: Array


class ScaledSum(Summary):
    """The sum over ranks of ``x * 2**exponent``, with the largest of their exponents."""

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


class WeightedSum(ScaledSum):
    """The sum of all ranks' ``x * weights``, with the exponent of the largest weight."""

    weights: Array
    axes: Axes = static()

    @staticmethod
    def of(x: Array, weights: Array, axes: Axes) -> "WeightedSum":
        return WeightedSum(x, weight_exponent(weights, axes), weights, axes)

    def _sum(self, exponent: Array) -> Array:
        terms = weighted(self.x, self.weights, jnp.expand_dims(exponent, self.axes))
        return jnp.sum(terms, self.axes)

    def record(self) -> Array:
        return ScaledSum(self._sum(self.exponent), self.exponent).record()

    def residual(self, result: ScaledResult) -> ScaledResult:
        return ScaledResult(None, self._sum(result.exponent))


class Agreed(Summary):
    """Real numbers, maybe traced. Unless all ranks have the same, all raise."""

    x: Array
    op = "agreed"

    def record(self) -> Array:
        words = _words(sort_keys.to_key(self.x.astype(float)))
        return stack(words, ~words)


def _words(count: Array | int) -> Array:
    if isinstance(count, int):
        return jnp.asarray(np.array([count % 2**32, count >> 32], np.uint32))
    return stack(count, count >> 31 >> 1).astype(jnp.uint32)


def _largest_integer() -> int:
    return jnp.iinfo(jnp.result_type(int)).max


class Count(Summary):
    """An exact 64-bit count as two words, low then high, so that it needs no 64-bit types."""

    words: Array
    op = "count"

    @staticmethod
    def of(shape: tuple[int, ...], axes: Axes, where: Array | None) -> "Count":
        """The number of entries along ``axes`` that ``where`` selects."""
        most = math.prod(shape[axis] for axis in axes)
        if where is None:
            return Count(_words(most))
        if most > max(2**32 - 1, _largest_integer()):
            raise OverflowError(
                "mpijax: where= over 2**32 entries on one rank needs jax_enable_x64"
            )
        return Count(_words(jnp.sum(where, axes, jnp.uint32 if most < 2**32 else jnp.uint64)))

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
        """For a count that is known to fit, such as a bounded one."""
        return self.astype(jnp.result_type(int))


class BoundedCount(Summary):
    """A count and its limit. Above that, all ranks raise one of the merge's ``count_errors``."""

    words: Array
    limit: Array
    op = "bounded_count"

    @staticmethod
    def of(count: int, limit: Array | None = None) -> "BoundedCount":
        """The limit is never above the largest integer of JAX's default type."""
        largest = _largest_integer()
        if limit is None:
            return BoundedCount(_words(count), _words(largest))
        fits = limit < float(largest)
        return BoundedCount(_words(count), _words(jnp.where(fits, limit.astype(int), largest)))

    def record(self) -> Array:
        return jnp.concatenate([self.words, self.limit])

    def unpack(self, record: Array) -> Count:
        return Count(record[:2])


class FirstMax(Summary):
    """The index, among all ranks' samples, of the first one with the largest keys."""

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
    """exp(shift) * (top + rest). Only ``rest`` has a derivative, which is that of the sum."""

    shift: Array
    top: Array
    rest: Any


def _times_exp(b: Array, gap: Array) -> Array:
    """``b * exp(gap)``, in two steps where the power alone would underflow."""
    floor = math.log(jnp.finfo(gap.dtype).tiny) + 1
    excess = jnp.clip(jax.lax.stop_gradient(gap.real) - floor, floor, 0).astype(gap.dtype)
    return b * jnp.exp(gap - excess) * jnp.exp(excess)


class LogSum(Summary):
    """The sum of ``b * exp(a)``."""

    a: Array
    b: Array | None
    axes: Axes = static()
    op = "logsum"

    def record(self) -> Array:
        a = self.a if self.b is None else jnp.where(self.b != 0, self.a, -jnp.inf)
        shift = jnp.max(a.real, self.axes, keepdims=True, initial=-jnp.inf)
        at_top = a.real == shift
        gaps = jnp.where(at_top, 0, a.real - shift)  # inf - inf would be NaN
        gaps = jax.lax.complex(gaps, a.imag) if jnp.iscomplexobj(a) else gaps
        terms = jnp.exp(gaps) if self.b is None else _times_exp(self.b, gaps)
        terms = jnp.where(a.real == -jnp.inf, 0, terms)
        sides = np.array([True, False]).reshape(2, *[1] * a.ndim)  # one kernel for both sums
        top, rest = jnp.sum(jnp.where(at_top == sides, terms, 0), [axis + 1 for axis in self.axes])
        return stack(jnp.squeeze(shift, self.axes), top, rest)

    def unpack(self, record: Array) -> LogSumResult:
        return LogSumResult(record[..., 0].real, record[..., 1], record[..., 2])

    def residual(self, result: LogSumResult) -> Any:
        shift = jnp.expand_dims(jnp.where(result.shift == -jnp.inf, 0, result.shift), self.axes)
        gap = self.a - shift
        if self.b is None:
            terms = jnp.exp(gap)
        else:  # where b is zero, a may lie far above the shift
            ceiling = math.log(jnp.finfo(gap.dtype).max) - 1
            terms = _times_exp(self.b, jnp.where(gap.real < ceiling, gap, ceiling))
        return result._replace(shift=None, top=None, rest=jnp.sum(terms, self.axes))  # type: ignore[arg-type]
