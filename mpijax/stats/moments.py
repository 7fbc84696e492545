"""A running mean and variance."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, widened
from .._primitive.eager import public
from .._summaries.merging import merge
from .._summaries.records import Count, Spread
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
        return _Compensated(value, (self.value - (value - absorbed)) + (term - absorbed))

    def minus(self, other: "_Compensated") -> Array:
        return (self.value - other.value) + (self.lost - other.lost)


class _Running(NamedTuple):
    weight: _Compensated
    mean: _Compensated
    variance: _Compensated

    @staticmethod
    def of(weight: Array, mean: Array, variance: Array) -> "_Running":
        fields = jnp.broadcast_to(weight, mean.shape), mean, variance
        return _Running(*(_Compensated(field, jnp.zeros_like(field)) for field in fields))

    def merge(self, other: "_Running") -> "_Running":
        if self.mean.value.shape != other.mean.value.shape:
            raise ValueError(
                f"mpijax: these moments are of samples of shape {self.mean.value.shape}, not "
                f"{other.mean.value.shape}. The layout is (samples, ...); pass one as x[None]."
            )
        weight = self.weight.plus(other.weight.value).plus(other.weight.lost)
        total = jnp.where(weight.value == 0, 1, weight.value)
        share, gap = other.weight.value / total, other.mean.minus(self.mean)
        between = self.weight.value / total * (gap * gap.conj()).real
        variance = self.variance.plus(share * (other.variance.minus(self.variance) + between))
        return _Running(weight, self.mean.plus(share * gap), variance)

    def summary(self) -> Spread:
        weight, mean, variance = (field.value[None] for field in self)
        return Spread(mean, (0,), weight, within=variance)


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
    def of(x: PyTree, weights: Array | None = None) -> "Moments":
        """Of a pytree of shape (samples, ...), with weights of shape (samples,).

        A scalar is one sample, and ``Moments.of(x[:0])`` is an empty start.
        """
        x = jax.tree.map(lambda leaf: jnp.atleast_1d(widened(leaf)), as_arrays(x))
        weights = None if weights is None else jnp.atleast_1d(weights)
        if weights is not None and weights.ndim != 1:
            raise ValueError(f"mpijax: weights has shape {weights.shape}, but must be (samples,)")
        rows = len(jax.tree.leaves(x)[0] if weights is None else weights)

        def running(leaf: Array) -> _Running:
            each = None if weights is None else per_row(weights, leaf).astype(leaf.real.dtype)
            return _Running.of(*Spread(leaf, (0,), each).local())

        return Moments(Count.of((rows,), (0,), None), jax.tree.map(running, as_rows(x, rows, "x")))

    def update(self, x: PyTree, weights: Array | None = None) -> "Moments":
        """With more samples, given as for ``of``."""
        return self.merge(Moments.of(x, weights))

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
        return Moments(
            count,
            _each(lambda _, m: _Running.of(m.weight, m.mean, m.variance), self._running, merged),
        )

    @property
    def mean(self) -> PyTree:
        """NaN while there are no samples."""
        return _each(lambda r: jnp.where(r.weight.value == 0, jnp.nan, r.mean.value), self._running)

    @property
    def variance(self) -> PyTree:
        """With ddof 0."""
        return _each(
            lambda r: jnp.where(r.weight.value == 0, jnp.nan, r.variance.value), self._running
        )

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
