"""MPI's collective operations, for arrays that have the same shape on every rank.

Each function sends all leaves of a pytree in one call, and works eagerly and under JAX's
transformations. All ranks of the communicator must make the same calls in the same order. The
underlying operations exchange *rows*, one per rank along a leading axis, so most of the code here
converts between that layout and the ``axis`` and ``tiled`` arguments.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._arrays import placeholders, static_leaves
from ._arrays.leaves import PyTree, as_arrays, check_arrays, widened
from ._ops import move, on_mesh, operators
from ._ops import reduce as reducing
from ._ops.operators import fold, is_function
from ._ops.reduce import Reduction, reduce_with
from ._platform import checks
from ._primitive import lazy_zeros
from ._primitive.eager import public
from ._primitive.operation import Operation, plan_for
from ._primitive.plan import Plan
from ._spmd.axes import MESHES, AnyComm, AxisComm, choose, root_in
from .comm import CommLike


def _as_row(x: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.expand_dims(leaf, [0]), x)


def _only_row(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.squeeze(leaf, [0]), rows)


def _split(leaf: Array, size: int, axis: int, tiled: bool, argument: str = "axis") -> Array:
    """Splits ``axis`` into one row per rank. ``argument`` names the axis in error messages."""
    axis = checks.axis_in(axis, argument, leaf.ndim)
    length = leaf.shape[axis]
    if length % size if tiled else length != size:
        raise ValueError(
            f"mpijax: {argument}={axis} of x has length {length}, but that length must be "
            f"{'a multiple of ' if tiled else ''}the number of ranks, {size}. Use tiled=True to "
            "split a longer axis into equal parts, and scatterv or alltoallv for unequal parts."
        )
    if tiled:
        leaf = leaf.reshape(*leaf.shape[:axis], size, length // size, *leaf.shape[axis + 1 :])
    return jnp.moveaxis(leaf, axis, 0)


def _join(rows: Array, axis: int, tiled: bool, argument: str = "axis") -> Array:
    """Stacks one row per rank along ``axis``, or with ``tiled`` concatenates the rows."""
    axis = checks.axis_in(axis, argument, rows.ndim - bool(tiled))
    stacked = jnp.moveaxis(rows, 0, axis)
    if not tiled:
        return stacked
    shape = stacked.shape
    return stacked.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def _describe_axes(x: PyTree, tiled: bool, adds_axis: bool = False, **axes: int) -> str:
    """Returns the axis arguments as text, which the ranks compare to detect mismatched calls.

    Negative axes are normalised first, so that equivalent arguments match. An axis that is out of
    range raises here, before anything is sent. ``adds_axis`` says that the axis refers to a stacked
    result, which has one more dimension than ``x`` unless it is tiled.
    """
    parts = []
    for name, axis in axes.items():
        ndims = [leaf.ndim + (adds_axis and not tiled) for leaf in jax.tree.leaves(x)]
        normalised = sorted({checks.axis_in(axis, name, ndim) for ndim in ndims})
        parts += [f"{name}={each}" for each in normalised if each]
    return ", ".join(parts + ["tiled"] * bool(tiled))


def _collect_for_fold(op: Any, operation: Operation, plan: Plan, rows: PyTree) -> PyTree:
    """Moves the ranks' rows to where the user's function ``op`` will reduce them.

    The kernels cannot call a JAX function, so ``operation`` only moves the data and the caller
    folds it. A digest of ``op`` joins the call's signature, so that ranks with different functions
    get a mismatch error.
    """
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    words = [*plan.but(root=None).shared(), operators.describe(op, row)]
    transfer = plan.using(move.Blocks(plan.options.root))
    return operation(transfer.replace(remark=", ".join(words)), rows)


@public("op")
def allreduce(x: PyTree, op: Any = "sum", *, comm: CommLike = None) -> PyTree:
    """Reduces ``x`` elementwise over all ranks, and returns the result on every rank.

    This is ``MPI_Allreduce``. Every rank gets the same bits. The result keeps the dtype of ``x``,
    and ``float16`` and ``bfloat16`` accumulate in ``float32``. The transpose of a sum or a mean is
    the same allreduce.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        op: The reduction operator: ``"sum"``, ``"mean"``, ``"prod"``, ``"max"``, ``"min"``,
            ``"logaddexp"``, ``"land"``, ``"lor"``, ``"lxor"``, ``"band"``, ``"bor"``, ``"bxor"``,
            or the matching ``mpi4py.MPI`` constant. It may also be an associative JAX function of
            two arrays, which is folded over each leaf in rank order.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree with the structure, shapes and dtypes of ``x``.

    Raises:
        ValueError: If ``op`` is not an operator.
        TypeError: If ``op`` does not support the dtype of a leaf.

    Communication:
        One collective, which carries all leaves of ``x``. If ``op`` is a function, the collective
        is an allgather, which needs the memory of ``x`` once per rank.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.allreduce(x).tolist()
        [4, 6]
        >>> jax.jit(lambda x: mpijax.allreduce(x, "max"))(x).tolist()
        [3, 4]
    """
    plan, x = plan_for("allreduce", comm, Reduction()), as_arrays(x)
    if not is_function(op):
        return reduce_with(reducing.allreduce, plan, x, op)
    return jax.tree.map(
        functools.partial(fold, op), _collect_for_fold(op, move.allgather, plan, _as_row(x))
    )


@lazy_zeros.with_lazy_zeros
@public("op", "root")
def reduce(x: PyTree, op: Any = "sum", root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Reduces ``x`` elementwise over all ranks, and returns the result on the root.

    This is ``MPI_Reduce``. The transpose of a sum is ``bcast``.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        op: The reduction operator, as for ``allreduce``.
        root: The rank that receives the result.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree with the shapes and dtypes of ``x``. It holds the reduction on the root, and zeros
        on the other ranks.

    Communication:
        One collective, which carries all leaves of ``x``. If ``op`` is a function, the collective
        is a gather.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.reduce(x).tolist()  # rank 1 gets [0, 0]
        [4, 6]
    """
    plan, x = plan_for("reduce", comm, Reduction(root=root_in(comm, root))), as_arrays(x)
    if not is_function(op):
        return reduce_with(reducing.reduce, plan, x, op)

    def finish(rows: Array) -> Any:
        if isinstance(plan.comm, AxisComm):
            return on_mesh.only_on_root(plan, [fold(op, rows)])[0]
        return fold(op, rows) if len(rows) else lazy_zeros.zeros_from(rows, rows.shape[1:])

    return jax.tree.map(finish, _collect_for_fold(op, move.gather, plan, _as_row(x)))


@public("root")
def _bcast(x: PyTree, root: int, *, comm: CommLike) -> PyTree:
    return move.bcast(plan_for("bcast", comm, move.Blocks(root_in(comm, root))), as_arrays(x))


def bcast(x: PyTree, root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Broadcasts the root's ``x`` to every rank.

    This is ``MPI_Bcast``. Its transpose is a ``reduce`` that sums.

    Args:
        x: A pytree of arrays or Python scalars. The other ranks pass any values with the root's
            shapes and dtypes. Leaves that are functions, as in an Equinox model, are not sent and
            are returned unchanged. Use ``bcast_object`` for other Python objects.
        root: The rank whose values are sent.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree like ``x`` with the root's values. Python scalars become arrays.

    Communication:
        One collective, which carries the root's arrays.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.bcast(x, root=1).tolist()
        [3, 4]
    """
    if isinstance(x, Array):
        return _bcast(x, root, comm=comm)
    functions = static_leaves.StaticLeaves(x, static_leaves.is_function)
    return functions.rejoin(_bcast(functions.rest, root, comm=comm))


@public("axis", "tiled")
def allgather(x: PyTree, *, axis: int = 0, tiled: bool = False, comm: CommLike = None) -> PyTree:
    """Gathers every rank's ``x`` on every rank, in rank order.

    This is ``MPI_Allgather``, with the axis arguments of ``jax.lax.all_gather``. Its transpose is
    ``reduce_scatter``. Use ``allgatherv`` if the ranks hold different numbers of rows.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        axis: The axis of the result along which the ranks' arrays are joined.
        tiled: If False, the arrays are stacked along a new axis. If True, they are concatenated
            along an existing axis.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree like ``x``. Each leaf has a new axis of length ``comm.size`` at ``axis``, or with
        ``tiled`` is ``comm.size`` times as long along ``axis``.

    Communication:
        One collective, in which every rank receives every other rank's ``x``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.allgather(x).tolist()
        [[1, 2], [3, 4]]
        >>> mpijax.allgather(x, tiled=True).tolist()
        [1, 2, 3, 4]
    """
    x = as_arrays(x)
    plan = plan_for(
        "allgather", comm, move.Blocks(), remark=_describe_axes(x, tiled, adds_axis=True, axis=axis)
    )
    return jax.tree.map(lambda rows: _join(rows, axis, tiled), move.allgather(plan, _as_row(x)))


@lazy_zeros.with_lazy_zeros
@public("root", "axis", "tiled")
def gather(
    x: PyTree, root: int = 0, *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> PyTree:
    """Gathers every rank's ``x`` on the root, in rank order.

    This is ``MPI_Gather``. Its transpose is ``scatter``.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        root: The rank that receives the arrays.
        axis: The axis of the result along which the ranks' arrays are joined.
        tiled: If False, the arrays are stacked along a new axis. If True, they are concatenated
            along an existing axis.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        On the root, what ``allgather`` would return. The other ranks get zeros of the same shapes,
        which take no memory unless they are used.

    Communication:
        One collective, in which the root receives every other rank's ``x``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.gather(x).tolist()  # rank 1 gets [[0, 0], [0, 0]]
        [[1, 2], [3, 4]]
    """
    x = as_arrays(x)
    plan = plan_for(
        "gather",
        comm,
        move.Blocks(root_in(comm, root)),
        remark=_describe_axes(x, tiled, adds_axis=True, axis=axis),
    )
    join = functools.partial(_join, axis=axis, tiled=tiled)

    def finish(rows: Array) -> Any:
        if len(rows):
            return join(rows)
        all_rows = jax.ShapeDtypeStruct((plan.comm.size, *rows.shape[1:]), rows.dtype)
        return lazy_zeros.zeros_from(rows, jax.eval_shape(join, all_rows).shape)

    return jax.tree.map(finish, move.gather(plan, _as_row(x)))


def _is_known_not_to_be_root(comm: AnyComm, root: int) -> bool:
    """Returns whether this rank's program is not the root's. All shards run the root's program."""
    return not isinstance(comm, AxisComm) and comm.rank != root


def scatter_rows(plan: Plan, rows: PyTree) -> PyTree:
    """Scatters the root's rows. The other ranks' rows are dropped, so XLA need not build them."""
    if _is_known_not_to_be_root(plan.comm, plan.options.root):
        rows = jax.tree.map(lambda leaf: lax.slice_in_dim(leaf, 0, 0), rows)
    return move.scatter(plan, rows)


@public("root", "axis", "tiled")
def _scatter(x: PyTree, root: int, axis: int, tiled: bool, *, comm: CommLike) -> PyTree:
    x = placeholders.thaw(x, "x")
    plan = plan_for(
        "scatter",
        comm,
        move.Blocks(root_in(comm, root)),
        remark=_describe_axes(x, tiled, axis=axis),
    )
    rows = jax.tree.map(lambda leaf: _split(leaf, plan.comm.size, axis, tiled), x)
    return _only_row(scatter_rows(plan, rows))


def root_operand(x: PyTree, root: int, comm: CommLike) -> PyTree:
    """Prepares the ``x`` of a scatter to be an argument of a jitted function.

    The root must pass arrays. The other ranks may pass ``jax.ShapeDtypeStruct`` objects, which
    become static placeholders.
    """
    if not isinstance(comm, MESHES) and _is_known_not_to_be_root(
        choose(comm), checks.integer(root, "root")
    ):
        return placeholders.freeze(x)
    check_arrays(x, "the root's x")
    return x


def scatter(
    x: PyTree, root: int = 0, *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> PyTree:
    """Splits the root's ``x`` along an axis, and sends part ``i`` to rank ``i``.

    This is ``MPI_Scatter``. Its transpose is ``gather``. Use ``scatterv`` for unequal parts.

    Args:
        x: A pytree of arrays. All ranks pass the root's shapes and dtypes, but ranks other than the
            root may pass ``jax.ShapeDtypeStruct`` objects in place of arrays.
        root: The rank whose ``x`` is split.
        axis: The axis to split.
        tiled: If False, ``axis`` must have length ``comm.size``, and is removed. If True, its
            length must be a multiple of ``comm.size``, and the axis is kept.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree like ``x``. Each leaf lacks ``axis``, or with ``tiled`` has that length divided by
        ``comm.size``.

    Raises:
        ValueError: If the length of ``axis`` does not fit the number of ranks.

    Communication:
        One collective, in which every rank receives its own part from the root.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.scatter(x, root=1).tolist()  # rank 1 gets 4
        3
    """
    return _scatter(root_operand(x, root, comm), root, axis, tiled, comm=comm)


@public("op", "axis", "tiled")
def reduce_scatter(
    x: PyTree, op: Any = "sum", *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> PyTree:
    """Reduces ``x`` elementwise over all ranks, and returns part ``i`` of the result on rank ``i``.

    This is ``MPI_Reduce_scatter_block``, or for a sum ``jax.lax.psum_scatter``. The transpose of a
    sum is ``allgather``.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        op: The reduction operator, as for ``allreduce``.
        axis: The axis along which the result is split.
        tiled: If False, ``axis`` must have length ``comm.size``, and is removed. If True, its
            length must be a multiple of ``comm.size``, and the axis is kept.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree like ``x``. Each leaf lacks ``axis``, or with ``tiled`` has that length divided by
        ``comm.size``.

    Raises:
        ValueError: If the length of ``axis`` does not fit the number of ranks.

    Communication:
        One collective, which carries all leaves of ``x``. If ``op`` is a function, the collective
        is an all-to-all.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.reduce_scatter(x).tolist()  # rank 1 gets 6
        4
    """
    x = as_arrays(x)
    plan = plan_for("reduce_scatter", comm, Reduction(), remark=_describe_axes(x, tiled, axis=axis))
    rows = jax.tree.map(lambda leaf: _split(leaf, plan.comm.size, axis, tiled), x)
    if not is_function(op):
        return _only_row(reduce_with(reducing.reduce_scatter, plan, rows, op))
    return jax.tree.map(
        functools.partial(fold, op), _collect_for_fold(op, move.alltoall, plan, rows)
    )


@public("split_axis", "concat_axis", "tiled")
def alltoall(
    x: PyTree,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    tiled: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """Sends part ``i`` of ``x`` to rank ``i``, and joins the received parts in rank order.

    This is ``MPI_Alltoall``, with the axis arguments of ``jax.lax.all_to_all``. Its transpose is
    the reverse exchange. Use ``alltoallv`` for unequal parts.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        split_axis: The axis of ``x`` to split into one part per rank.
        concat_axis: The axis of the result along which the received parts are joined.
        tiled: If False, ``split_axis`` must have length ``comm.size``, and the parts are stacked.
            If True, its length must be a multiple of ``comm.size``, and the parts are concatenated.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree like ``x``. Each leaf loses ``split_axis`` and gains an axis of length
        ``comm.size`` at ``concat_axis``. With ``tiled``, the length of ``split_axis`` is instead
        divided by ``comm.size``, and the length of ``concat_axis`` is multiplied by it.

    Raises:
        ValueError: If the length of ``split_axis`` does not fit the number of ranks.

    Communication:
        One collective, in which every rank sends one part to every other rank.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.alltoall(x).tolist()  # rank 1 gets [2, 4]
        [1, 3]
    """
    x = as_arrays(x)
    remark = _describe_axes(x, tiled, split_axis=split_axis, concat_axis=concat_axis)
    plan = plan_for("alltoall", comm, move.Blocks(), remark=remark)
    rows = jax.tree.map(
        lambda leaf: _split(leaf, plan.comm.size, split_axis, tiled, "split_axis"), x
    )
    arrived = move.alltoall(plan, rows)
    return jax.tree.map(lambda leaf: _join(leaf, concat_axis, tiled, "concat_axis"), arrived)


@public("op", "exclusive")
def scan(
    x: PyTree,
    op: Any = "sum",
    *,
    exclusive: bool = False,
    identity: Any = None,
    comm: CommLike = None,
) -> PyTree:
    """Computes a prefix reduction: rank ``i`` gets the reduction of ``x`` over ranks 0 to ``i``.

    This is ``MPI_Scan``, or with ``exclusive`` ``MPI_Exscan``. It is unrelated to ``jax.lax.scan``.
    The transpose of a sum is the scan in reverse rank order.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        op: The reduction operator, as for ``allreduce``.
        exclusive: Whether to leave out each rank's own ``x``, so that rank ``i`` gets the reduction
            over ranks 0 to ``i - 1``.
        identity: The result of an exclusive scan on rank 0, broadcast to every leaf. The default is
            the identity element of a named operator.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        A pytree with the structure, shapes and dtypes of ``x``.

    Raises:
        ValueError: If the scan is exclusive, ``op`` is a function, and ``identity`` is None.

    Communication:
        One collective, which carries all leaves of ``x``. If ``op`` is a function, the collective
        is an allgather.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.scan(x).tolist()  # rank 1 gets [4, 6]
        [1, 2]
        >>> mpijax.scan(x, exclusive=True).tolist()  # rank 1 gets [1, 2]
        [0, 0]
    """
    plan, x = plan_for("scan", comm, Reduction(exclusive=bool(exclusive))), as_arrays(x)
    count = plan.comm.rank + (not exclusive)
    if is_function(op):
        if exclusive and identity is None:
            raise ValueError(
                "mpijax: an exclusive scan with a function as op needs identity=, the value to "
                "return on rank 0"
            )

        def fold_prefix(rows: Array) -> Array:
            prefix = fold(op, rows, count)
            # The `where` keeps the result dependent on `x`, so that JAX differentiates the call
            # on rank 0 as it does on the other ranks.
            return (
                jnp.where(count > 0, prefix, jnp.asarray(identity, rows.dtype))
                if exclusive
                else prefix
            )

        return jax.tree.map(fold_prefix, _collect_for_fold(op, move.allgather, plan, _as_row(x)))
    if isinstance(op, str) and op == "mean":
        jax.tree.map(functools.partial(operators.check_dtype, op), x)
        totals = reduce_with(
            reducing.scan, plan.replace(remark="mean"), jax.tree.map(widened, x), "sum"
        )
        prefixes = jax.tree.map(
            lambda total, leaf: (total / jnp.maximum(count, 1)).astype(leaf.dtype), totals, x
        )
    else:
        prefixes = reduce_with(reducing.scan, plan, x, op)
    if not exclusive or (isinstance(count, int) and count > 0):
        return prefixes

    def add_identity(prefix: Array) -> Array:
        """Adds the identity to rank 0's zeros, so that the result still depends on ``x``."""
        name = operators.name_of(op)
        first = operators.identity(name, prefix.dtype) if identity is None else identity
        first = jnp.broadcast_to(jnp.asarray(first, prefix.dtype), prefix.shape)
        return prefix + jnp.where(count > 0, jnp.zeros_like(first), first)

    return jax.tree.map(add_identity, prefixes)


@public()
def barrier(*, comm: CommLike = None) -> None:
    """Waits until all ranks have reached this call.

    This is ``MPI_Barrier``. Under ``jit`` it is ordered with the program's other mpijax calls, and
    not with its local computation.

    Args:
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Communication:
        One collective, which carries no data.
    """
    move.barrier(plan_for("barrier", comm), ())
