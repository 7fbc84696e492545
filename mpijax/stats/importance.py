"""Estimates normalising constants and means by importance sampling, in one collective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, widened
from .._arrays.scaling import exponent_of, scaled
from .._primitive.eager import public
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.samples import as_array, as_mask
from .._summaries.spread import Spread, SpreadResult
from ..comm import CommLike
from . import _printing
from ._layout import as_log_weights, as_rows, per_row


class ImportanceStats(NamedTuple):
    """The result of ``importance_stats``.

    Below, ``w = exp(log_w)`` are the n weights of all ranks, and ``p = w / sum(w)``.

    Attributes:
        log_z: The logarithm of the mean weight, which estimates the log normalising constant.
        log_z_error: The standard error of ``log_z``, ``std(w) / (mean(w) * sqrt(n))``.
        ess: Kish's effective sample size, ``1 / sum(p²)``.
        mean: The self-normalised mean ``sum(p * value)`` of each leaf of ``values``, or None if
            there were no values.
        error_of_mean: The standard error ``sqrt(sum(p² * |value - mean|²))`` of each mean, or None
            if there were no values.
    """

    log_z: Array
    log_z_error: Array
    ess: Array
    mean: PyTree
    error_of_mean: PyTree

    def __repr__(self) -> str:
        def describe(log_z: Any, error: Any, ess: Any) -> str:
            return f"log Z = {_printing.with_error(log_z, error)} [ESS={ess:.0f}]"

        if not _printing.printable(*jax.tree.leaves(self)):
            return _printing.by_field(self)
        text = _printing.each_entry(describe, *self[:3])
        if self.mean is None:
            return text
        means = jax.tree.map(
            lambda *pair: _printing.each_entry(_printing.with_error, *pair), *self[3:]
        )
        return f"{text}, mean = {means}"


def scaled_weights(log_w: Array) -> tuple[Array, Array]:
    """Returns this rank's largest log weight, and the weights divided by the largest weight."""
    shift = jnp.max(jax.lax.stop_gradient(log_w), initial=-jnp.inf)
    return shift, jnp.exp(log_w - jnp.where(shift == -jnp.inf, 0, shift))


def _safe_sqrt(x: Array) -> Array:
    """Returns the square root, with a derivative of zero instead of infinity at zero.

    Equal weights and constant values both lead to an argument of zero.
    """
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@public(sharding=Rows(("log_w", "values", "where"), "where"))
def importance_stats(
    log_w: Array, values: PyTree = None, *, where: Array | None = None, comm: CommLike = None
) -> ImportanceStats:
    """Computes the log mean weight, the effective sample size and weighted means, with errors.

    The log weights may have any magnitude, and all results are differentiable.

    Args:
        log_w: This rank's real log weights, of shape (samples,). A sample with the log weight
            ``-inf`` counts towards the number of samples, but its values are ignored.
        values: A pytree of arrays of shape (samples, ...) to average, or None.
        where: A boolean mask that broadcasts to (samples,). A sample for which it is False does not
            count at all.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        An ``ImportanceStats``, whose means and their errors have the shape (...). All ranks get the
        same result.

    Raises:
        TypeError: If ``log_w`` is complex, or ``where`` is not boolean.
        ValueError: If ``log_w`` is not a vector, or ``values`` lacks a row for each weight.

    Communication:
        Collective: one allreduce of a few moments for each observable.

    Examples:
        On two ranks, as rank 0 sees it. Rank 1's samples have three times the weight of rank 0's:

        >>> log_w = jnp.log(jnp.full(2, 1.0 + 2 * mpijax.rank()))
        >>> result = mpijax.stats.importance_stats(log_w, jnp.full(2, 4.0 * mpijax.rank()))
        >>> round(float(result.mean), 3), round(float(result.ess), 3)
        (3.0, 3.2)
    """
    log_w = as_log_weights(log_w)
    values = jax.tree.map(widened, as_rows(values, len(log_w), "values"))
    mask = as_mask(None if where is None else as_array(where, "where"), log_w.shape)
    if mask is not None:
        log_w = jnp.where(mask, log_w, -jnp.inf)
    shift, w = scaled_weights(log_w)

    def weighted(leaf: Array) -> list[Spread]:
        """Summarises a leaf twice: with the weights w for its mean, and with w² for its error."""
        leaf = jnp.where(per_row(log_w != -jnp.inf, leaf), leaf, 0)
        each = per_row(w, leaf).astype(leaf.real.dtype)
        return [
            Spread(leaf, (0,), each, weight_shift=shift, bounded=True, squared=s)
            for s in (False, True)
        ]

    counted = None if mask is None else mask.astype(w.dtype)
    local = (
        Spread(w, (0,), counted, value_shift=shift, bounded=True),
        jax.tree.map(weighted, values),
    )
    weights, merged = merge("importance_stats", comm, local)

    weightless = weights.mean == 0
    mean_weight = jnp.where(weightless, 1, weights.mean)
    relative_variance = weights.variance / mean_weight**2
    ess = jnp.where(weightless, 0, weights.weight / (1 + relative_variance))
    no_estimate = jnp.where(weights.weight > 0, -jnp.inf, jnp.nan)
    log_z = jnp.where(weightless, no_estimate, weights.value_shift + jnp.log(mean_weight))
    log_z_error = jnp.where(weightless, jnp.nan, _safe_sqrt(relative_variance / weights.weight))

    def mean(leaf: Array, spreads: list[SpreadResult]) -> Array:
        return jnp.where(weightless, jnp.nan, spreads[0].mean).astype(leaf.dtype)

    def error(leaf: Array, spreads: list[SpreadResult]) -> Array:
        """Returns ``sqrt(sum(w² |value - mean|²)) / sum(w)``."""
        gap = spreads[1].mean - spreads[0].mean
        exponent = jnp.maximum(spreads[1].magnitude, exponent_of(gap))
        gap = scaled(gap, -exponent)
        square = spreads[1].variance_in(exponent) + (gap * gap.conj()).real
        return scaled(_safe_sqrt(square / ess.astype(square.dtype)), exponent)

    means, errors = (jax.tree.map(part, values, merged) for part in (mean, error))
    return ImportanceStats(log_z, log_z_error, ess, means, errors)
