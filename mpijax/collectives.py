"""Collective operations. In the examples, ``a | b`` is rank 0's value, then rank 1's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ._arrays import placeholders, static_leaves
from ._arrays.leaves import PyTree, as_arrays, check_arrays, widened
from ._ops import move, operators
from ._ops import reduce as reducing
from ._ops.operators import fold, is_function
from ._ops.reduce import Reduction, reduce_with
from ._platform import checks
from ._primitive import lazy_zeros
from ._primitive.eager import collective, public
from ._primitive.operation import Operation, plan_for
from ._primitive.plan import Plan
from ._runtime.communicator import root_in
from .comm import CommLike, resolve


def _as_row(x: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.expand_dims(leaf, [0]), x)


def _only_row(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.squeeze(leaf, [0]), rows)


def _split(leaf: Array, size: int, axis: int, tiled: bool, argument: str = "axis") -> Array:
    """One row for each rank."""
    axis = checks.axis_in(axis, argument, leaf.ndim)
    length = leaf.shape[axis]
    if length % size if tiled else length != size:
        raise ValueError(
            f"mpijax: {argument}={axis} of x has length {length}, but must have "
            f"{'a multiple of ' if tiled else ''}the number of ranks, {size}. "
            "Equal parts need tiled=True, and unequal ones scatterv or alltoallv."
        )
    if tiled:
        leaf = leaf.reshape(*leaf.shape[:axis], size, length // size, *leaf.shape[axis + 1 :])
    return jnp.moveaxis(leaf, axis, 0)


def _join(rows: Array, axis: int, tiled: bool, argument: str = "axis") -> Array:
    """The ranks' rows, stacked or concatenated."""
    axis = checks.axis_in(axis, argument, rows.ndim - bool(tiled))
    stacked = jnp.moveaxis(rows, 0, axis)
    if not tiled:
        return stacked
    shape = stacked.shape
    return stacked.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def _remark(x: PyTree, tiled: bool, stacks: bool = False, **axes: int) -> str:
    """The axes as the ranks compare them. A bad one raises here, before anything is sent."""
    parts = []
    for name, axis in axes.items():
        ndims = [leaf.ndim + (stacks and not tiled) for leaf in jax.tree.leaves(x)]
        counted = sorted({checks.axis_in(axis, name, ndim) for ndim in ndims})
        parts += [f"{name}={each}" for each in counted if each]
    return ", ".join(parts + ["tiled"] * bool(tiled))


def _move_for(op: Any, operation: Operation, plan: Plan, rows: PyTree) -> PyTree:
    """Brings together the rows that a function is to fold."""
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    words = [*plan.but(root=None).shared(), operators.describe(op, row)]
    moving = plan.using(move.Blocks(plan.options.root))
    return operation(moving.replace(remark=", ".join(words)), rows)


@public("op")
def allreduce(x: PyTree, op: Any = "sum", *, comm: CommLike = None) -> PyTree:
    """Combines the ranks' ``x`` element by element, and gives every rank the same bits.

    ``allreduce(array([1, 2]) | array([3, 4]))`` is ``array([4, 6])`` on both.
    """
    plan, x = plan_for("allreduce", comm, Reduction()), as_arrays(x)
    if not is_function(op):
        return reduce_with(reducing.allreduce, plan, x, op)
    return jax.tree.map(
        functools.partial(fold, op), _move_for(op, move.allgather, plan, _as_row(x))
    )


@lazy_zeros.with_lazy_zeros
@public("op", "root")
def reduce(x: PyTree, op: Any = "sum", root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Like ``allreduce``, for the root alone. ``reduce(1 | 2)`` is ``3 | 0``."""
    plan, x = plan_for("reduce", comm, Reduction(root=root_in(comm, root))), as_arrays(x)
    if not is_function(op):
        return reduce_with(reducing.reduce, plan, x, op)
    return jax.tree.map(
        lambda rows: fold(op, rows) if len(rows) else lazy_zeros.zeros_from(rows, rows.shape[1:]),
        _move_for(op, move.gather, plan, _as_row(x)),
    )


@public("root")
def _bcast(x: PyTree, root: int, *, comm: CommLike) -> PyTree:
    return move.bcast(plan_for("bcast", comm, move.Blocks(root_in(comm, root))), as_arrays(x))


def bcast(x: PyTree, root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Gives every rank the root's ``x``. The others pass any values of the same shape and dtype.

    Functions in ``x``, as in an Equinox model, stay as they are.
    """
    if isinstance(x, Array):
        return _bcast(x, root, comm=comm)
    functions = static_leaves.StaticLeaves(x, static_leaves.is_function)
    return functions.rejoin(_bcast(functions.rest, root, comm=comm))


@public("axis", "tiled")
def allgather(x: PyTree, *, axis: int = 0, tiled: bool = False, comm: CommLike = None) -> PyTree:
    """Stacks the ranks' ``x`` along a new ``axis``, or with ``tiled`` concatenates them along it.

    ``allgather(array([1, 2]) | array([3, 4]))`` is ``array([[1, 2], [3, 4]])`` on both.
    """
    x = as_arrays(x)
    plan = plan_for(
        "allgather", comm, move.Blocks(), remark=_remark(x, tiled, stacks=True, axis=axis)
    )
    return jax.tree.map(lambda rows: _join(rows, axis, tiled), move.allgather(plan, _as_row(x)))


@lazy_zeros.with_lazy_zeros
@public("root", "axis", "tiled")
def gather(
    x: PyTree, root: int = 0, *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> PyTree:
    """Like ``allgather``, for the root alone. The others get zeros, which are free unless used."""
    x = as_arrays(x)
    plan = plan_for(
        "gather",
        comm,
        move.Blocks(root_in(comm, root)),
        remark=_remark(x, tiled, stacks=True, axis=axis),
    )
    join = functools.partial(_join, axis=axis, tiled=tiled)

    def finish(rows: Array) -> Any:
        if plan.comm.rank == plan.options.root:
            return join(rows)
        whole = jax.ShapeDtypeStruct((plan.comm.size, *rows.shape[1:]), rows.dtype)
        return lazy_zeros.zeros_from(rows, jax.eval_shape(join, whole).shape)

    return jax.tree.map(finish, move.gather(plan, _as_row(x)))


def scatter_rows(plan: Plan, rows: PyTree) -> PyTree:
    if plan.comm.rank != plan.options.root:
        rows = jax.tree.map(lambda leaf: lax.slice_in_dim(leaf, 0, 0), rows)
    return move.scatter(plan, rows)


@public("root", "axis", "tiled")
def _scatter(x: PyTree, root: int, axis: int, tiled: bool, *, comm: CommLike) -> PyTree:
    x = placeholders.thaw(x, "x")
    plan = plan_for(
        "scatter", comm, move.Blocks(root_in(comm, root)), remark=_remark(x, tiled, axis=axis)
    )
    rows = jax.tree.map(lambda leaf: _split(leaf, plan.comm.size, axis, tiled), x)
    return _only_row(scatter_rows(plan, rows))


def root_operand(x: PyTree, root: int, comm: CommLike) -> PyTree:
    """``x`` as an argument of a jitted call. Only off the root may it be a mere shape."""
    if checks.integer(root, "root") != resolve(comm).rank:
        return placeholders.freeze(x)
    check_arrays(x, "the root's x")
    return x


@collective
def scatter(
    x: PyTree, root: int = 0, *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> PyTree:
    """Gives rank i entry i along ``axis`` of the root's ``x``, or with ``tiled`` the i-th part.

    All ranks pass the root's shape; off the root a ``jax.ShapeDtypeStruct`` will do.
    """
    return _scatter(root_operand(x, root, comm), root, axis, tiled, comm=comm)


@public("op", "axis", "tiled")
def reduce_scatter(
    x: PyTree, op: Any = "sum", *, axis: int = 0, tiled: bool = False, comm: CommLike = None
) -> PyTree:
    """Reduces, and gives rank i entry i along ``axis``, or with ``tiled`` the i-th part.

    ``reduce_scatter(array([1, 2]) | array([3, 4]))`` is ``4 | 6``.
    """
    x = as_arrays(x)
    plan = plan_for("reduce_scatter", comm, Reduction(), remark=_remark(x, tiled, axis=axis))
    rows = jax.tree.map(lambda leaf: _split(leaf, plan.comm.size, axis, tiled), x)
    if not is_function(op):
        return _only_row(reduce_with(reducing.reduce_scatter, plan, rows, op))
    return jax.tree.map(functools.partial(fold, op), _move_for(op, move.alltoall, plan, rows))


@public("split_axis", "concat_axis", "tiled")
def alltoall(
    x: PyTree,
    *,
    split_axis: int = 0,
    concat_axis: int = 0,
    tiled: bool = False,
    comm: CommLike = None,
) -> PyTree:
    """Sends part i along ``split_axis`` to rank i, and joins what arrives along ``concat_axis``.

    ``alltoall(array([1, 2]) | array([3, 4]))`` is ``array([1, 3]) | array([2, 4])``. The axes are
    as in ``jax.lax.all_to_all``.
    """
    x = as_arrays(x)
    remark = _remark(x, tiled, split_axis=split_axis, concat_axis=concat_axis)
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
    """Gives rank i the reduction over ranks 0 to i, or with ``exclusive`` over ranks 0 to i - 1.

    ``scan(1 | 2 | 3)`` is ``1 | 3 | 6``. An exclusive scan gives rank 0 ``identity``, which
    defaults to that of a named operator.
    """
    plan, x = plan_for("scan", comm, Reduction(exclusive=bool(exclusive))), as_arrays(x)
    count = plan.comm.rank + (not exclusive)
    if is_function(op):
        if exclusive and identity is None:
            raise ValueError("mpijax: an exclusive scan with a function as op needs identity=")

        def prefix(rows: Array) -> Array:
            if count:
                return fold(op, rows[:count])
            return jnp.where(False, rows[0], jnp.asarray(identity, rows.dtype))

        return jax.tree.map(prefix, _move_for(op, move.allgather, plan, _as_row(x)))
    if isinstance(op, str) and op == "mean":
        jax.tree.map(functools.partial(operators.check_dtype, op), x)
        totals = reduce_with(
            reducing.scan, plan.replace(remark="mean"), jax.tree.map(widened, x), "sum"
        )
        prefixes = jax.tree.map(
            lambda total, leaf: (total / max(count, 1)).astype(leaf.dtype), totals, x
        )
    else:
        prefixes = reduce_with(reducing.scan, plan, x, op)
    if count:
        return prefixes

    def start(zeros: Array) -> Array:
        """Added to the zeros that rank 0 gets, so that they still depend on its operand."""
        if identity is not None:
            return zeros + jnp.broadcast_to(jnp.asarray(identity, zeros.dtype), zeros.shape)
        return zeros + lax.full_like(zeros, operators.identity(operators.name_of(op), zeros.dtype))

    return jax.tree.map(start, prefixes)


@public()
def barrier(*, comm: CommLike = None) -> None:
    """Waits until all ranks have reached this call."""
    move.barrier(plan_for("barrier", comm), ())
