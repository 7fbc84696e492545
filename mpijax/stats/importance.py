"""Estimates normalising constants and means by importance sampling."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays.leaves import PyTree, as_arrays, widened
from .._arrays.scaling import exponent_of, scaled, times
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._spmd.global_arrays import Call
from .._spmd.splits import Rows
from .._summaries.merging import merge
from .._summaries.samples import as_array, as_mask
from .._summaries.spread import SpreadResult
from ..comm import CommLike
from . import _printing
from ._correlation_time import Variance
from ._layout import as_chain_weights, as_log_weights, as_rows
from ._weights import Weights, kish_ess, linearised, relative_variance, without_weightless
from .chains import MIN_RELIABLE_ESS, ChainStats, discounted_ess, unweighted_stats


class ImportanceStats(NamedTuple):
    """The result of ``importance_stats``.

    Below, ``w = exp(log_w)`` are the n weights of all ranks, and ``p = w / sum(w)``. The formulas
    are for independent samples. For Markov chains, the errors also count the autocorrelation, and
    ``ess`` is divided by the longest autocorrelation time of the weights and the weighted values.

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

    @property
    @strict_modes_off()
    def reliable(self) -> Array:
        """Whether there are enough data to trust the error bars.

        That takes an ``ess`` of 100, or up to 1,000 if the weights are uneven.
        """
        evenness = 1 - self.ess * self.log_z_error**2  # For independent samples, this is ess / n.
        return discounted_ess(self.ess, evenness) >= MIN_RELIABLE_ESS

    def __repr__(self) -> str:
        def describe(log_z: Any, error: Any, ess: Any, reliable: Any) -> str:
            estimate = _printing.with_error(log_z, error)
            return f"log Z = {estimate} [ESS={ess:.0f}]{_printing.unless_reliable(reliable)}"

        if not _printing.printable(*jax.tree.leaves(self)):
            return _printing.by_field(self)
        text = _printing.each_entry(describe, *self[:3], self.reliable)
        return text if self.mean is None else f"{text}, mean = {_printing.with_errors(*self[3:])}"


def _error_of_mean(plain: SpreadResult, squared: SpreadResult, ess: Array) -> Array:
    """Returns ``sqrt(sum(w² |value - mean|²)) / sum(w)``, the error for independent samples.

    ``plain`` has been merged with the weights w, and ``squared`` with their squares.
    """
    gap = squared.mean - plain.mean
    exponent = jnp.maximum(squared.magnitude, exponent_of(gap))
    gap = scaled(gap, -exponent)
    square = squared.variance_in(exponent) + (gap * gap.conj()).real
    return Variance(square, exponent).root(1 / ess)


def _with_errors_of_chains(
    result: ImportanceStats, weights: Weights, total: SpreadResult, values: PyTree, comm: CommLike
) -> ImportanceStats:
    """Replaces the errors and the ESS of independent samples by those of Markov chains."""
    relative = weights.relative(total)
    series = (
        relative - (1 if weights.mask is None else weights.mask.astype(relative.dtype)),
        jax.tree.map(lambda leaf, mean: linearised(leaf, mean, relative), values, result.mean),
    )
    stats = unweighted_stats("importance_stats", "", series, None, comm, relative)

    def error(leaf: Array, each: ChainStats) -> Array:
        # The masked draws are zeros in the series, so they dilute its mean.
        return times(each.error_of_mean, each.count.astype(total.weight.dtype) / total.weight)

    each = jax.tree.leaves(stats, is_leaf=lambda node: isinstance(node, ChainStats))
    tau = jnp.stack([jnp.max(s.tau, initial=1).astype(relative.dtype) for s in each]).max()
    log_z_error, errors = jax.tree.map(error, series, stats)
    ess = jnp.where(result.ess == 0, 0, result.ess / tau)
    return result._replace(log_z_error=log_z_error, ess=ess, error_of_mean=errors)


@dataclasses.dataclass(frozen=True)
class _SamplesOrChains(Rows):
    """Pads independent samples, but not chains, whose number enters their error."""

    def apply(self, call: Call) -> Any:
        shape, where = jnp.shape(call.arguments["log_w"]), call.arguments.get("where")
        if len(shape) != 2:
            return super().apply(call)
        if where is not None:
            mask = as_mask(as_array(where, "where"), shape)
            call = dataclasses.replace(call, arguments=call.arguments | {"where": mask})
        return Rows(self.samples).apply(call)


@public(sharding=_SamplesOrChains(("log_w", "values", "where"), "where"))
def importance_stats(
    log_w: Array, values: PyTree = None, *, where: Array | None = None, comm: CommLike = None
) -> ImportanceStats:
    """Computes the log mean weight, the effective sample size and weighted means, with errors.

    **One-dimensional weights mean independent samples.** Pass the draws of Markov chains with the
    shape (chains, draws), because flattening them makes the errors several times too small. The log
    weights may have any magnitude, and all results are differentiable.

    Args:
        log_w: This rank's real log weights, of shape (samples,) for independent samples, or
            (chains, draws) for Markov chains. A sample with the log weight ``-inf`` counts towards
            the number of samples, but its values are ignored.
        values: A pytree of arrays to average, whose shapes begin with that of ``log_w``, or None.
        where: A boolean mask that broadcasts to the shape of ``log_w``. A sample for which it is
            False does not count at all.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        An ``ImportanceStats``, whose means and their errors have the remaining axes of ``values``.
        All ranks get the same result.

    Raises:
        TypeError: If ``log_w`` is complex, or ``where`` is not boolean.
        ValueError: If ``log_w`` has another shape, or ``values`` lacks an entry for each weight.

    Communication:
        Collective: one allreduce of a few moments for each observable. Markov chains add the
        allreduce of ``chain_stats``.

    Examples:
        On two ranks, as rank 0 sees it. Rank 1's samples have three times the weight of rank 0's:

        >>> log_w = jnp.log(jnp.full(2, 1.0 + 2 * mpijax.rank()))
        >>> result = mpijax.stats.importance_stats(log_w, jnp.full(2, 4.0 * mpijax.rank()))
        >>> round(float(result.mean), 3), round(float(result.ess), 3)
        (3.0, 3.2)
    """
    log_w = as_array(log_w, "log_w")
    if log_w.ndim == 2:
        values = jax.tree.map(widened, as_arrays(values, "values"))
        log_w = as_chain_weights(log_w, values, "log_w", "values")
        if log_w.shape[1] == 0:
            raise ValueError(f"mpijax: log_w has shape {log_w.shape}, but needs at least one draw")
    else:
        log_w = as_log_weights(log_w, "(samples,) or (chains, draws)")
        values = jax.tree.map(widened, as_rows(values, len(log_w), "values"))
    mask = as_mask(None if where is None else as_array(where, "where"), log_w.shape)
    if mask is not None:
        log_w = jnp.where(mask, log_w, -jnp.inf)
    values, weights = without_weightless(values, log_w), Weights.of(log_w, mask)
    summaries = jax.tree.map(lambda x: [weights.summary_of(x, s) for s in (False, True)], values)
    remark = f"draws={log_w.shape[1]}" if log_w.ndim == 2 else ""
    total, merged = merge("importance_stats", comm, (weights.summary(), summaries), remark)

    weightless, ess = total.mean == 0, kish_ess(total)
    log_mean = total.value_shift + jnp.log(jnp.where(weightless, 1, total.mean))
    log_z = jnp.where(weightless, jnp.where(total.weight > 0, -jnp.inf, jnp.nan), log_mean)
    log_z_error = Variance(relative_variance(total), jnp.int32(0)).root(1 / total.weight)

    def mean(leaf: Array, spreads: list[SpreadResult]) -> Array:
        return jnp.where(weightless, jnp.nan, spreads[0].mean).astype(leaf.dtype)

    def error(leaf: Array, spreads: list[SpreadResult]) -> Array:
        return _error_of_mean(spreads[0], spreads[1], ess).astype(leaf.real.dtype)

    means, errors = (jax.tree.map(part, values, merged) for part in (mean, error))
    result = ImportanceStats(log_z, jnp.where(weightless, jnp.nan, log_z_error), ess, means, errors)
    if log_w.ndim == 1:
        return result
    return _with_errors_of_chains(result, weights, total, values, comm)
