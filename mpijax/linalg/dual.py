"""Solves the dual form of least squares, (AAᴴ + damping) y = b, with A, b and y split by rows.

A traced program knows only its own rank's number of rows. So no array here can have an axis that
runs over the rows of all ranks, as AAᴴ would. Instead the matrix is factored as LDLᴴ, one tile of
consecutive rows at a time, with a block-diagonal D. L is never stored: V = L⁻¹A has the shape of A,
and the part of L below tile j is A Vⱼᴴ Dⱼ⁻¹.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._primitive.anchors import zeros_tied_to
from .._spmd import loops
from .._spmd.axes import AnyComm, sum_before
from ..collectives import allgather, allreduce
from .solving import solve_hermitian
from .vectors import adjoint_times, matmul

_TILE_ROWS = 64


@dataclasses.dataclass(frozen=True)
class _Tile:
    """``_TILE_ROWS`` consecutive rows of the global matrix, which may lie on several ranks.

    Attributes:
        first: The index of the tile's first row, counted from this rank's first row. It may be
            negative or past the end, because this rank may hold few of the tile's rows, or none.
        comm: The communicator.
    """

    first: Array
    comm: AnyComm

    def _indices(self, length: int, rows: int, start: Array, ndim: int) -> tuple[Array, Array]:
        """Returns ``length`` row indices from ``start``, clipped, and a mask of the valid ones."""
        indices = start + jnp.arange(length, dtype=start.dtype)
        exists = (indices >= 0) & (indices < rows)
        return jnp.clip(indices, 0, rows - 1), lax.expand_dims(exists, range(1, ndim))

    def local_rows(self, x: Array) -> Array:
        """Returns the tile's rows of ``x``, with zeros for the rows that other ranks hold."""
        if not len(x):
            return zeros_tied_to(x, (_TILE_ROWS, *x.shape[1:]))
        indices, exists = self._indices(_TILE_ROWS, len(x), self.first, x.ndim)
        return jnp.where(exists, x[indices], 0)

    def all_rows(self, x: Array) -> Array:
        """Returns all the tile's rows of ``x`` on every rank, by one allreduce."""
        return allreduce(self.local_rows(x), comm=self.comm)

    def put(self, rows: Array, x: Array) -> Array:
        """Returns ``x`` with this rank's part of the tile replaced from ``rows``."""
        if not len(x):
            # Slice `rows`, so that under vmap the empty result is batched whenever `rows` is.
            return lax.slice_in_dim(rows, 0, 0)
        indices, exists = self._indices(len(x), _TILE_ROWS, -self.first, x.ndim)
        return jnp.where(exists, rows[indices], x)


class _Factors:
    """The block LDLᴴ factorisation of AAᴴ + damping. Constructing it is collective.

    Attributes:
        a: This rank's rows of A.
        v: This rank's rows of V = L⁻¹A.
        factors: For each row on this rank, its row of the Cholesky factor of its tile's block of D.
        offset: The global index of this rank's first row.
        tiles: The number of tiles on all ranks.
    """

    def __init__(self, a: Array, damping: Array, total: Array, comm: AnyComm) -> None:
        self.a, self.comm = a, comm
        # Compute the offset from an allgather, because NCCL has no scan.
        rows = allgather(jnp.int32(len(a)), comm=comm)
        self.offset = sum_before(rows, comm)
        self.tiles = (total + _TILE_ROWS - 1) // _TILE_ROWS

        def eliminate(j: Array, state: Any) -> Any:
            v, factors = state
            tile = self.tile(j)
            pivot_rows = tile.all_rows(v)
            products = matmul(a, pivot_rows.conj().T)
            # The last tile may reach past the last row. Give such rows a 1 on the diagonal.
            exists = j * _TILE_ROWS + jnp.arange(_TILE_ROWS, dtype=j.dtype) < total
            factor = jnp.linalg.cholesky(
                tile.all_rows(products) + jnp.diag(jnp.where(exists, damping, 1))
            )
            multipliers = cho_solve((factor, True), products.conj().T).conj().T
            is_later = jnp.arange(len(a), dtype=j.dtype) >= tile.first + _TILE_ROWS
            v -= matmul(jnp.where(is_later[:, None], multipliers, 0), pivot_rows)
            return v, tile.put(factor, factors)

        self.v, self.factors = self.each_tile(
            eliminate, (a, jnp.zeros((len(a), _TILE_ROWS), a.dtype))
        )

    def each_tile(self, step: Any, state: Any) -> Any:
        return loops.fori_loop(jnp.int32(0), self.tiles, step, state)

    def tile(self, j: Array) -> _Tile:
        return _Tile(j * _TILE_ROWS - self.offset, self.comm)

    def solve_diagonal(self, tile: _Tile, own: Array) -> Array:
        """Returns Dⱼ⁻¹ times the sum of all ranks' vectors ``own``, where j is the tile."""
        factor, vector = allreduce((tile.local_rows(self.factors), own), comm=self.comm)
        return cho_solve((factor + jnp.diag(jnp.diagonal(factor) == 0), True), vector)

    def substitute(self, left: Array, right: Array, is_forward: bool, b: Array) -> Array:
        """Returns D⁻¹L⁻¹b by forward substitution, or L⁻ᴴb by backward substitution.

        ``left`` and ``right`` are A and V going forward, and V and A going backward.
        """

        def step(i: Array, state: Any) -> Any:
            result, accumulated = state
            tile = self.tile(i if is_forward else self.tiles - 1 - i)
            known = matmul(tile.local_rows(left), accumulated)
            if is_forward:
                part = self.solve_diagonal(tile, tile.local_rows(b) - known)
            else:
                part = tile.all_rows(b) - self.solve_diagonal(tile, known)
            accumulated += allreduce(adjoint_times(tile.local_rows(right), part), comm=self.comm)
            return tile.put(part, result), accumulated

        return self.each_tile(step, (b, jnp.zeros(self.a.shape[1], b.dtype)))[0]

    def solve(self, b: Array) -> Array:
        return self.substitute(self.v, self.a, False, self.substitute(self.a, self.v, True, b))


def solve_dual(a: Array, b: Array, damping: Array, total: Array, comm: AnyComm) -> Array:
    """Returns the least-squares solution Aᴴy. ``total`` is the number of rows on all ranks."""
    ldl = _Factors(*lax.stop_gradient((a, damping)), total, comm)

    def back(y: Array) -> Array:
        return allreduce(adjoint_times(a, y), comm=comm)

    return back(solve_hermitian(lambda y: matmul(a, back(y)) + damping * y, b, ldl.solve))
