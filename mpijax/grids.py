"""Domain decomposition: arrays that are split into blocks over a Cartesian grid of ranks."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NoReturn, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import placeholders
from ._arrays.leaves import PyTree, as_arrays
from ._ops import halos
from ._platform import checks
from ._platform.mpi import MPI
from ._primitive.eager import public
from ._primitive.operation import plan_for
from ._spmd.axes import choose
from .collectives import root_operand
from .comm import Comm, CommLike, resolve
from .partitions import part_of
from .ragged import gatherv, scatterv

Shape = tuple[int, ...]


def _per_axis(value: Any, argument: str, ndim: int) -> tuple[Any, ...]:
    """Returns one value per grid axis, repeating ``value`` if it is a scalar."""
    values = tuple(value) if np.ndim(value) else (value,) * ndim
    if len(values) != ndim:
        raise ValueError(
            f"mpijax: {argument}={value} must be one value, or one for each of {ndim} axes"
        )
    return values


def _periodic_flags(periodic: Any, ndim: int) -> tuple[bool, ...]:
    flags = _per_axis(periodic, "periodic", ndim)
    if not all(isinstance(flag, int | np.bool_ | np.integer) for flag in flags):
        raise TypeError(f"mpijax: periodic must be True or False for each axis, not {periodic!r}")
    return tuple(map(bool, flags))


def _widths(width: Any, ndim: int) -> Shape:
    return tuple(checks.within(each, "width", 0, 2**31) for each in _per_axis(width, "width", ndim))


def _ranks_along_axes(shape: Any, size: int) -> Shape:
    """Returns the number of ranks along each axis. For an integer ``shape``, MPI chooses them."""
    if not np.ndim(shape):
        return tuple(MPI.Compute_dims(size, checks.within(shape, "shape", 1, 33)))
    counts = tuple(checks.within(count, "shape", 1, size + 1) for count in shape)
    if not counts or math.prod(counts) != size:
        raise ValueError(
            f"mpijax: shape={counts} must multiply to the number of ranks, {size}. To have mpijax "
            "choose the grid, pass the number of axes as shape."
        )
    return counts


def _block_shape(block: Sequence[slice]) -> Shape:
    return tuple(part.stop - part.start for part in block)


@jax.tree_util.register_static
class Grid:
    """Arranges the ranks as a Cartesian grid in row-major order, like ``MPI_Cart_create``.

    The leading axes of a global array are split along the axes of the grid, and each rank holds one
    block. Any further axes of the array are not split.

    All ranks must create and free a grid together, outside of ``jit``. The grid owns its
    communicators until ``free`` is called or its ``with`` block ends. A grid is a static pytree, so
    it can be an argument of a jitted function.

    With the names of mesh axes in place of a shape, the grid is for use inside ``shard_map``, where
    each shard is a block. Such a grid can be created anywhere, and need not be freed. Its ``shape``
    and its traced ``coords`` exist only inside the ``shard_map``, and its communicators are the
    names. It has no ``slices``, ``gather`` or ``scatter``, whose job the ``shard_map`` does.

    Args:
        shape: The number of ranks along each axis, which must multiply to the number of ranks. An
            integer is the number of axes, and ``MPI_Dims_create`` then chooses the shape. It may
            also be the name of a mesh axis, or a tuple of names.
        periodic: Whether the axes wrap around, as one bool or one bool per axis.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Attributes:
        shape: The number of ranks along each axis.
        coords: This rank's coordinate along each axis.
        periodic: Whether each axis wraps around.
        comm: The grid's own duplicate of the communicator that was passed in.

    Communication:
        Creating a grid is collective and eager. It duplicates the communicator, and splits the
        duplicate once per axis.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> with mpijax.Grid(2) as grid:
        ...     print(grid.shape, grid.coords, grid.slices((5, 4)))
        (2, 1) (0, 0) (slice(0, 3, None), slice(0, 4, None))
    """

    def __new__(cls, shape: Any = None, *_: Any, **__: Any) -> "Grid":
        names = shape if isinstance(shape, tuple | list) else [shape]
        return super().__new__(_MeshGrid if any(isinstance(name, str) for name in names) else cls)

    def __init__(
        self,
        shape: int | Sequence[int] | str | Sequence[str],
        *,
        periodic: bool | Sequence[bool] = False,
        comm: CommLike = None,
    ) -> None:
        parent = resolve(comm)
        self.shape = _ranks_along_axes(shape, parent.size)
        self.periodic = _periodic_flags(periodic, len(self.shape))
        self.coords = tuple(map(int, np.unravel_index(parent.rank, self.shape)))
        parent._checked_barrier(repr(self))
        axes = range(len(self.shape))
        with contextlib.ExitStack() as on_error:  # MPI may run out of communicators halfway.
            whole = on_error.enter_context(parent.dup("grid"))
            # Ranks that differ only along axis i have the same rank at coordinate 0 of that axis,
            # so that rank serves as the colour of the split.
            lines = (whole.split(self._rank_at(i, 0), name=f"grid axis {i}") for i in axes)
            self._axis_comms = [on_error.enter_context(cast(Comm, line)) for line in lines]
            on_error.pop_all()
        self.comm = whole
        # The lower and the upper neighbour along each axis in turn.
        self._neighbours = tuple(
            self._rank_at(i, self.coords[i] + step) for i in axes for step in (-1, 1)
        )

    def _rank_at(self, axis: int, coordinate: int) -> int:
        """Returns the rank whose coordinates are this rank's, but with ``coordinate`` on ``axis``.

        The result is -1 beyond the end of an axis that is not periodic.
        """
        if not self.periodic[axis] and not 0 <= coordinate < self.shape[axis]:
            return -1
        coords = (*self.coords[:axis], coordinate, *self.coords[axis + 1 :])
        return int(np.ravel_multi_index(coords, self.shape, "wrap"))

    def _checked_shape(self, shape: Any, argument: str) -> Shape:
        """Validates a global shape, and returns its lengths along the grid's axes."""
        if np.ndim(shape) != 1 or len(shape) < len(self.shape):
            raise ValueError(
                f"mpijax: {argument}={shape} must have a length for each of {len(self.shape)} axes"
            )
        return tuple(checks.within(n, argument, 0, 2**63) for n in shape[: len(self.shape)])

    def _blocks(self, lengths: Shape) -> list[tuple[slice, ...]]:
        """Returns the slices of every rank's block of a global array, in rank order."""
        slices_by_axis = [
            [part_of(n, parts, i) for i in range(parts)]
            for n, parts in zip(lengths, self.shape, strict=True)
        ]
        return list(itertools.product(*slices_by_axis))

    def axis(self, axis: int) -> Comm:
        """Returns the communicator of the ranks that differ from this rank only along ``axis``.

        This is the communicator that ``MPI_Cart_sub`` would create for one axis.

        Args:
            axis: An axis of the grid.

        Returns:
            A ``Comm`` in which each rank is numbered by its coordinate along ``axis``. The grid
            owns the communicator, and frees it.

        Communication:
            None. The communicator was created with the grid.
        """
        return resolve(self._axis_comms[checks.axis_in(axis, "axis", len(self.shape))])

    def slices(self, global_shape: Sequence[int]) -> tuple[slice, ...]:
        """Returns the slices that select this rank's block of a global array.

        Along each axis, the lengths of the blocks differ by at most one.

        Args:
            global_shape: The shape of the global array. Lengths beyond the grid's axes are ignored.

        Returns:
            A tuple with one slice for each axis of the grid.

        Communication:
            None.
        """
        lengths = self._checked_shape(global_shape, "global_shape")
        return tuple(map(part_of, lengths, self.shape, self.coords))

    def exchange(self, x: PyTree, width: int | Sequence[int] = 1) -> PyTree:
        """Fills the ghost cells of ``x``, including the corners, from the neighbouring blocks.

        This is a halo exchange. XLA can run it in place. Ghost cells beyond the end of a
        non-periodic axis keep their values, so they can hold a boundary condition. The transpose
        adds each ghost cell to the cell that it was copied from, and zeroes the ghost cell.

        Args:
            x: A pytree of this rank's blocks. Along each axis of the grid, a block has ``width``
                ghost cells at both ends, and at least ``width`` interior cells.
            width: The number of ghost cells at each end, as one integer or one per axis.

        Returns:
            A pytree with the shapes of ``x``, in which the ghost cells are filled.

        Raises:
            ValueError: If a block is too short for ``width``.
            jax.errors.JaxRuntimeError: If a neighbour's block has a different shape along their
                common face.

        Communication:
            Collective, with one message to each neighbour for all leaves. Each rank waits only for
            its neighbours, except in the grid's first exchange.

        Examples:
            On two ranks, as rank 0 sees it:

            >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
            >>> with mpijax.Grid(1) as grid:
            ...     print(grid.exchange(jnp.pad(x, 1)).tolist())  # rank 1 gets [2, 3, 4, 0]
            [0, 1, 2, 3]
        """
        halo = halos.Halo(_widths(width, len(self.shape)), self._neighbours)
        return _exchange(x, halo, comm=self.comm)

    def gather(self, x: PyTree, global_shape: Sequence[int], root: int = 0) -> PyTree:
        """Assembles the global array from the ranks' blocks on the root.

        Args:
            x: A pytree of this rank's blocks, without ghost cells.
            global_shape: The shape of the global array. Lengths beyond the grid's axes are ignored.
            root: The rank that receives the global array.

        Returns:
            A pytree of global arrays on the root. The other ranks get zeros of the same shapes.

        Raises:
            ValueError: If a leaf does not have the shape of this rank's block.

        Communication:
            One ``gatherv`` of the blocks.
        """
        return _gather(
            x, self, self._checked_shape(global_shape, "global_shape"), root, comm=self.comm
        )

    def scatter(self, x: PyTree, root: int = 0) -> PyTree:
        """Splits the root's global array into blocks, and sends each rank its block.

        Args:
            x: A pytree of global arrays, which have the same lengths along the grid's axes. All
                ranks pass the root's shapes and dtypes, but ranks other than the root may pass
                ``jax.ShapeDtypeStruct`` objects.
            root: The rank whose ``x`` is split.

        Returns:
            A pytree of this rank's blocks, without ghost cells.

        Communication:
            One ``scatterv`` of the blocks.
        """
        return _scatter(root_operand(x, root, self.comm), self, root, comm=self.comm)

    def free(self) -> None:
        """Frees the grid's communicators. Leaving the grid's ``with`` block does the same.

        Communication:
            Collective and eager. No array data is sent.
        """
        for comm in [*self._axis_comms, self.comm]:
            comm.free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def __deepcopy__(self, _: Any) -> Self:
        """Returns the grid itself, because one rank alone cannot copy a communicator."""
        return self

    def __repr__(self) -> str:
        return f"Grid({self.shape}, periodic={self.periodic})"


@jax.tree_util.register_static
class _MeshGrid(Grid):
    """The grid whose axes are mesh axes. Two such grids are equal if their arguments are."""

    comm: Any

    def __init__(self, shape: Any, *, periodic: Any = False, comm: None = None) -> None:
        self.comm = (shape,) if isinstance(shape, str) else tuple(shape)
        if comm is not None or not all(isinstance(name, str) for name in self.comm):
            raise TypeError(
                f"mpijax: a grid of mesh axes takes only their names as shape, not {shape!r} with "
                f"comm={comm!r}"
            )
        self.periodic = _periodic_flags(periodic, len(self.comm))

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return tuple(choose(name).size for name in self.comm)

    @property
    def coords(self) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(choose(name).rank for name in self.comm)

    def axis(self, axis: int) -> Any:
        return self.comm[checks.axis_in(axis, "axis", len(self.comm))]

    def exchange(self, x: PyTree, width: int | Sequence[int] = 1) -> PyTree:
        ndim = len(self.comm)
        halo = halos.Halo(_widths(width, ndim), (0,) * 2 * ndim, periodic=self.periodic)
        return _exchange(x, halo, comm=choose(self.comm))

    def slices(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            "mpijax: a grid of mesh axes has no slices, gather or scatter. Split and join the "
            f"global array with in_specs and out_specs of P{self.comm} in shard_map."
        )

    gather = scatter = slices

    def free(self) -> None:
        pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _MeshGrid) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.comm, self.periodic))

    def __repr__(self) -> str:
        return f"Grid({self.comm}, periodic={self.periodic})"


@public("halo")
def _exchange(x: PyTree, halo: halos.Halo, *, comm: CommLike) -> PyTree:
    for leaf in jax.tree.leaves(x := as_arrays(x)):
        if leaf.ndim < halo.own_axes or any(
            n < 3 * width for n, width in zip(leaf.shape, halo.widths, strict=False)
        ):
            raise ValueError(
                f"mpijax: x has shape {leaf.shape}, but for width={halo.widths} its first "
                f"{halo.own_axes} axes need that many ghost cells at each end, and at least as "
                "many interior cells. Pad the block, or use fewer ranks along the short axis."
            )
    return halos.exchange(plan_for("exchange", comm, halo), x)


def _flatten_grid_axes(block: Array, ndim: int) -> Array:
    """Merges the first ``ndim`` axes, so that blocks of any shape can travel as rows."""
    return block.reshape(math.prod(block.shape[:ndim]), *block.shape[ndim:])


@public("grid", "lengths", "root")
def _gather(x: PyTree, grid: Grid, lengths: Shape, root: int, *, comm: Comm) -> PyTree:
    shapes, ndim = [*map(_block_shape, grid._blocks(lengths))], len(lengths)
    for leaf in jax.tree.leaves(x := as_arrays(x)):
        if leaf.shape[:ndim] != shapes[comm.rank]:
            raise ValueError(
                f"mpijax: x has shape {leaf.shape}, but this rank's block of {lengths} is "
                f"{shapes[comm.rank]}. Leave the ghost cells out."
            )
    counts = [*map(math.prod, shapes)]

    def join(cells: Array) -> Array:
        if comm.rank != root:  # The cells are zeros here, so their order does not matter.
            return cells.reshape(*lengths, *cells.shape[1:])
        parts = zip(jax.lax.split(cells, counts), shapes, strict=True)
        blocks = [part.reshape(*shape, *cells.shape[1:]) for part, shape in parts]
        for axis, n in reversed(list(enumerate(grid.shape))):
            blocks = [
                jax.lax.concatenate(blocks[i : i + n], axis) for i in range(0, len(blocks), n)
            ]
        return blocks[0]

    cells = jax.tree.map(lambda leaf: _flatten_grid_axes(leaf, ndim), x)
    return jax.tree.map(join, gatherv(cells, counts, root, comm=comm))


@public("grid", "root")
def _scatter(x: PyTree, grid: Grid, root: int, *, comm: Comm) -> PyTree:
    x, ndim = placeholders.thaw(x, "x"), len(grid.shape)
    lengths = {grid._checked_shape(leaf.shape, "the shape of x") for leaf in jax.tree.leaves(x)}
    if len(lengths) != 1:
        raise ValueError(
            f"mpijax: x must hold arrays whose first {ndim} axes have the same lengths, "
            f"but the lengths are {sorted(lengths)}"
        )
    blocks = grid._blocks(*lengths)

    def in_rank_order(leaf: Array) -> Array:
        if comm.rank != root:  # Only the shape matters here, because the values are not sent.
            return _flatten_grid_axes(leaf, ndim)
        return jnp.concatenate([_flatten_grid_axes(leaf[block], ndim) for block in blocks])

    counts = [math.prod(_block_shape(block)) for block in blocks]
    cells = scatterv(jax.tree.map(in_rank_order, x), counts, root, comm=comm)
    return jax.tree.map(
        lambda leaf: leaf.reshape(*_block_shape(blocks[comm.rank]), *leaf.shape[1:]),
        cells,
    )
