"""Fits MBAR to the samples of all ranks: the free energies, their covariance and the overlap."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._ops.gram import local_gram
from .._summaries.merging import merge
from .._summaries.records import Least
from ..comm import CommLike
from . import _mbar_errors as errors
from ._mbar_errors import Noise
from ._mbar_solver import Mixture, matmul, solve, sum_over_ranks
from ._mbar_start import spanning_tree, start
from ._row_blocks import fold, map_blocks, sum_blocks

# Two states overlap well enough if the difference of their free energies has at most this variance.
# About ten independent samples then lie where both states are likely.
_MAX_VARIANCE = 0.1


class Solution(NamedTuple):
    """The part of a fit that is the same on all ranks. ``MBAR`` describes the public fields.

    Attributes:
        mixture: The mixture of the sampled states.
        noise: The noise of the sampled states' free energies.
        is_sound: Whether the sampled states' free energies have reliable errors.
    """

    free_energies: Array
    covariance: Array
    overlap: Array
    counts: Array
    ess: Array
    iterations: Array
    converged: Array
    reliable: Array
    mixture: Mixture
    noise: Noise
    is_sound: Array


class Samples(NamedTuple):
    """The part of a fit that has an entry for each sample, in the shape of ``u[..., 0]``.

    The log of the mixture's unnormalised density is ``log_density - own``. The two stay apart,
    because ``own`` may be large.

    Attributes:
        state: The state that the sample was drawn from.
        own: The sample's energy in that state, less the state's ``Mixture.whole``.
        log_density: The log of the mixture's density, relative to ``exp(-own)``.
    """

    state: Array
    own: Array
    log_density: Array


def _densities(block: tuple[Array, Array], mixture: Mixture) -> tuple[Array, Array]:
    relative, own = mixture.relative(*block)
    return own, mixture.probabilities(relative)[1]


def _costs(block: Any, mask: Array, mixture: Mixture) -> Array:
    """Returns the negated, unnormalised log weight of each of a block's samples in each state."""
    u, state, log_density = block[:3]
    return jnp.where(mask[:, None], mixture.relative(u, state)[0] + log_density[:, None], jnp.inf)


def _weight_sums(bins: int, block: Any, mask: Array, shared: tuple[Mixture, Array]) -> Any:
    """Returns a block's sums of the weights and of their products, and for chains their series."""
    mixture, least = shared
    weights = jnp.exp(least - _costs(block, mask, mixture))
    sums = weights.sum(0), local_gram(weights, False)
    if not bins:
        return sums
    state, time = block[1], block[3]
    visits = (
        jnp.zeros((bins, len(least)), least.dtype).at[time, state].add(mask.astype(least.dtype))
    )
    return *sums, *errors.grouped(weights, state, time, len(least), bins), visits


def _sum_weights(rows: Any, bins: int, mixture: Mixture, comm: CommLike) -> tuple[Array, Any]:
    """Returns the log of each state's largest weight, and the sums of the weights in that unit."""
    constant_rows, constant = lax.stop_gradient((rows, mixture))

    def lower(least: Array, block: Any, mask: Array) -> Array:
        return jnp.minimum(least, _costs(block, mask, constant).min(0))

    least = fold(lower, jnp.full_like(constant.rest, jnp.inf), constant_rows)
    least = merge("mbar", comm, Least(least))
    least = jnp.where(least == jnp.inf, 0, least)
    local = sum_blocks(functools.partial(_weight_sums, bins), rows, (mixture, least))
    return -least, sum_over_ranks(local, comm)


def _chain_totals(
    rows: Any, layout: tuple[int, ...], mixture: Mixture, unit: Array, means: Array
) -> Array:
    """Sums the weights less their states' means along each of this rank's chains."""
    rows, mixture, means = lax.stop_gradient((rows, mixture, means))
    chain = lax.broadcasted_iota(jnp.int32, layout, 0).ravel()

    def add(totals: Array, block: Any, mask: Array) -> Array:
        terms = jnp.exp(-unit - _costs(block, mask, mixture)) - means[block[1]]
        return totals.at[block[3]].add(jnp.where(mask[:, None], terms, 0))

    return fold(add, jnp.zeros((layout[0], len(unit)), unit.dtype), (*rows[:3], chain))


def _from_first(x: Array) -> Array:
    """Subtracts the entry of the first state, along the last axis."""
    # A fused multiply-add could leave a rounding error in the first entry, so set that to zero.
    return (x - x[..., :1]) * (jnp.arange(x.shape[-1]) > 0)


def _covariance(
    gram: Array, counts: Array, series: Array | None, visits: Array | None
) -> tuple[Array, Array, Noise]:
    """Returns the covariance, the variances that independent samples would give, and the noise.

    ``gram`` and ``series`` are the products and the centred time series of the normalised weights.
    """
    noise = Noise(counts[:, None] * gram * counts)
    b = counts[:, None] * _from_first(gram)
    x, is_unbounded = noise.response(counts, b)
    covariance = independent = _from_first(_from_first(gram).T) + matmul(b.T, x)
    if series is not None:
        influence = _from_first(series) + matmul(series * counts, x)
        # One range of frequencies must suit every difference, so the slowest series chooses it.
        ess = errors.series_ess(jnp.hstack([influence, jnp.diff(influence)])).min()
        noise = noise._replace(visits=visits, series=series * counts, ess=ess)
        amplitudes = errors.low_frequencies(influence, ess)
        covariance = matmul(amplitudes.T, amplitudes)
        # A series that is too short misses variance. Do not report less than independence gives.
        is_too_low = (ess < errors.MIN_SERIES_ESS) & (covariance.trace() < independent.trace())
        covariance = jnp.where(is_too_low, independent, covariance)
    covariance = (covariance + covariance.T) / 2
    diagonal = jnp.where(is_unbounded, jnp.inf, errors.root(covariance.diagonal()) ** 2)
    covariance = jnp.where(jnp.eye(len(counts), dtype=bool), diagonal, covariance)
    return covariance, independent.diagonal(), noise


def _are_linked(covariance: Array, is_sampled: Array) -> Array:
    """Returns whether pairs of states that overlap well connect all the sampled states."""
    covariance = lax.stop_gradient(covariance)
    variances = covariance.diagonal() + covariance.diagonal()[:, None] - 2 * covariance
    return spanning_tree(variances, is_sampled, jnp.zeros_like(variances))[1] <= _MAX_VARIANCE


def fit(
    u: Array, state: Array, initial: Array, tol: Array, maxiter: int, comm: CommLike
) -> tuple[Solution, Samples]:
    """Implements ``mbar``, for checked arguments. ``state`` has the shape of ``u[..., 0]``."""
    layout = state.shape
    time, bins = errors.time_bins(*layout) if len(layout) == 2 else (None, 0)
    u, state = lax.collapse(u, 0, len(layout)), state.ravel()
    remark = f"maxiter={maxiter}" + f", draws={layout[-1]}" * bool(bins)
    found = start(u, state, initial, tol, remark, comm)

    # The NaN of invalid samples is a factor, so that it reaches the derivatives too.
    validity = jnp.where(found.is_valid, 1, jnp.nan).astype(initial.dtype)
    counts, whole = found.counts.astype(initial.dtype), jnp.round(found.guess)
    mixture = Mixture(counts, whole, (found.guess - whole) * validity)
    rest, converged, iterations = solve(comm, maxiter, u, state, mixture, tol)
    mixture = mixture._replace(rest=rest * validity)

    own, log_density = map_blocks(_densities, (u, state), mixture)
    rows = u, state, log_density, time
    unit, (totals, gram, *in_time) = _sum_weights(rows, bins, mixture, comm)
    is_empty, is_sampled = totals == 0, counts > 0
    totals = jnp.where(is_empty, 1, totals) * validity
    gram = gram / totals / totals[:, None]
    reweighted = jnp.where(is_empty, jnp.inf, jnp.log(counts.sum() / totals) - unit)
    rest = jnp.where(is_sampled, mixture.rest, reweighted)
    free_energies = (_from_first(whole) + _from_first(rest)) * validity

    series = visits = None
    if bins:
        (series, means), visits = errors.centred(*in_time), in_time[2]
        series /= totals
    covariance, independent, noise = _covariance(gram, counts, series, visits)
    is_empty &= found.is_valid
    covariance = jnp.where(jnp.diag(is_empty | is_empty[0]), jnp.inf, covariance)
    ess = jnp.where(is_empty, 0, 1 / jnp.where(is_empty, 1, gram.diagonal()))
    suffices = errors.discounted(ess, independent, covariance.diagonal()) >= errors.MIN_WEIGHT_ESS
    if noise.ess is not None:
        suffices &= noise.ess >= errors.MIN_SERIES_ESS
        # Shorter chains are unreliable anyway, and their totals could be as large as the energies.
        if series is not None and bins >= errors.MIN_SERIES_ESS:
            by_chain = _chain_totals(rows, layout, mixture, unit, means) / totals
            suffices &= errors.chains_agree(by_chain, series, noise.ess, counts, comm)
    is_sound = converged & _are_linked(covariance, is_sampled) & (suffices | ~is_sampled).all()
    solution = Solution(
        free_energies=free_energies,
        covariance=covariance,
        overlap=gram * counts,
        counts=found.counts,
        ess=ess,
        iterations=iterations,
        converged=converged,
        reliable=is_sound & suffices.all(),
        mixture=mixture,
        noise=noise,
        is_sound=is_sound,
    )
    return solution, Samples(*(x.reshape(layout) for x in (state, own, log_density)))
