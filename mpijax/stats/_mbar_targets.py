"""Reweights the samples of an MBAR fit to a target state, which need not have been sampled.

On a rank without samples, indexing would return constants, and the rank would miss the collectives
of a derivative (see _primitive/anchors.py). Arrays of samples are therefore sliced with ``lax``.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import PyTree, widened
from .._arrays.scaling import exponent_of, scaled
from .._summaries.merging import merge
from .._summaries.records import LogSum
from ..comm import CommLike
from . import _mbar_errors as errors
from ._layout import per_row
from ._mbar_fit import Samples, Solution
from ._mbar_solver import Mixture, matmul, sum_over_ranks, without_infinite_tangents
from ._row_blocks import sum_blocks
from .importance import importance_stats


def _normalised(samples: Samples, energies: Array, comm: CommLike) -> tuple[Array, Array, Array]:
    """Returns the normalised log weights in each target, and the logs of the weights' sums.

    ``energies`` has a last axis of targets. The logs of the sums come in two parts, of which the
    first may be large. For a target without any weight, the first part and all log weights are
    ``-inf``.
    """
    own, log_density = (lax.expand_dims(x, [-1]) for x in (samples.own, samples.log_density))
    log_w = (own - without_infinite_tangents(energies)) - log_density
    log_w = jnp.where(log_w < jnp.inf, log_w, jnp.nan)
    total = merge("mbar", comm, LogSum(log_w, None, tuple(range(samples.own.ndim))))
    # Keep NaN out of a target without weight, because under vmap the NaN would reach the gradients
    # of the other targets.
    is_empty = total.shift == -jnp.inf
    log_sum = jnp.log(jnp.where(is_empty, 1, total.top + total.rest))
    return (log_w - jnp.where(is_empty, 0, total.shift)) - log_sum, total.shift, log_sum


def log_weights(samples: Samples, u_target: Array, comm: CommLike) -> Array:
    return lax.squeeze(_normalised(samples, lax.expand_dims(u_target, [-1]), comm)[0], [-1])


def _term_sums(bins: int, block: Any, mask: Array, mixture: Mixture) -> Any:
    """Returns a block's sums of h² and of Pᵀh, and for chains the series of h."""
    u, state, h, time = block
    h = jnp.where(mask[:, None], h, 0)
    p, _ = mixture.probabilities(mixture.relative(u, state)[0])
    sums = (h**2).sum(0), matmul(p.T, h)
    return (*sums, *errors.grouped(h, state, time, u.shape[1], bins)) if bins else sums


def _variances(
    solution: Solution, u: Array, state: Array, h: Array, comm: CommLike
) -> tuple[Array, Array, Array]:
    """Returns the variance of the estimate that each column of the real terms ``h`` belongs to.

    It also returns the variances that independent samples would give, and whether the chains are
    long enough. _mbar_errors.py defines the terms.
    """
    noise, mixture = solution.noise, solution.mixture
    time, bins = errors.time_bins(*state.shape) if state.ndim == 2 else (None, 0)
    rows = lax.collapse(u, 0, state.ndim), state.ravel(), h.astype(mixture.rest.dtype), time
    local = sum_blocks(functools.partial(_term_sums, bins), rows, mixture)
    squares, b, *in_time = sum_over_ranks(local, comm)
    x, is_unbounded = noise.response(mixture.counts, b)
    variance = independent = squares + (b * x).sum(0)
    is_long = jnp.ones(h.shape[1], bool)
    if noise.visits is not None and noise.series is not None and noise.ess is not None:
        series, means = errors.centred(in_time[0], in_time[1], noise.visits)
        influence = series + matmul(noise.series, x)
        ess = jnp.minimum(errors.series_ess(influence), noise.ess)
        variance = (errors.low_frequencies(influence, ess) ** 2).sum(0)
        is_long = ess >= errors.MIN_SERIES_ESS
        variance = jnp.where(is_long, variance, jnp.maximum(variance, independent))
        # In this unit, the absolute values of a column add up to at most 1.
        unit = lax.rsqrt(jnp.where(squares > 0, squares * mixture.counts.sum(), 1))
        totals = (rows[2].reshape(*state.shape, h.shape[1]) - means[state]).sum(1)
        is_long &= errors.chains_agree(totals * unit, series * unit, ess, mixture.counts, comm)
    return jnp.where(is_unbounded, jnp.inf, variance), independent, is_long


def _is_reliable(ess: Array, variance: Array, independent: Array, is_long: Array) -> Array:
    has_weight = errors.discounted(ess, independent, variance) >= errors.MIN_WEIGHT_ESS
    return (has_weight & is_long & jnp.isfinite(variance)).all()


def free_energy(
    solution: Solution, u: Array, samples: Samples, u_target: Array, comm: CommLike
) -> tuple[Array, Array, Array, Array]:
    """Returns the target's free energy, its error, the weights' ESS, and whether to trust them."""
    pair = [lax.slice_in_dim(u, 0, 1, axis=-1), lax.expand_dims(u_target, [-1])]
    dtype = jnp.promote_types(samples.own.dtype, u_target.dtype)
    pair = [each.astype(dtype) for each in pair]
    log_w, shift, log_sum = _normalised(samples, lax.concatenate(pair, u.ndim - 1), comm)
    mean = (shift[0] - shift[1]) + (log_sum[0] - log_sum[1])
    in_first, in_target = lax.split(jnp.exp(lax.collapse(log_w, 0, u.ndim - 1)), [1, 1], 1)
    squares, is_empty = sum_over_ranks((in_target**2).sum(), comm), shift[1] == -jnp.inf
    ess = jnp.where(is_empty, 0, 1 / jnp.where(is_empty, 1, squares))
    found = _variances(solution, u, samples.state, in_target - in_first, comm)
    reliable = solution.is_sound & _is_reliable(jnp.minimum(ess, solution.ess[0]), *found)
    error = jnp.where(jnp.isinf(mean), jnp.inf, errors.root(found[0][0]))
    return mean, error, ess, reliable


def expectation(
    solution: Solution, u: Array, samples: Samples, values: PyTree, u_target: Array, comm: CommLike
) -> tuple[PyTree, PyTree, Array, Array]:
    """Returns the target's means, their errors, the weights' ESS, and whether to trust them."""
    log_w = log_weights(samples, u_target, comm).ravel()
    values = jax.tree.map(lambda leaf: lax.collapse(widened(leaf), 0, u_target.ndim), values)
    plain = importance_stats(log_w, values, comm=comm)
    leaves, structure = jax.tree.flatten(values)
    # Measure each observable in units of its plain error, so that no square leaves the range.
    units = [exponent_of(error) for error in jax.tree.leaves(plain.error_of_mean)]

    def terms(leaf: Array, mean: Array, unit: Array) -> Array:
        """Returns the columns of h for one leaf. A complex leaf has two for each entry."""
        deviation = jnp.where(per_row(log_w != -jnp.inf, leaf), leaf - mean, 0)
        h = scaled(deviation * per_row(jnp.exp(log_w), leaf), -unit)
        h = jnp.stack([h.real, h.imag], 1) if jnp.iscomplexobj(h) else h
        return h.reshape(len(h), math.prod(h.shape[1:])).astype(log_w.dtype)

    columns = list(map(terms, leaves, jax.tree.leaves(plain.mean), units))
    found = _variances(solution, u, samples.state, lax.concatenate(columns, 1), comm)

    def error(leaf: Array, variance: Array, unit: Array) -> Array:
        variance = variance.reshape(1 + jnp.iscomplexobj(leaf), *leaf.shape[1:]).sum(0)
        return scaled(errors.root(variance).astype(leaf.real.dtype), unit)

    variances = lax.split(found[0], [part.shape[1] for part in columns])
    error_of_mean = jax.tree.unflatten(structure, map(error, leaves, variances, units))
    return plain.mean, error_of_mean, plain.ess, solution.is_sound & _is_reliable(plain.ess, *found)
