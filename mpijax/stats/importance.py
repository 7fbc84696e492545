"""Importance sampling, in one collective."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, widened
from .._arrays.scaling import exponent_of, scaled
from .._primitive.eager import public
from .._summaries.merging import merge
from .._summaries.samples import as_array, as_mask
from .._summaries.spread import Spread, SpreadResult
from ..comm import CommLike
from . import _printing
from ._layout import as_log_weights, as_rows, per_row


class ImportanceStats(NamedTuple):
    """The result of ``importance_stats``. Without values, the last two fields are None."""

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
    """This rank's largest log weight, and the weights in units of that."""
    shift = jnp.max(jax.lax.stop_gradient(log_w), initial=-jnp.inf)
    return shift, jnp.exp(log_w - jnp.where(shift == -jnp.inf, 0, shift))


def _sqrt(x: Array) -> Array:
    """With a slope of zero at zero, which equal weights and constant values reach."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@public()
def importance_stats(
    log_w: Array, values: PyTree = None, *, where: Array | None = None, comm: CommLike = None
) -> ImportanceStats:
    """The log mean weight, Kish's effective sample size, and self-normalised means, with errors.

    ``log_w`` is (samples,) and ``values`` a pytree of (samples, ...). Samples that ``where`` masks
    leave the count; weights of ``-inf`` stay in it. The values of both are ignored.
    """
    log_w = as_log_weights(log_w)
    values = jax.tree.map(widened, as_rows(values, len(log_w), "values"))
    mask = as_mask(None if where is None else as_array(where, "where"), log_w.shape)
    if mask is not None:
        log_w = jnp.where(mask, log_w, -jnp.inf)
    shift, w = scaled_weights(log_w)

    def weighted(leaf: Array) -> list[Spread]:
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
    level = jnp.where(weightless, 1, weights.mean)
    relative_variance = weights.variance / level**2
    ess = jnp.where(weightless, 0, weights.weight / (1 + relative_variance))
    no_estimate = jnp.where(weights.weight > 0, -jnp.inf, jnp.nan)
    log_z = jnp.where(weightless, no_estimate, weights.value_shift + jnp.log(level))
    log_z_error = jnp.where(weightless, jnp.nan, _sqrt(relative_variance / weights.weight))

    def mean(leaf: Array, spreads: list[SpreadResult]) -> Array:
        return jnp.where(weightless, jnp.nan, spreads[0].mean).astype(leaf.dtype)

    def error(leaf: Array, spreads: list[SpreadResult]) -> Array:
        """The root of sum(w² |value - mean|²) / sum(w)²."""
        gap = spreads[1].mean - spreads[0].mean
        exponent = jnp.maximum(spreads[1].magnitude, exponent_of(gap))
        gap = scaled(gap, -exponent)
        square = spreads[1].variance_in(exponent) + (gap * gap.conj()).real
        return scaled(_sqrt(square / ess.astype(square.dtype)), exponent)

    means, errors = (jax.tree.map(part, values, merged) for part in (mean, error))
    return ImportanceStats(log_z, log_z_error, ess, means, errors)
