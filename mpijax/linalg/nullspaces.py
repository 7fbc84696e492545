"""Orthonormal bases of null spaces, and projections off them.

A basis is a matrix whose rows are this rank's parts of flat vectors. Each row has norm 1 over all
ranks, or is zero. ``None`` is the basis of an operator that has no null space.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._spmd import loops
from .._spmd.axes import AnyComm
from ..collectives import allreduce
from .vectors import matmul, norm

Basis = Array | None

# A vector of norm 1 counts as a combination of the earlier vectors if at most this many machine
# epsilons remain after they are projected out.
_DEPENDENT = 100


def local_components(basis: Array, v: Array) -> Array:
    """Returns this rank's contribution to the inner product of each row of ``basis`` with ``v``."""
    return matmul(basis, v.conj()).conj()


def project(basis: Basis, v: Array, comm: AnyComm) -> Array:
    """Returns ``v`` without its components along the rows of ``basis``, in one allreduce."""
    if basis is None:
        return v
    return v - matmul(allreduce(local_components(basis, v), comm=comm), basis)


def project_accurately(basis: Basis, v: Array, comm: AnyComm) -> Array:
    """Projects ``v`` with an error that is small relative to the result, and not just to ``v``.

    This is Kahan's "twice is enough". If a second projection still removes most of the vector, then
    the first left only rounding errors, and the result is zero.
    """
    if basis is None:
        return v
    once = project(basis, v, comm)
    twice = project(basis, once, comm)
    return twice * (2 * norm(twice, comm=comm) >= norm(once, comm=comm))


def orthonormalise(vectors: Array, comm: AnyComm) -> Array:
    """Returns a basis of the span of the rows of ``vectors``, by Gram-Schmidt applied twice.

    A row that is zero, or a combination of earlier rows, becomes a row of zeros.
    """
    negligible = (_DEPENDENT * jnp.finfo(vectors.dtype).eps) ** 2

    def add(basis: Array, row: tuple[Array, Array]) -> Array:
        v, position = row
        size = norm(lax.stop_gradient(v), comm=comm)
        v = project(basis, project(basis, v * (1 / jnp.where(size == 0, 1, size)), comm), comm)
        square = allreduce(jnp.sum((v.conj() * v).real), comm=comm)
        is_dependent = square <= negligible
        factor = ~is_dependent * lax.rsqrt(jnp.where(is_dependent, 1, square))
        return basis + position[:, None] * (factor * v)

    positions = jnp.eye(len(vectors), dtype=vectors.dtype)
    return loops.scan(add, jnp.zeros_like(vectors), (vectors, positions))
