"""Checks the samples of MBAR, and finds a first guess of the free energies, in one collective.

The work from state j to state k is ``u[n, k] - u[n, j]`` for a sample n of state j. Offsets of the
samples cancel in it. The difference of two free energies lies between the mean forward work and the
negated mean reverse work (the Gibbs-Bogoliubov bounds). The guess is the middle of those bounds,
added up along the pairs of states whose bounds are closest.

A few huge or infinite energies make the means useless. The least works then take their place: the
densities of the forward work and of the negated reverse work cross at the difference of the free
energies (Crooks, 1999), so that difference is never far outside the interval between their ends.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import widened
from .._spmd import loops
from .._summaries.merging import merge
from .._summaries.records import Least, Total
from ..comm import CommLike
from ._row_blocks import fold

# The solution may lie outside the interval of the least works by about the logarithm of the number
# of samples. Bounds that are further apart than this say less than that interval does.
_MARGIN = 20.0


class Start(NamedTuple):
    """What the solver needs to know about the samples of all ranks.

    Attributes:
        counts: The number of samples of each state.
        guess: A finite guess of the free energies.
        is_valid: Whether there are samples, and all of them are possible.
    """

    counts: Array
    guess: Array
    is_valid: Array


def own_entries(block: Array, state: Array) -> Array:
    """Returns each row's entry for the state that the row was drawn from."""
    return jnp.take_along_axis(block, state[:, None], 1, mode="clip")[:, 0]


def spanning_tree(costs: Array, members: Array, differences: Array) -> tuple[Array, Array]:
    """Joins the states that ``members`` selects by a minimum spanning tree, by Prim's algorithm.

    Returns the sum of ``differences`` along the path from the first member to each member, and the
    largest cost in the tree.
    """
    largest = jnp.finfo(costs.dtype).max
    costs = jnp.where(costs < largest, costs, largest)

    def attach(_: Any, carry: Any) -> Any:
        waiting, nearest, sums, worst = carry
        new = jnp.argmin(jnp.where(waiting, nearest, jnp.inf))
        worst = jnp.where(waiting[new], jnp.maximum(worst, nearest[new]), worst)
        waiting &= jnp.arange(len(costs)) != new
        is_nearer = waiting & (costs[new] < nearest)
        sums = jnp.where(is_nearer, sums[new] + differences[new], sums)
        return waiting, jnp.where(is_nearer, costs[new], nearest), sums, worst

    root = jnp.argmax(members)
    first = members & (jnp.arange(len(costs)) != root), costs[root], differences[root]
    return loops.fori_loop(1, len(costs), attach, (*first, jnp.zeros((), costs.dtype)))[2:]


def _survey(carry: Any, block: tuple[Array, Array], mask: Array) -> Any:
    """Adds a block to the counts, the total and the least works, and the flag of bad samples."""
    (counts, total, least, is_invalid), u, state = carry, widened(block[0]), block[1]
    own = own_entries(u, state)
    work = u - own[:, None]
    is_possible = (state >= 0) & (state < len(counts)) & (own < jnp.inf) & (u > -jnp.inf).all(1)
    return (
        counts.at[state].add(mask.astype(counts.dtype)),
        total.at[state].add(jnp.where(mask[:, None], work, 0)),
        least.at[state].min(jnp.where(mask[:, None], work, jnp.inf)),
        is_invalid | (mask & ~is_possible).any(),
    )


def _interval(work: Array) -> tuple[Array, Array]:
    """Returns the middle and the width of the interval from the negated reverse work to ``work``.

    If one end is not finite, the other end serves as the middle.
    """
    has_ends = jnp.isfinite(work) & jnp.isfinite(work.T)
    work = jnp.where(jnp.isfinite(work), work, 0)
    middle = jnp.where(has_ends, work / 2 - work.T / 2, work - work.T)
    return middle, jnp.where(has_ends, abs(work + work.T), jnp.inf)


def _guess(mean: Array, least: Array, is_sampled: Array, initial: Array) -> Array:
    """Returns the guess of the free energies, given the mean and the least work of each pair."""
    (by_means, gap), (by_least, width) = _interval(mean), _interval(least)
    has_bounds = gap < _MARGIN
    costs = jnp.where(has_bounds, gap, _MARGIN + width)
    is_given = jnp.isfinite(initial)
    initial = jnp.where(is_given, initial, 0)
    differences = jnp.where(has_bounds, by_means, by_least)
    differences = jnp.where(is_given & is_given[:, None], initial - initial[:, None], differences)
    # Follow a guess only as far as the samples allow, so that a bad one does little harm.
    leeway = width / 2 + _MARGIN
    differences = jnp.clip(differences, by_least - leeway, by_least + leeway)
    guess = spanning_tree(costs, is_sampled, differences)[0]
    unsampled = jnp.min(jnp.where(is_sampled[:, None], guess[:, None] + least, jnp.inf), 0)
    guess = jnp.where(is_sampled, guess, unsampled)
    return jnp.where(jnp.isfinite(guess), guess, 0)


def start(u: Array, state: Array, initial: Array, tol: Array, remark: str, comm: CommLike) -> Start:
    """Surveys the samples of all ranks. ``initial`` is not finite where the user has no guess.

    The ranks compare ``tol`` and ``remark``. They take the minimum of their ``initial``, because
    they must all solve from the same point.
    """
    u, initial = lax.stop_gradient((u, initial))
    states = u.shape[1]
    zeros = jnp.zeros((states, states), initial.dtype)
    nothing = jnp.zeros(states, int), zeros, zeros + jnp.inf, False
    counts, total, least, is_invalid = fold(_survey, nothing, (u, state))
    local = Total(counts), Total(total), Least(least), Total(is_invalid.astype(int)), Least(initial)
    counts, total, least, invalid, initial = merge("mbar", comm, local, remark, agreed=("tol", tol))
    mean = total / jnp.maximum(counts, 1)[:, None].astype(total.dtype)
    return Start(counts, _guess(mean, least, counts > 0, initial), (invalid == 0) & counts.any())
