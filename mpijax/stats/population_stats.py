"""Computes the estimates of a population, with errors from its genealogy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree
from .._arrays.scaling import scaled, times
from .._ops.reduce import CountErrors
from .._spmd.axes import AnyComm
from .._summaries.merging import merge
from .._summaries.records import BoundedCount, Largest, Total
from .._summaries.spread import SpreadResult
from . import _printing
from ._genealogy import Generation, family_sums
from ._layout import per_row
from ._particle_weights import NO_PARTICLES, WeightTotals, batched_with, without_offset
from ._weights import Weights, without_weightless


class PopulationStats(NamedTuple):
    """The result of ``Population.stats``.

    Below, ``p`` are the weights of the particles of all ranks, normalised to add up to 1. A family
    is the set of particles that have the same ancestor.

    Attributes:
        log_z: The estimate of the log normalising constant, relative to that of the distribution
            that the first particles were drawn from.
        log_z_error: The standard error of ``log_z``.
        ess: Kish's effective sample size, ``1 / sum(p²)``.
        mean: The weighted mean ``sum(p * value)`` of each leaf of ``values``, or None if there were
            no values.
        error_of_mean: The standard error of each mean, or None if there were no values. Its square
            is the sum over the families of ``|sum(p * (value - mean))|²``.
        ancestors: The number of first particles that still have descendants.
        effective_ancestors: Kish's effective sample size of the families' total weights.
        reliable: False if the errors are not to be trusted: if there are fewer than 30 effective
            ancestors, or too few for how unequal the families' weights are, or if an error is not
            finite.
    """

    log_z: Array
    log_z_error: Array
    ess: Array
    mean: PyTree
    error_of_mean: PyTree
    ancestors: Array
    effective_ancestors: Array
    reliable: Array

    def __repr__(self) -> str:
        def describe(log_z: Any, error: Any, ess: Any, ancestors: Any) -> str:
            estimate = _printing.with_error(log_z, error)
            return f"log Z = {estimate} [ESS={ess:.0f}, ancestors={ancestors}]"

        if not _printing.printable(*jax.tree.leaves(self)):
            return _printing.by_field(self)
        text = _printing.each_entry(describe, *self[:3], self.ancestors)
        if self.mean is not None:
            text += f", mean = {_printing.with_errors(*self[3:5])}"
        return text + _printing.unless_reliable(jax.device_get(self.reliable))


def _sums_over_families(weights: Array, is_first: Array) -> Array:
    """Returns this rank's sums of √w, w log w, w² and w⁴, where w is the weight of a family."""
    w = jnp.where(is_first, weights, 0)
    terms = jnp.sqrt(w), w * jnp.log(jnp.where(w == 0, 1, w)), w**2, w**4
    return jnp.stack([term.sum() for term in terms])


def _effective_ancestors(sums: Array, count: Array) -> tuple[Array, Array]:
    """Returns the effective number of ancestors, and whether there are enough for error bars.

    ``sums`` are the ``_sums_over_families`` of all ranks, for weights that add up to ``count``. The
    limits are about where the simulated coverage of two standard errors falls to 92 %.
    """
    roots, logs, squares, fourth_powers = sums
    effective = count * (count / squares)
    # If the families' weights have a long tail, a run that has missed the tail has small errors and
    # a large ESS. So judge the tail by two effective sizes that depend mostly on the bulk, those of
    # Rényi's entropies of order 1/2 and 1. For n log-normal weights they are n exp(-σ²/4) and
    # n exp(-σ²/2). From them follows n exp(-3σ²), the effective size for the third moment.
    of_order_half, perplexity = roots * (roots / count), count * jnp.exp(-logs / count)
    for_third_moment = perplexity * (perplexity / of_order_half) ** 10
    # Many tiny weights would pass for a long tail too. There is none if the sum of squares has many
    # degrees of freedom, by Satterthwaite's formula.
    freedom = squares * (squares / fourth_powers)
    return effective, (effective >= 30) & ((for_third_moment >= 10) | (freedom >= 80))


def population_stats(generation: Generation, values: PyTree, comm: AnyComm) -> PopulationStats:
    """Implements ``Population.stats``, for floating-point ``values``."""
    name, (leaves, structure) = "Population.stats", jax.tree.flatten(values)
    _, log_w, lost, ancestors, history = generation
    offset, log_w = without_offset(name, generation, log_w, lost, comm)
    leaves, sources = without_weightless(leaves, log_w), (generation, values)
    # All rows hold the same earlier log Z, so the maximum finds it even if some ranks have no rows.
    earlier = Largest(jnp.max(history.log_z, initial=-jnp.inf))
    local = WeightTotals.summary(log_w), list(map(Weights.of(log_w).summary_of, leaves)), earlier
    summaries = batched_with(sources, local), BoundedCount.of(len(log_w))
    (merged, spreads, earlier_log_z), count = merge(
        name, comm, summaries, count_errors=CountErrors(if_none=NO_PARTICLES)
    )
    weights, count = WeightTotals.unpack(merged), count.astype(log_w.dtype)
    relative = weights.relative(log_w, count)

    def deviations(leaf: Array, spread: SpreadResult) -> Array:
        """Scales the weighted deviations by a power of two, so that their squares stay in range."""
        return scaled(times(leaf - spread.mean, per_row(relative, leaf)), -spread.magnitude)

    terms = relative - 1, relative, list(map(deviations, leaves, spreads))
    terms = batched_with(sources, lax.stop_gradient(terms))
    (gains, family_weights, family_deviations), is_first = family_sums(ancestors, terms, comm)

    def sum_of_squares(sums: Array) -> Array:
        return jnp.where(per_row(is_first, sums), (sums * sums.conj()).real, 0).sum(0)

    parts = (
        history.extended(gains, is_first).squares.sum(),
        is_first.sum(),
        _sums_over_families(family_weights, is_first),
        list(map(sum_of_squares, family_deviations)),
    )
    totals = jax.tree.map(Total, batched_with(sources, parts))
    gain_squares, families, sums, squares = merge(name, comm, totals)

    def error(squares: Array, spread: SpreadResult) -> Array:
        root = jnp.sqrt(squares) / count.astype(squares.dtype)
        return scaled(root, spread.magnitude)

    means = [jnp.where(weights.total > 0, spread.mean, jnp.nan) for spread in spreads]
    errors = list(map(error, squares, spreads))
    # Rounding can leave a sum of squares slightly negative, because it is kept as differences.
    log_z_error = jnp.sqrt(jnp.maximum(gain_squares, 0)) / count
    effective, are_enough = _effective_ancestors(sums, count)
    dtypes = [leaf.dtype for leaf in jax.tree.leaves(values)]
    means = [mean.astype(dtype) for mean, dtype in zip(means, dtypes, strict=True)]
    errors = [e.astype(jnp.finfo(dtype).dtype) for e, dtype in zip(errors, dtypes, strict=True)]
    are_finite = jnp.stack([jnp.isfinite(each).all() for each in (log_z_error, *errors)])
    return PopulationStats(
        log_z=(earlier_log_z + offset) + weights.log_mean(count),
        log_z_error=log_z_error,
        ess=weights.ess,
        mean=jax.tree.unflatten(structure, means),
        error_of_mean=jax.tree.unflatten(structure, errors),
        ancestors=families,
        effective_ancestors=effective,
        reliable=are_enough & are_finite.all(),
    )
