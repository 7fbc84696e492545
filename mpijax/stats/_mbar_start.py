"""Checks the samples of MBAR, and finds a first guess of the free energies, in one collective.

The work from state j to state k is ``u[n, k] - u[n, j]`` for a sample n of state j. The densities
of the forward work and of the negated reverse work cross at the difference of the free energies
(Crooks, 1999). That difference therefore lies near the interval between the least forward work and
the negated least reverse work. The guess is the middle of that interval. Unlike a mean, it is not
affected by huge or infinite energies, nor by offsets of the states or of the samples.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .._arrays.leaves import widened
from .._spmd import loops
from .._summaries.merging import merge
from .._summaries.records import Summary, Total
from ..comm import CommLike
from ._row_blocks import fold

# The solution may lie outside the interval by about the logarithm of the number of samples.
_MARGIN = 20.0


class Least(Summary):
    """The minimum of ``x`` over the ranks. It has no derivative."""

    x: Array
    op = "min"

    def record(self) -> Array:
        return self.x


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
    """Adds a block to the counts, the least works, and the flag of invalid samples."""
    (counts, least, is_invalid), u, state = carry, widened(block[0]), block[1]
    own = own_entries(u, state)
    work = jnp.where(mask[:, None], u - own[:, None], jnp.inf)
    is_possible = (state >= 0) & (state < len(counts)) & (own < jnp.inf) & (u > -jnp.inf).all(1)
    return (
        counts.at[state].add(mask.astype(counts.dtype)),
        least.at[state].min(work),
        is_invalid | (mask & ~is_possible).any(),
    )


def _guess(least: Array, is_sampled: Array, initial: Array) -> Array:
    """Adds up the guessed differences along the pairs of states with the narrowest intervals."""
    forward, reverse = least, -least.T
    width = abs(forward - reverse)
    one_sided = jnp.where(jnp.isfinite(forward), forward, jnp.nan_to_num(reverse, neginf=0))
    middle = jnp.where(jnp.isfinite(width), forward / 2 + reverse / 2, one_sided)
    # Follow the user's guess only as far as the samples allow, so that a bad one does little harm.
    given, leeway = initial - initial[:, None], width / 2 + _MARGIN
    given = jnp.clip(given, middle - leeway, middle + leeway)
    differences = jnp.where(jnp.isfinite(given), given, middle)
    guess = spanning_tree(width, is_sampled, differences)[0]
    unsampled = jnp.min(jnp.where(is_sampled[:, None], guess[:, None] + least, jnp.inf), 0)
    guess = jnp.where(is_sampled, guess, unsampled)
    return jnp.where(jnp.isfinite(guess), guess, 0)


def start(u: Array, state: Array, initial: Array, tol: Array, remark: str, comm: CommLike) -> Start:
    """Surveys the samples of all ranks. ``initial`` is NaN where the user has no guess.

    The ranks compare ``tol`` and ``remark``. They take the minimum of their ``initial``, because
    they must all solve from the same point.
    """
    u, initial = lax.stop_gradient((u, initial))
    states = u.shape[1]
    nothing = jnp.zeros(states, int), jnp.full((states, states), jnp.inf, initial.dtype), False
    counts, least, is_invalid = fold(_survey, nothing, (u, state))
    local = Total(counts), Least(least), Total(is_invalid.astype(int)), Least(initial)
    counts, least, invalid, initial = merge("mbar", comm, local, remark, agreed=("tol", tol))
    return Start(counts, _guess(least, counts > 0, initial), (invalid == 0) & counts.any())
