"""Arrays that are split into blocks over a Cartesian grid of ranks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import placeholders
from ._arrays.leaves import PyTree, as_arrays
from ._ops import halos
from ._platform import checks
from ._platform.mpi import MPI
from ._primitive.eager import collective, public
from ._primitive.operation import plan_for
from .collectives import root_operand
from .comm import Comm, CommLike, resolve
from .partitions import part_of
from .ragged import gatherv, scatterv

Shape = tuple[int, ...]


def _per_axis(value: Any, argument: str, ndim: int) -> tuple[Any, ...]:
    values = tuple(value) if np.ndim(value) else (value,) * ndim
    if len(values) != ndim:
        raise ValueError(
            f"mpijax: {argument}={value} must be one value, or one for each of {ndim} axes"
        )
    return values


def _ranks_along_axes(shape: Any, size: int) -> Shape:
    if not np.ndim(shape):
        return tuple(MPI.Compute_dims(size, checks.within(shape, "shape", 1, 33)))
    counts = tuple(checks.within(count, "shape", 1, size + 1) for count in shape)
    if not counts or math.prod(counts) != size:
        raise ValueError(
            f"mpijax: shape={counts} must multiply to the number of ranks, {size}. Or pass the "
            "number of axes, and leave the rest to mpijax."
        )
    return counts


def _lengths(block: Sequence[slice]) -> Shape:
    return tuple(part.stop - part.start for part in block)


@jax.tree_util.register_static
class Grid:
    """The ranks as a Cartesian grid, in row-major order. Making one is collective and eager.

    ``shape`` is the number of ranks along each axis, or the number of axes. ``periodic`` is a bool,
    or one for each axis. A grid can be an argument of a jitted function.

    Attributes:
        shape: The number of ranks along each axis.
        coords: This rank's place along each axis.
        periodic: Whether each axis wraps around.
        comm: A communicator of the grid's own, with the same ranks as the one given.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        periodic: bool | Sequence[bool] = False,
        comm: CommLike = None,
    ) -> None:
        parent = resolve(comm)
        self.shape = _ranks_along_axes(shape, parent.size)
        flags = _per_axis(periodic, "periodic", len(self.shape))
        if not all(isinstance(flag, int | np.bool_ | np.integer) for flag in flags):
            raise TypeError(
                f"mpijax: periodic must be True or False for each axis, not {periodic!r}"
            )
        self.periodic = tuple(map(bool, flags))
        self.coords = tuple(map(int, np.unravel_index(parent.rank, self.shape)))
        parent._checked_barrier(repr(self))
        self.comm = parent.dup("grid")
        axes = range(len(self.shape))
        self._lines = [self.comm.split(self._rank_at(i, 0), name=f"grid axis {i}") for i in axes]
        self._neighbours = tuple(
            self._rank_at(i, self.coords[i] + step) for i in axes for step in (-1, 1)
        )

    def _rank_at(self, axis: int, place: int) -> int:
        """The rank at that place of this rank's line along the axis, or -1 past an open end."""
        if not self.periodic[axis] and not 0 <= place < self.shape[axis]:
            return -1
        coords = (*self.coords[:axis], place, *self.coords[axis + 1 :])
        return int(np.ravel_multi_index(coords, self.shape, "wrap"))

    def _checked_shape(self, shape: Any, argument: str) -> Shape:
        if np.ndim(shape) != 1 or len(shape) < len(self.shape):
            raise ValueError(
                f"mpijax: {argument}={shape} must have a length for each of {len(self.shape)} axes"
            )
        return tuple(checks.within(n, argument, 0, 2**63) for n in shape[: len(self.shape)])

    def _blocks(self, lengths: Shape) -> list[tuple[slice, ...]]:
        """By rank."""
        along = [
            [part_of(n, parts, i) for i in range(parts)]
            for n, parts in zip(lengths, self.shape, strict=True)
        ]
        return list(itertools.product(*along))

    def axis(self, axis: int) -> Comm:
        """The ranks in line with this one along ``axis``, in their order there."""
        return resolve(self._lines[checks.axis_in(axis, "axis", len(self.shape))])

    def slices(self, global_shape: Sequence[int]) -> tuple[slice, ...]:
        """This rank's block of an array, along the grid's axes. Lengths differ by at most one."""
        lengths = self._checked_shape(global_shape, "global_shape")
        return tuple(map(part_of, lengths, self.shape, self.coords))

    def exchange(self, x: PyTree, width: int | Sequence[int] = 1) -> PyTree:
        """Fills the ghost cells of ``x`` from the neighbours, corners too, in one call in place.

        Each leaf has ``width`` ghost cells at both ends of each of its leading axes. Those past an
        open end stay as they are. All ranks call it, but each waits only for its neighbours.
        """
        widths = _per_axis(width, "width", len(self.shape))
        widths = tuple(checks.within(each, "width", 0, 2**31) for each in widths)
        return _exchange(x, halos.Halo(widths, self._neighbours), comm=self.comm)

    def gather(self, x: PyTree, global_shape: Sequence[int], root: int = 0) -> PyTree:
        """Joins the blocks, which have no ghost cells, on the root. The others get zeros."""
        return _gather(
            x, self, self._checked_shape(global_shape, "global_shape"), root, comm=self.comm
        )

    def scatter(self, x: PyTree, root: int = 0) -> PyTree:
        """Gives each rank its block of the root's ``x``, without ghost cells.

        All ranks pass the root's shape; off the root a ``jax.ShapeDtypeStruct`` will do.
        """
        return _scatter_from(x, self, root, comm=self.comm)

    def free(self) -> None:
        """Collective. Releases the grid's communicators."""
        for comm in filter(None, [*self._lines, self.comm]):
            comm.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Grid({self.shape}, periodic={self.periodic})"


@public("halo")
def _exchange(x: PyTree, halo: halos.Halo, *, comm: Comm) -> PyTree:
    for leaf in jax.tree.leaves(x := as_arrays(x)):
        if leaf.ndim < halo.own_axes or any(
            n < 3 * width for n, width in zip(leaf.shape, halo.widths, strict=False)
        ):
            raise ValueError(
                f"mpijax: x has shape {leaf.shape}, but for width={halo.widths} its first "
                f"{halo.own_axes} axes need that many ghost cells at each end, and at least as "
                "many cells between them. Pad the block, or use fewer ranks along the thin axis."
            )
    return halos.exchange(plan_for("exchange", comm, halo), x)


def _cells(block: Array, ndim: int) -> Array:
    return block.reshape(math.prod(block.shape[:ndim]), *block.shape[ndim:])


@public("grid", "lengths", "root")
def _gather(x: PyTree, grid: Grid, lengths: Shape, root: int, *, comm: Comm) -> PyTree:
    shapes, ndim = [*map(_lengths, grid._blocks(lengths))], len(lengths)
    for leaf in jax.tree.leaves(x := as_arrays(x)):
        if leaf.shape[:ndim] != shapes[comm.rank]:
            raise ValueError(
                f"mpijax: x has shape {leaf.shape}, but this rank's block of {lengths} is "
                f"{shapes[comm.rank]}. Leave the ghost cells out."
            )
    counts = [*map(math.prod, shapes)]

    def join(cells: Array) -> Array:
        if comm.rank != root:
            return cells.reshape(*lengths, *cells.shape[1:])
        parts = zip(jax.lax.split(cells, counts), shapes, strict=True)
        blocks = [part.reshape(*shape, *cells.shape[1:]) for part, shape in parts]
        for axis, n in reversed(list(enumerate(grid.shape))):
            blocks = [
                jax.lax.concatenate(blocks[i : i + n], axis) for i in range(0, len(blocks), n)
            ]
        return blocks[0]

    cells = jax.tree.map(lambda leaf: _cells(leaf, ndim), x)
    return jax.tree.map(join, gatherv(cells, counts, root, comm=comm))


@collective
def _scatter_from(x: PyTree, grid: Grid, root: int, *, comm: Comm) -> PyTree:
    return _scatter(root_operand(x, root, comm), grid, root, comm=comm)


@public("grid", "root")
def _scatter(x: PyTree, grid: Grid, root: int, *, comm: Comm) -> PyTree:
    x, ndim = placeholders.thaw(x, "x"), len(grid.shape)
    lengths = {grid._checked_shape(leaf.shape, "the shape of x") for leaf in jax.tree.leaves(x)}
    if len(lengths) != 1:
        raise ValueError(
            f"mpijax: x must hold arrays with the same first {ndim} lengths, not {sorted(lengths)}"
        )
    blocks = grid._blocks(*lengths)

    def in_rank_order(leaf: Array) -> Array:
        if comm.rank != root:
            return _cells(leaf, ndim)
        return jnp.concatenate([_cells(leaf[block], ndim) for block in blocks])

    counts = [math.prod(_lengths(block)) for block in blocks]
    cells = scatterv(jax.tree.map(in_rank_order, x), counts, root, comm=comm)
    return jax.tree.map(
        lambda own: own.reshape(*_lengths(blocks[comm.rank]), *own.shape[1:]), cells
    )
