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

from .._arrays.leaves import is_inexact

Axes = tuple[int, ...]


def static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


def _stack(*fields: Any) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*fields), axis=-1)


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


def _words(count: Array | int) -> Array:
    if isinstance(count, int):
        return jnp.asarray(np.array([count % 2**32, count >> 32], np.uint32))
    return _stack(count, count >> 31 >> 1).astype(jnp.uint32)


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
        terms = jnp.exp(jax.lax.complex(gaps, a.imag) if jnp.iscomplexobj(a) else gaps)
        terms = jnp.where(a.real == -jnp.inf, 0, terms if self.b is None else self.b * terms)
        sides = np.array([True, False]).reshape(2, *[1] * a.ndim)  # one kernel for both sums
        top, rest = jnp.sum(jnp.where(at_top == sides, terms, 0), [axis + 1 for axis in self.axes])
        return _stack(jnp.squeeze(shift, self.axes), top, rest)

    def unpack(self, record: Array) -> LogSumResult:
        return LogSumResult(record[..., 0].real, record[..., 1], record[..., 2])

    def residual(self, result: LogSumResult) -> Any:
        shift = jnp.expand_dims(jnp.where(result.shift == -jnp.inf, 0, result.shift), self.axes)
        gap = self.a - shift
        if self.b is None:
            terms = jnp.exp(gap)
        else:  # where b is zero, a may lie far above the shift
            ceiling = math.log(jnp.finfo(gap.dtype).max) - 1
            terms = self.b * jnp.exp(jnp.where(gap.real < ceiling, gap, ceiling))
        return result._replace(shift=None, top=None, rest=jnp.sum(terms, self.axes))  # type: ignore[arg-type]


def _inner_products(left: Array, right: Array) -> Array:
    """``left.T @ right``. One product adds its terms in turn, so a float32 soon stops growing."""
    rows, columns = left.shape
    block = max(4096, columns)  # so that the partial products take no more memory than the data
    whole = rows // block * block
    rest = [jax.lax.slice_in_dim(x, whole, rows) for x in (left, right)]
    total = jnp.matmul(rest[0].T, rest[1], precision="highest")
    if whole == 0:
        return total
    blocks = [x[:whole].reshape(-1, block, columns) for x in (left, right)]
    return total + jnp.einsum("bri,brj->bij", *blocks, precision="highest").sum(0)


class SpreadResult(NamedTuple):
    weight_shift: Any
    value_shift: Any
    weight: Array
    mean: Array
    variance: Array  # with ddof 0


class Spread(Summary):
    """The weight, mean and variance of samples.

    ``weights`` has the dimensions of ``x`` and is in units of ``exp(weight_shift)``; ``x`` is in
    units of ``exp(value_shift)``. A sample may stand for a group with variance ``within``. With
    ``outer``, ``x`` is (samples, variables) and the variance is their covariance matrix.
    """

    x: Array
    axes: Axes = static()
    weights: Array | None = None
    within: Array | None = None
    weight_shift: Array | None = None
    value_shift: Array | None = None
    outer: bool = static(default=False)
    op = "moments"

    def _weighted(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * values

    def _sum(self, values: Array) -> Array:
        return jnp.sum(self._weighted(values), self.axes)

    def _weight(self) -> Array:
        if self.weights is None:
            return jnp.asarray(
                float(math.prod(self.x.shape[a] for a in self.axes)), self.x.real.dtype
            )
        return jnp.sum(jnp.broadcast_to(self.weights, self.x.shape), self.axes)

    def _squares(self, centred: Array) -> Array:
        if self.outer:
            return _inner_products(self._weighted(centred), centred.conj())
        squares = (centred * centred.conj()).real
        return self._sum(squares if self.within is None else squares + self.within)

    def local(self) -> tuple[Array, Array, Array]:
        """This rank's weight, mean and variance. The last two are zero if it has no weight."""
        weight = self._weight()
        divisor = jnp.where(weight == 0, 1, weight)
        rough = self._sum(self.x) / divisor
        # A second pass recovers what the first sum rounded away, so constants have no variance.
        error = self._sum(self.x - jnp.expand_dims(rough, self.axes)) / divisor
        mean = rough + jnp.where(jnp.isfinite(rough), error, 0)
        return weight, mean, self._squares(self.x - jnp.expand_dims(mean, self.axes)) / divisor

    def record(self) -> Array:
        weight, mean, variance = self.local()
        shifts = [0 if s is None else s for s in (self.weight_shift, self.value_shift)]
        return _stack(*shifts, weight, mean[:, None] if self.outer else mean, mean, variance)

    def unpack(self, record: Array) -> SpreadResult:
        first = record[0] if self.outer else record
        variance = record[..., 5] if self.outer else record[..., 5].real
        weight_shift, value_shift, weight = (first[..., i].real for i in range(3))
        return SpreadResult(weight_shift, value_shift, weight, first[..., 4], variance)

    def residual(self, result: SpreadResult) -> SpreadResult:
        x = self.x
        if self.value_shift is not None:
            x = x * jnp.expand_dims(rescale(self.value_shift, result.value_shift), self.axes)
        unit = 1.0 if self.weight_shift is None else rescale(self.weight_shift, result.weight_shift)
        share = unit / jnp.where(result.weight == 0, 1, result.weight)
        centred = x - jnp.expand_dims(result.mean, self.axes)
        weight = jnp.broadcast_to(self._weight(), result.weight.shape)
        excess = self._squares(centred) - weight * result.variance
        return SpreadResult(None, None, unit * weight, share * self._sum(centred), share * excess)
