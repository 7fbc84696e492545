"""A running mean and variance."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, widened
from .._arrays.scaling import exponent_of, scaled, weighted
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._summaries.merging import alone, merge
from .._summaries.records import Count
from .._summaries.samples import as_array
from .._summaries.spread import Spread, SpreadResult
from ..comm import CommLike
from . import _printing
from ._layout import as_rows, per_row


class _Compensated(NamedTuple):
    """A sum and what it has rounded away. Alone, a float32 stops growing after enough updates."""

    value: Array
    lost: Array

    def plus(self, term: Array) -> "_Compensated":
        term = term + self.lost
        value = self.value + term
        absorbed = value - self.value
        lost = (self.value - (value - absorbed)) + (term - absorbed)
        return _Compensated(value, jnp.where(jnp.isfinite(lost), lost, 0))

    def minus(self, other: "_Compensated") -> Array:
        return (self.value - other.value) + (self.lost - other.lost)


class _Running(NamedTuple):
    weight: _Compensated
    mean: _Compensated
    variance: _Compensated

    @staticmethod
    def of(spread: SpreadResult) -> "_Running":
        fields = spread.weight, spread.mean, spread.variance
        return _Running(*(_Compensated(field, jnp.zeros_like(field)) for field in fields))

    @jax.jit
    def merge(self, other: "_Running") -> "_Running":
        if self.mean.value.shape != other.mean.value.shape:
            raise ValueError(
                f"mpijax: these moments are of samples of shape {self.mean.value.shape}, not "
                f"{other.mean.value.shape}. The layout is (samples, ...); pass one as x[None]."
            )
        # A step from the lighter mean could lose the heavier one.
        swap = abs(other.weight.value) > abs(self.weight.value)
        heavy, light = (
            jax.tree.map(lambda a, b: jnp.where(swap, b, a), *pair)
            for pair in ((self, other), (other, self))
        )
        weight = heavy.weight.plus(light.weight.value).plus(light.weight.lost)
        total = jnp.where(weight.value == 0, 1, weight.value)
        exponent = exponent_of(total)

        def share(part: _Running, of: Array) -> Array:
            return weighted(of, part.weight.value, exponent) / scaled(total, -exponent).astype(
                of.dtype
            )

        def mixed(start: _Compensated, end: _Compensated, more: Any = 0) -> _Compensated:
            stepped = start.plus(share(light, end.minus(start)) + more)
            weighed = share(heavy, start.value) + share(light, end.value) + more
            value = jnp.where(jnp.isfinite(stepped.value), stepped.value, weighed)
            return stepped._replace(value=value)

        gap = light.mean.minus(heavy.mean)
        between = (share(light, gap) * share(heavy, gap).conj()).real
        variance = mixed(heavy.variance, light.variance, between)
        return _Running(weight, mixed(heavy.mean, light.mean), variance)

    @strict_modes_off()
    def if_any(self, field: _Compensated) -> Array:
        return jnp.where(self.weight.value == 0, jnp.nan, field.value)

    def summary(self) -> Spread:
        weight, mean, variance = (field.value[None] for field in self)
        return Spread(mean, (0,), weight, within=variance)


@jax.jit
def _running(x: Array, weights: Array | None) -> _Running:
    each = None if weights is None else per_row(weights, x).astype(x.real.dtype)
    return _Running.of(alone(Spread(x, (0,), each)))


def _each(function: Any, *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, _Running))


def _overflowed(high_bits: Any) -> np.ndarray:
    if np.any(high_bits):
        raise OverflowError(
            "mpijax: Moments.count is past 2**31; read it outside jit, or enable jax_enable_x64"
        )
    return np.zeros_like(high_bits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The running count, mean and variance of samples. Its methods return new objects.

    It is a pytree, so it can be the carry of a ``scan``. Nothing is sent until ``allreduce``.
    """

    _count: Count
    _running: PyTree

    @staticmethod
    @strict_modes_off()
    def of(x: PyTree, weights: Array | None = None) -> "Moments":
        """Of a pytree of shape (samples, ...), with weights of shape (samples,).

        A scalar is one sample, and ``Moments.of(x[:0])`` is an empty start.
        """
        x = jax.tree.map(lambda leaf: jnp.atleast_1d(widened(leaf)), as_arrays(x))
        weights = None if weights is None else jnp.atleast_1d(as_array(weights, "weights"))
        if weights is not None and jnp.iscomplexobj(weights):
            raise TypeError("mpijax: weights must be real")
        if weights is not None and weights.ndim != 1:
            raise ValueError(f"mpijax: weights has shape {weights.shape}, but must be (samples,)")
        rows = len(jax.tree.leaves(x)[0] if weights is None else weights)
        running = jax.tree.map(lambda leaf: _running(leaf, weights), as_rows(x, rows, "x"))
        return Moments(Count.of((rows,), (0,), None), running)

    def update(self, x: PyTree, weights: Array | None = None) -> "Moments":
        """With more samples, given as for ``of``."""
        return self.merge(Moments.of(x, weights))

    @strict_modes_off()
    def merge(self, other: "Moments") -> "Moments":
        """With the samples of ``other``."""
        return Moments(
            self._count.plus(other._count), _each(_Running.merge, self._running, other._running)
        )

    @public()
    def allreduce(self, *, comm: CommLike = None) -> "Moments":
        """Of all ranks' samples, in one collective."""
        local = self._count, _each(_Running.summary, self._running)
        count, merged = merge("Moments.allreduce", comm, local)
        return Moments(count, _each(lambda _, m: _Running.of(m), self._running, merged))

    @property
    def mean(self) -> PyTree:
        """NaN while there are no samples."""
        return _each(lambda r: r.if_any(r.mean), self._running)

    @property
    def variance(self) -> PyTree:
        """With ddof 0."""
        return _each(lambda r: r.if_any(r.variance), self._running)

    @property
    def count(self) -> Any:
        """The exact number of samples, whatever their weights."""
        words = self._count.words
        if not isinstance(words, jax.core.Tracer):
            return np.asarray(words, np.int64) @ np.array([1, 2**32])
        count = self._count.as_integer()
        if count.dtype == jnp.int64:
            return count
        high = (words[..., 1] | words[..., 0] >> 31).astype(count.dtype)
        return count + jax.lax.cond(
            high.any(),
            lambda: jax.pure_callback(_overflowed, high, high, vmap_method="expand_dims"),
            lambda: high,
        )

    def __repr__(self) -> str:
        if not _printing.printable(*jax.tree.leaves(self)):
            return "Moments(...)"
        return f"Moments(count={self.count}, mean={self.mean}, variance={self.variance})"
