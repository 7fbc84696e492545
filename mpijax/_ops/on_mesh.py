"""Implements the collectives with XLA's own collectives, for the shards inside ``shard_map``.

Each function here is the ``on_mesh`` rule of the ``Operation`` that has its name. All shards run
one program with the same shapes, so a shard that is not the root gets zeros of the root's shape.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._primitive.plan import Plan
from .._spmd import loops
from .._spmd.axes import AxisComm, as_varying, checks_varying_axes, varying_axes
from .folds import Arrays, Fold, as_received, as_sent, by_chunks, fold_of

# Up to this many bytes from all ranks together, every rank gathers the operands and folds them.
# That takes one collective instead of the two of `by_chunks`.
_MAX_GATHERED_BYTES = 256 << 10


def _axes(plan: Plan[Any]) -> AxisComm:
    return cast(AxisComm, plan.comm)


def _packed(plan: Plan[Any], collective: Callable[[Array], Array], leaves: Arrays) -> list[Array]:
    """Applies a collective to leaves of shape (rows, ...), in one call for each type of leaf.

    XLA's CPU back end would not combine the calls by itself.
    """
    results, groups = list(leaves), collections.defaultdict(list)
    for i, leaf in enumerate(leaves if _axes(plan) else ()):
        # A leaf that explicit mesh axes split cannot be flattened, so it travels alone.
        is_split = any(jax.typeof(leaf).sharding.spec)
        groups[i if is_split else (leaf.dtype, varying_axes(leaf))].append(i)
    for group in groups.values():
        if len(group) == 1:
            results[group[0]] = collective(leaves[group[0]])
            continue
        widths = [int(np.prod(leaves[i].shape[1:])) for i in group]
        parts = [leaves[i].reshape(len(leaves[i]), n) for i, n in zip(group, widths, strict=True)]
        arrived = collective(lax.concatenate(parts, 1))
        for i, part in zip(group, lax.split(arrived, widths, 1), strict=True):
            results[i] = part.reshape(len(arrived), *leaves[i].shape[1:])
    return results


def _each(plan: Plan[Any], collective: Callable[[Array], Array], leaves: Arrays) -> list[Array]:
    """Like ``_packed``, for a collective that keeps the shapes of leaves without rows."""
    rows = _packed(plan, collective, [lax.expand_dims(leaf, [0]) for leaf in leaves])
    return [lax.squeeze(row, [0]) for row in rows]


def _where(condition: Any, leaves: Arrays) -> list[Array]:
    """Returns the leaves on the shards on which ``condition`` holds, and zeros on the others."""
    return [jnp.where(condition, leaf, jnp.zeros((), leaf.dtype)) for leaf in leaves]


def only_on_root(plan: Plan[Any], leaves: Arrays) -> list[Array]:
    return _where(plan.comm.rank == plan.options.root, leaves)


def allgather(plan: Plan[Any], leaves: Arrays) -> Arrays:
    names, is_checked = tuple(_axes(plan)), checks_varying_axes()

    def gathered(row: Array) -> Array:
        if is_checked and not varying_axes(row) & set(names):  # All shards have the same row.
            return jnp.broadcast_to(row, (plan.comm.size, *row.shape[1:]))
        kind = "invarying" if is_checked else "varying"
        return lax.all_gather(as_varying(row, names), names, tiled=True, to=kind)

    return _packed(plan, gathered, leaves)


def alltoall(plan: Plan[Any], leaves: Arrays) -> Arrays:
    names = tuple(_axes(plan))
    return _packed(plan, lambda x: lax.all_to_all(as_varying(x, names), names, 0, 0), leaves)


def gather(plan: Plan[Any], leaves: Arrays) -> Arrays:
    return only_on_root(plan, allgather(plan, leaves))


def _from_root(plan: Plan[Any], rows: Array) -> Array:
    return lax.slice_in_dim(rows, plan.options.root, plan.options.root + 1)


def scatter(plan: Plan[Any], leaves: Arrays) -> Arrays:
    return [_from_root(plan, rows) for rows in alltoall(plan, leaves)]


def _folded(plan: Plan[Any], leaves: Arrays, folds: Sequence[Fold]) -> Arrays:
    """Folds each leaf over the ranks, and returns the results on all ranks."""
    size = plan.comm.size
    if size * sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) > _MAX_GATHERED_BYTES:
        moves = (functools.partial(move, plan) for move in (alltoall, allgather))
        return by_chunks(leaves, folds, size, *moves)
    gathered = allgather(plan, [lax.expand_dims(leaf, [0]) for leaf in leaves])
    return [lax.squeeze(fold.function(x), [0]) for fold, x in zip(folds, gathered, strict=True)]


def bcast(plan: Plan[Any], leaves: Arrays) -> Arrays:
    # A sum of the root's value and zeros would be simpler, but would not preserve every bit.
    return _folded(plan, leaves, [Fold(functools.partial(_from_root, plan))] * len(leaves))


def _shifted(plan: Plan[Any], leaves: Arrays, offset: int, periodic: bool) -> Arrays:
    """Sends the leaves to the rank ``offset`` places above. A rank without a source gets zeros."""
    names, size = _axes(plan), plan.comm.size
    pairs = [(r, (r + offset) % size) for r in range(size) if periodic or 0 <= r + offset < size]
    if not pairs:
        return _where(False, leaves)
    # ppermute needs the axes in the order of the mesh, so renumber the ranks for that order.
    mesh_order = [name for name in jax.sharding.get_abstract_mesh().axis_names if name in names]
    ordered = tuple(mesh_order if len(mesh_order) == len(names) else names)
    grid = np.arange(size).reshape([lax.axis_size(name) for name in ordered])
    numbers = grid.transpose([ordered.index(name) for name in names]).ravel().tolist()
    pairs = [(numbers[source], numbers[dest]) for source, dest in pairs]
    return _each(plan, lambda x: lax.ppermute(as_varying(x, names), ordered, pairs), leaves)


def shift(plan: Plan[Any], leaves: Arrays) -> Arrays:
    return _shifted(plan, leaves, plan.options.offset, plan.options.periodic)


def alltoallv(plan: Plan[Any], operands: Arrays) -> Arrays:
    """Passes every rank's rows around the ring, and each rank keeps the rows that are meant for it.

    XLA's ragged all-to-all does not run on CPUs. Rows beyond the capacity are dropped, because
    nothing can raise here, so only ``resample`` uses this rule, whose rows always fit.
    """
    *leaves, send_counts = operands
    size, rank, capacity = plan.comm.size, plan.comm.rank, plan.options.rows
    (counts,) = allgather(plan, [send_counts[None]])
    received = counts[:, rank]
    read_from = (jnp.cumsum(counts, 1) - counts)[:, rank]
    write_to = jnp.cumsum(received) - received

    def step(state: Any, source: Array) -> Any:
        passing, results = state
        place = jnp.arange(capacity) - write_to[source]
        is_new = (place >= 0) & (place < received[source])

        def keep(rows: Array, result: Array) -> Array:
            taken = jnp.take(rows, read_from[source] + place, 0, mode="clip")
            return jnp.where(lax.expand_dims(is_new, range(1, rows.ndim)), taken, result)

        return _shifted(plan, passing, 1, True), list(map(keep, passing, results))

    empty = [jnp.zeros((capacity, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    _, results = loops.scan(step, (leaves, empty), (rank - jnp.arange(size)) % size)
    return [*results, received.astype(int)]


@functools.partial(jax.jit, static_argnums=0)
def _fold_rows(op: str, rows: Array) -> Array:
    return fold_of(op).function(rows)


def _fold_for(op: str) -> Fold:
    """Returns the fold with the named operator, for a program that may have x64 disabled."""

    def function(rows: Array) -> Array:
        with jax.enable_x64(True):
            return _fold_rows(op, rows)

    return fold_of(op)._replace(function=function)


def _reduced(
    plan: Plan[Any],
    leaves: Arrays,
    add: Callable[[Arrays], Arrays],
    fold: Callable[[Arrays, list[Fold]], Arrays],
) -> Arrays:
    """Reduces the sums among the leaves with ``add``, and the other leaves with ``fold``.

    XLA's own maximum and minimum lose NaN, and have no order for complex numbers.
    """
    kinds = list(map(as_sent, plan.options.ops, (leaf.dtype for leaf in leaves)))
    values = [leaf.astype(dtype) for leaf, (_, dtype) in zip(leaves, kinds, strict=True)]
    sums = [i for i, (op, dtype) in enumerate(kinds) if op == "sum" and dtype != jnp.bool_]
    others = [i for i in range(len(values)) if i not in sums]
    results = [
        *add([values[i] for i in sums]),
        *fold([values[i] for i in others], [_fold_for(kinds[i][0]) for i in others]),
    ]
    for i, result in zip(sums + others, results, strict=True):
        values[i] = as_received(plan.options.ops[i], result, leaves[i].dtype, plan.comm.size)
    return values


def add(plan: Plan[Any], leaves: Arrays) -> Arrays:
    """Returns the plain sum of each leaf over the ranks."""
    names = tuple(_axes(plan))
    return _each(plan, lambda x: lax.psum(as_varying(x, names), names), leaves)


def allreduce(plan: Plan[Any], leaves: Arrays) -> Arrays:
    return _reduced(plan, leaves, functools.partial(add, plan), functools.partial(_folded, plan))


def reduce(plan: Plan[Any], leaves: Arrays) -> Arrays:
    return only_on_root(plan, allreduce(plan, leaves))


def reduce_scatter(plan: Plan[Any], leaves: Arrays) -> Arrays:
    names = tuple(_axes(plan))

    def add(rows: Array) -> Array:
        return lax.psum_scatter(as_varying(rows, names), names, tiled=True)

    def fold(leaves: Arrays, folds: list[Fold]) -> Arrays:
        return [f.function(rows) for f, rows in zip(folds, alltoall(plan, leaves), strict=True)]

    return _reduced(plan, leaves, functools.partial(_packed, plan, add), fold)


def scan(plan: Plan[Any], leaves: Arrays) -> Arrays:
    """Computes the prefixes by recursive doubling, in about log2(size) shifts."""
    size, direction = plan.comm.size, -1 if plan.options.reverse else 1
    position = size - 1 - plan.comm.rank if plan.options.reverse else plan.comm.rank

    def prefixes(leaves: Arrays, folds: list[Fold]) -> Arrays:
        for distance in (1 << i for i in range((size - 1).bit_length())):
            earlier = _shifted(plan, leaves, direction * distance, False)
            leaves = [
                jnp.where(position >= distance, fold.function(jnp.stack([a, b]))[0], b)
                for fold, a, b in zip(folds, earlier, leaves, strict=True)
            ]
        return _shifted(plan, leaves, direction, False) if plan.options.exclusive else leaves

    def add(leaves: Arrays) -> Arrays:
        return prefixes(leaves, [Fold(lambda pair: pair[:1] + pair[1:])] * len(leaves))

    return _reduced(plan, leaves, add, prefixes)
