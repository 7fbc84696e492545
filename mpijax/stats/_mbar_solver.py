"""Solves the MBAR equations by Newton's method, and differentiates the solution implicitly.

Let P[n, k] be the probability that sample n came from state k, which is proportional to
``counts[k] * exp(f[k] - u[n, k])``. The free energies f minimise the convex function
``-sum(log P[n, state[n]])``. Its gradient is ``P.sum(0) - counts``, and its Hessian is
``diag(P.sum(0)) - PᵀP``.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._arrays.leaves import widened
from .._ops.gram import local_gram
from .._primitive.modes import strict_modes_off
from .._spmd import loops
from .._summaries.merging import merge, no_tangent
from .._summaries.records import Total, tangent_of
from ..comm import CommLike
from ._mbar_start import own_entries
from ._row_blocks import sum_blocks

matmul = functools.partial(jnp.matmul, precision="highest")


class Mixture(NamedTuple):
    """The mixture of the sampled states, from which the pooled samples are taken to be drawn.

    The free energies are ``whole + rest``. They stay in two parts, so that large offsets cancel
    against the energies before anything is rounded.

    Attributes:
        counts: The number of samples of each state, as floating-point numbers.
        whole: Whole numbers near the free energies, which have no derivative.
        rest: The remainders. Those of the states without samples are not used.
    """

    counts: Array
    whole: Array
    rest: Array

    def relative(self, u: Array, state: Array) -> tuple[Array, Array]:
        """Returns ``u - whole`` less each sample's entry for its own state, and those entries."""
        shifted = without_infinite_tangents(widened(u)) - self.whole
        own = lax.stop_gradient(own_entries(shifted, state))
        return shifted - own[:, None], own

    def log_factors(self) -> Array:
        """Returns the log of the factor by which each state's ``exp(-relative)`` enters."""
        shares = jnp.maximum(self.counts, 1) / self.counts.sum()
        return jnp.where(self.counts > 0, self.rest + jnp.log(shares), -jnp.inf)

    def probabilities(self, relative: Array) -> tuple[Array, Array]:
        """Returns P for these relative energies, and the log of the mixture's density."""
        logits = self.log_factors() - relative
        top = lax.stop_gradient(logits).max(1, keepdims=True)
        terms = jnp.exp(logits - top)
        total = terms.sum(1, keepdims=True)
        return terms * (1 / total), (top + jnp.log(total))[:, 0]


def without_infinite_tangents(u: Array) -> Array:
    """Gives infinite energies a tangent of zero. Their weight of zero would turn others to NaN."""
    return lax.select(u == jnp.inf, lax.full_like(u, jnp.inf), u)


def sum_over_ranks(local: Any, comm: CommLike) -> Any:
    return merge("mbar", comm, jax.tree.map(Total, local))


def ridge(dtype: Any) -> float:
    """Returns the multiple of the counts that keeps the Hessian positive definite if rounded."""
    return 4 * float(jnp.finfo(dtype).eps)


def solve_hessian(products: Array, counts: Array, b: Array) -> Array:
    """Solves ``hessian @ x = b``, given ``products = PᵀP``. The columns of ``b`` must sum to zero.

    The Hessian's rows sum to zero. Its diagonal is computed from that, because the difference in
    its definition cancels if the states overlap little.
    """
    identity = jnp.eye(len(counts), dtype=counts.dtype)
    links = products * (1 - identity)
    scale = lax.rsqrt(jnp.maximum(counts, 1))[:, None]
    hessian = (jnp.diag(links.sum(1)) - links) * scale * scale.T
    # The constant vector and the states without samples span the null space. Fill it in.
    constant = jnp.sqrt(counts / counts.sum())
    diagonal = jnp.where(counts > 0, ridge(counts.dtype), 1).astype(counts.dtype)
    factor = jnp.linalg.cholesky(hessian + jnp.outer(constant, constant) + jnp.diag(diagonal))
    inverse = cho_solve((factor, True), identity)
    x = matmul(inverse, b * scale)
    # One step of iterative refinement removes the ridge's effect wherever that effect is small.
    return (x + ridge(counts.dtype) * matmul(inverse, x)) * scale


def _expansion(block: tuple[Array, Array], mask: Array, mixture: Mixture) -> tuple[Array, ...]:
    """Returns a block's terms in the objective, in its gradient and in PᵀP."""
    u, state = block
    p, log_density = mixture.probabilities(mixture.relative(u, state)[0])
    p = jnp.where(mask[:, None], p, 0)
    objective = jnp.where(mask, log_density - mixture.rest.at[state].get(mode="clip"), 0).sum()
    # Subtract the counts sample by sample. The sums then stay small, and keep a small overlap.
    is_own = mask[:, None] & (state[:, None] == jnp.arange(p.shape[1]))
    return objective, (p - is_own).sum(0), local_gram(p, False)


class _Iterate(NamedTuple):
    rest: Array  # This is the best point so far.
    objective: Array
    step: Array  # This is Newton's step from that point.
    radius: Array  # This is the longest step to try next.
    converged: Array
    iterations: Array


def _length(step: Array, counts: Array) -> Array:
    """Returns the largest change that the step makes to a difference of free energies."""
    is_sampled = counts > 0
    return jnp.where(is_sampled, step, -jnp.inf).max() - jnp.where(is_sampled, step, jnp.inf).min()


def _newton(
    comm: CommLike, maxiter: int, u: Array, state: Array, first: Mixture, tol: Array
) -> tuple[Array, Array, Array]:
    """Runs Newton's method within a trust region. Each trial point takes one allreduce."""
    counts, eps = first.counts, jnp.finfo(first.rest.dtype).eps

    def iterate(old: _Iterate) -> _Iterate:
        # Along a step of length r, the Hessian grows by at most exp(r). A step of the safe length
        # therefore lowers the objective, even if rounding hides that.
        full = _length(old.step, counts)
        safe = jnp.maximum(jnp.log1p(full), 1)
        length = jnp.minimum(full, jnp.maximum(old.radius, safe))
        trial = first._replace(rest=old.rest + old.step * (length / jnp.where(full > 0, full, 1)))
        local = sum_blocks(_expansion, (u, state), trial)
        objective, gradient, products = sum_over_ranks(local, comm)

        step = -solve_hessian(products, counts, gradient[:, None])[:, 0]
        # Rounding perturbs the exponents, which the Hessian amplifies, and then each probability.
        largest = jnp.where(counts > 0, abs(trial.log_factors()), 0).max()
        noise = eps * (4 * (1 + largest) * (products.sum(1) - products.diagonal()) + counts)
        converged = (_length(step, counts) <= tol) | (abs(gradient) <= noise).all()
        radius = jnp.maximum(old.radius, 2 * length)
        accepted = _Iterate(trial.rest, objective, step, radius, converged, old.iterations + 1)
        rejected = old._replace(radius=length / 4, iterations=old.iterations + 1)
        is_better = (length <= safe) | (objective < old.objective)
        return jax.tree.map(functools.partial(jnp.where, is_better), accepted, rejected)

    def continues(s: _Iterate) -> Array:
        return ~s.converged & (s.iterations < maxiter) & jnp.isfinite(s.rest + s.step).all()

    zero = jnp.zeros((), counts.dtype)
    radius = zero + 4 * len(counts)
    start = _Iterate(first.rest, zero, 0 * counts, radius, jnp.bool_(False), jnp.int32(0))
    end = loops.while_loop(continues, iterate, start)
    # The last step is known already, and squares the error. A long one is only amplified rounding.
    is_useful = end.converged & (_length(end.step, counts) <= 1)
    return end.rest + jnp.where(is_useful, end.step, 0), end.converged, end.iterations


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def solve(
    comm: CommLike, maxiter: int, u: Array, state: Array, first: Mixture, tol: Array
) -> tuple[Array, Array, Array]:
    """Returns the ``rest`` that solves the equations, whether it converged, and the iterations.

    The solver starts from ``first``, and stops at once if that is NaN.
    """
    return _newton(comm, maxiter, u, state, first, tol)


@functools.partial(solve.defjvp, symbolic_zeros=True)
def _solve_jvp(comm: CommLike, maxiter: int, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Keeps the gradient at zero. The rule can itself be differentiated, for higher orders."""
    u, state, first, _ = primals
    with strict_modes_off():
        rest, *flags = solve(comm, maxiter, *primals)
        mixture = first._replace(rest=rest)

        def gradient(u: Array) -> Array:
            return sum_over_ranks(sum_blocks(_expansion, (u, state), mixture)[1], comm)

        products = sum_over_ranks(sum_blocks(_expansion, (u, state), mixture)[2], comm)
        change = tangent_of(gradient, u, tangents[0])
        dot = -solve_hessian(products, first.counts, change[:, None])[:, 0]
    return (rest, *flags), (dot, *map(no_tangent, flags))
