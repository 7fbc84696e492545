"""Solves (AAᴴ + damping) y = b where A, b and y are split by rows.

A traced program knows its own rows only, so no array here may have one for every row of the job.
The system is therefore factored as LDLᴴ, one tile of consecutive rows after another, and L is never
stored: V = L⁻¹A has the shape of A, and the part of L below tile j is A Vⱼᴴ Dⱼ⁻¹.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from .._primitive.anchors import zeros_tied_to
from ..collectives import allgather, allreduce
from ..comm import Comm
from .solving import solve_hermitian
from .vectors import adjoint_times, matmul

_TILE = 64


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Rows ``first`` to ``first + _TILE`` of this rank's, which may have few or none of them."""

    first: Array
    comm: Comm

    def _places(self, length: int, rows: int, start: Array, ndim: int) -> tuple[Array, Array]:
        places = start + jnp.arange(length, dtype=start.dtype)
        exists = (places >= 0) & (places < rows)
        return jnp.clip(places, 0, rows - 1), lax.expand_dims(exists, range(1, ndim))

    def own(self, x: Array) -> Array:
        """The tile's rows of ``x``, with zeros for those of other ranks."""
        if not len(x):
            return zeros_tied_to(x, (_TILE, *x.shape[1:]))
        places, exists = self._places(_TILE, len(x), self.first, x.ndim)
        return jnp.where(exists, x[places], 0)

    def whole(self, x: Array) -> Array:
        return allreduce(self.own(x), comm=self.comm)

    def put(self, rows: Array, x: Array) -> Array:
        """``x`` with those of the tile's ``rows`` that are this rank's."""
        if not len(x):  # It must still be batched if they are.
            return lax.slice_in_dim(rows, 0, 0)
        places, exists = self._places(len(x), _TILE, -self.first, x.ndim)
        return jnp.where(exists, rows[places], x)


class _Factors:
    def __init__(self, a: Array, damping: Array, total: Array, comm: Comm) -> None:
        self.a, self.comm = a, comm
        rows = allgather(jnp.int32(len(a)), comm=comm)  # since NCCL has no scan
        self.offset = rows[: comm.rank].sum(dtype=jnp.int32)
        self.tiles = (total + _TILE - 1) // _TILE

        def eliminate(j: Array, state: Any) -> Any:
            v, roots = state
            tile = self.tile(j)
            pivot_rows = tile.whole(v)
            products = matmul(a, pivot_rows.conj().T)
            exists = j * _TILE + jnp.arange(_TILE, dtype=j.dtype) < total
            root = jnp.linalg.cholesky(
                tile.whole(products) + jnp.diag(jnp.where(exists, damping, 1))
            )
            multipliers = cho_solve((root, True), products.conj().T).conj().T
            is_later = jnp.arange(len(a), dtype=j.dtype) >= tile.first + _TILE
            v -= matmul(jnp.where(is_later[:, None], multipliers, 0), pivot_rows)
            return v, tile.put(root, roots)

        # `roots` has, beside each row, its row of the Cholesky factor of its tile of D.
        self.v, self.roots = self.each_tile(eliminate, (a, jnp.zeros((len(a), _TILE), a.dtype)))

    def each_tile(self, step: Any, state: Any) -> Any:
        return lax.fori_loop(jnp.int32(0), self.tiles, step, state)

    def tile(self, j: Array) -> _Tile:
        return _Tile(j * _TILE - self.offset, self.comm)

    def divide(self, tile: _Tile, own: Array) -> Array:
        """Dⱼ⁻¹ times a vector of which each rank gives its own rows."""
        root, vector = allreduce((tile.own(self.roots), own), comm=self.comm)
        return cho_solve((root + jnp.diag(jnp.diagonal(root) == 0), True), vector)

    def substitute(self, left: Array, right: Array, is_forward: bool, b: Array) -> Array:
        def step(i: Array, state: Any) -> Any:
            result, so_far = state
            tile = self.tile(i if is_forward else self.tiles - 1 - i)
            known = matmul(tile.own(left), so_far)
            if is_forward:
                part = self.divide(tile, tile.own(b) - known)
            else:
                part = tile.whole(b) - self.divide(tile, known)
            so_far += allreduce(adjoint_times(tile.own(right), part), comm=self.comm)
            return tile.put(part, result), so_far

        return self.each_tile(step, (b, jnp.zeros(self.a.shape[1], b.dtype)))[0]

    def solve(self, b: Array) -> Array:
        return self.substitute(self.v, self.a, False, self.substitute(self.a, self.v, True, b))


def solve_dual(a: Array, b: Array, damping: Array, total: Array, comm: Comm) -> Array:
    """Gives Aᴴy. ``total`` is the number of rows on all ranks."""
    factors = _Factors(*lax.stop_gradient((a, damping)), total, comm)

    def back(y: Array) -> Array:
        return allreduce(adjoint_times(a, y), comm=comm)

    return back(solve_hermitian(lambda y: matmul(a, back(y)) + damping * y, b, factors.solve))
