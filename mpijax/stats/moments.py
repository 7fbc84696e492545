"""Accumulates the mean and variance of samples that arrive in batches."""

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
from .._summaries.merging import local_result, merge
from .._summaries.records import Count
from .._summaries.samples import as_array
from .._summaries.spread import Spread, SpreadResult
from ..comm import CommLike
from . import _printing
from ._layout import as_rows, per_row


class _Compensated(NamedTuple):
    """A compensated sum: its rounded ``value``, and the rounding error ``lost`` so far.

    Without compensation, a float32 sum stops growing after enough updates.
    """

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
    """The total weight, mean and variance (with ddof 0) of one leaf's samples so far."""

    weight: _Compensated
    mean: _Compensated
    variance: _Compensated

    @staticmethod
    def of(spread: SpreadResult) -> "_Running":
        fields = spread.weight, spread.mean, spread.variance
        return _Running(*(_Compensated(field, jnp.zeros_like(field)) for field in fields))

    @jax.jit
    def merge(self, other: "_Running") -> "_Running":
        """Returns the moments of both sets of samples together."""
        if self.mean.value.shape != other.mean.value.shape:
            raise ValueError(
                f"mpijax: these moments are of samples of shape {self.mean.value.shape}, not "
                f"{other.mean.value.shape}. The layout is (samples, ...); pass a single sample "
                "as x[None]."
            )
        # Update the mean that has more weight. Starting from the lighter mean, which may be far
        # larger, could round the heavier mean away.
        swap = abs(other.weight.value) > abs(self.weight.value)
        heavy, light = (
            jax.tree.map(lambda a, b: jnp.where(swap, b, a), *pair)
            for pair in ((self, other), (other, self))
        )
        weight = heavy.weight.plus(light.weight.value).plus(light.weight.lost)
        total = jnp.where(weight.value == 0, 1, weight.value)
        exponent = exponent_of(total)

        def share(part: _Running, of: Array) -> Array:
            """Returns ``of`` times the fraction of the total weight that ``part`` holds."""
            return weighted(of, part.weight.value, exponent) / scaled(total, -exponent).astype(
                of.dtype
            )

        def mixed(start: _Compensated, end: _Compensated, more: Any = 0) -> _Compensated:
            """Returns the weighted mean of ``start`` (heavy) and ``end`` (light), plus ``more``."""
            stepped = start.plus(share(light, end.minus(start)) + more)
            weighted_mean = share(heavy, start.value) + share(light, end.value) + more
            # The difference in `stepped` is not finite for infinite or huge values. Use the plain
            # weighted mean then.
            value = jnp.where(jnp.isfinite(stepped.value), stepped.value, weighted_mean)
            return stepped._replace(value=value)

        gap = light.mean.minus(heavy.mean)
        between = (share(light, gap) * share(heavy, gap).conj()).real
        variance = mixed(heavy.variance, light.variance, between)
        return _Running(weight, mixed(heavy.mean, light.mean), variance)

    @strict_modes_off()
    def nan_if_empty(self, field: _Compensated) -> Array:
        return jnp.where(self.weight.value == 0, jnp.nan, field.value)

    def summary(self) -> Spread:
        """Returns a summary that treats these moments as one sample with a variance of its own."""
        weight, mean, variance = (field.value[None] for field in self)
        return Spread(mean, (0,), weight, within=variance)


@jax.jit
def _moments_of_batch(x: Array, weights: Array | None) -> _Running:
    each = None if weights is None else per_row(weights, x).astype(x.real.dtype)
    return _Running.of(local_result(Spread(x, (0,), each)))


def _map_running(function: Any, *trees: PyTree) -> PyTree:
    return jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, _Running))


def _raise_if_overflowed(high_bits: Any) -> np.ndarray:
    if np.any(high_bits):
        raise OverflowError(
            "mpijax: Moments.count is past 2**31 and does not fit in int32; read it outside jit, "
            "or enable jax_enable_x64"
        )
    return np.zeros_like(high_bits)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Moments:
    """The running count, mean and variance of samples.

    Create it with ``Moments.of``. It is immutable, so its methods return new objects. It is a
    pytree, so it can be the carry of a ``scan``. Only ``allreduce`` communicates: until then, each
    rank's object describes that rank's samples. The sums are compensated, so they stay accurate
    over many updates in float32.

    Attributes:
        count: The number of samples.
        mean: The weighted mean of each leaf.
        variance: The weighted variance of each leaf, with ddof 0.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([0.0, 2.0]) + mpijax.rank()
        >>> moments = mpijax.stats.Moments.of(x).update(x + 4)
        >>> float(moments.mean)
        3.0
        >>> total = moments.allreduce()
        >>> int(total.count), float(total.mean), float(total.variance)
        (8, 3.5, 5.25)
    """

    _count: Count
    _running: PyTree

    @staticmethod
    @strict_modes_off()
    def of(x: PyTree, weights: Array | None = None) -> "Moments":
        """Computes the moments of a first batch of samples.

        Args:
            x: An array of shape (samples, ...), or a pytree of such arrays. A scalar is one sample.
                Pass ``x[:0]`` to start without samples.
            weights: Real weights of shape (samples,). By default each weight is 1.

        Returns:
            The moments of the batch.

        Raises:
            TypeError: If the weights are complex.
            ValueError: If the weights are not a vector, or the numbers of samples differ.

        Communication:
            None.
        """
        x = jax.tree.map(lambda leaf: jnp.atleast_1d(widened(leaf)), as_arrays(x))
        weights = None if weights is None else jnp.atleast_1d(as_array(weights, "weights"))
        if weights is not None and jnp.iscomplexobj(weights):
            raise TypeError("mpijax: weights must be real")
        if weights is not None and weights.ndim != 1:
            raise ValueError(f"mpijax: weights has shape {weights.shape}, but must be (samples,)")
        rows = len(jax.tree.leaves(x)[0] if weights is None else weights)
        running = jax.tree.map(lambda leaf: _moments_of_batch(leaf, weights), as_rows(x, rows, "x"))
        return Moments(Count.of((rows,), (0,), None), running)

    def update(self, x: PyTree, weights: Array | None = None) -> "Moments":
        """Adds a batch of samples.

        Args:
            x: The samples, as for ``of``. Each sample has the same shape as the earlier samples.
            weights: Real weights of shape (samples,). By default each weight is 1.

        Returns:
            The moments of the earlier samples and the batch together.

        Communication:
            None.
        """
        return self.merge(Moments.of(x, weights))

    @strict_modes_off()
    def merge(self, other: "Moments") -> "Moments":
        """Combines these moments with those of other samples.

        Args:
            other: The moments of samples with the same pytree structure and shapes.

        Returns:
            The moments of both sets of samples together.

        Raises:
            ValueError: If the samples have different shapes.

        Communication:
            None.
        """
        return Moments(
            self._count.plus(other._count),
            _map_running(_Running.merge, self._running, other._running),
        )

    @public()
    def allreduce(self, *, comm: CommLike = None) -> "Moments":
        """Combines the moments of all ranks.

        Args:
            comm: The communicator. The default is the world.

        Returns:
            The moments of the samples of all ranks. All ranks get the same result.

        Communication:
            Collective: one allreduce of the count, and of a few numbers for each observable.
        """
        local = self._count, _map_running(_Running.summary, self._running)
        count, merged = merge("Moments.allreduce", comm, local)
        return Moments(count, _map_running(lambda _, m: _Running.of(m), self._running, merged))

    @property
    def mean(self) -> PyTree:
        """The weighted mean of each leaf, which is NaN while the total weight is zero."""
        return _map_running(lambda r: r.nan_if_empty(r.mean), self._running)

    @property
    def variance(self) -> PyTree:
        """The weighted variance of each leaf with ddof 0, or NaN while the total weight is zero."""
        return _map_running(lambda r: r.nan_if_empty(r.variance), self._running)

    @property
    def count(self) -> Any:
        """The exact number of samples, whatever their weights.

        Under ``jit`` without ``jax_enable_x64``, a count of 2³¹ or more raises an error.
        """
        words = self._count.words
        if not isinstance(words, jax.core.Tracer):
            return np.asarray(words, np.int64) @ np.array([1, 2**32])
        count = self._count.as_integer()
        if count.dtype == jnp.int64:
            return count
        # An int32 cannot hold a count that has any of these bits set. Adding the result of the
        # `cond`, which is zero, keeps the check from being removed as dead code.
        high = (words[..., 1] | words[..., 0] >> 31).astype(count.dtype)
        return count + jax.lax.cond(
            high.any(),
            lambda: jax.pure_callback(_raise_if_overflowed, high, high, vmap_method="expand_dims"),
            lambda: high,
        )

    def __repr__(self) -> str:
        if not _printing.printable(*jax.tree.leaves(self)):
            return "Moments(...)"
        return f"Moments(count={self.count}, mean={self.mean}, variance={self.variance})"
