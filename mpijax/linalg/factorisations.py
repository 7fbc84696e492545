"""Solves a Hermitian system whose whole matrix every rank holds, with XLA's own operations."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._spmd import loops
from .solving import solve_hermitian
from .vectors import adjoint_times, matmul


def solve_whole(matrix: Array, b: Array) -> Array:
    """Returns ``matrix⁻¹ b`` by a Cholesky factorisation, or else by truncated eigenvectors.

    The fallback drops the eigenvalues that are lost in rounding errors. Its result has no
    derivative with respect to the matrix, so that derivative is NaN.
    """
    fixed = lax.stop_gradient(matrix)
    # csrc/linalg/factorisations.h explains this level of rounding errors.
    level = 4 * math.sqrt(len(matrix)) * float(jnp.finfo(matrix.dtype).eps)
    factor, diagonal = jnp.linalg.cholesky(fixed, symmetrize_input=False), jnp.diagonal(fixed).real
    is_definite = jnp.all(abs(jnp.diagonal(factor)) ** 2 > level * diagonal)

    def decompose(state: Any) -> Any:
        is_finite = jnp.isfinite(state[1]).all()  # LAPACK need not return for NaN.
        values, vectors = jnp.linalg.eigh(jnp.where(is_finite, state[1], 0))
        inverses = jnp.where(abs(values) > level * abs(values).max(initial=0), 1 / values, 0)
        return jnp.ones_like(state[0]), vectors, jnp.where(is_finite, inverses, jnp.nan)

    # This loop runs once or not at all. Unlike a `cond`, it also skips the work under `vmap`.
    start = is_definite, jnp.where(is_definite, factor, fixed), jnp.zeros_like(diagonal)
    _, basis, inverses = loops.while_loop(lambda state: ~state[0], decompose, start)

    def inverse(y: Array) -> Array:
        by_eigenvectors = matmul(basis, inverses * adjoint_times(basis, y))
        return jnp.where(is_definite, cho_solve((basis, True), y), by_eigenvectors)

    # Only derivatives use the operator. They are defined here, because the backward pass of JAX's
    # own solve treats a Hermitian matrix as symmetric.
    operator = matrix * jnp.where(is_definite, 1, jnp.nan)
    return solve_hermitian(lambda x: matmul(operator, x), b, inverse)
