"""Collectives in which the ranks have different numbers of rows."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import placeholders
from ._arrays.leaves import Leaves, PyTree, as_arrays, as_control, check_arrays
from ._jax.private import is_eager
from ._ops import move
from ._platform import checks
from ._primitive import lazy_zeros
from ._primitive.eager import collective, public
from ._primitive.operation import plan_for
from ._primitive.plan import Plan
from ._runtime.communicator import root_in
from .collectives import root_operand, scatter_rows
from .comm import Comm, CommLike, resolve
from .objects import gather_numbers
from .partitions import Partition

Counts = Sequence[int] | Partition


def _static_counts(counts: Any, comm: CommLike, argument: str = "counts") -> tuple[int, ...]:
    size, counts = resolve(comm).size, counts.counts if isinstance(counts, Partition) else counts
    if any(isinstance(count, jax.core.Tracer) for count in jax.tree.leaves(counts)):
        raise TypeError(
            f"mpijax: {argument} must be known while tracing; alltoallv takes traced counts"
        )
    if np.shape(counts) != (size,):
        raise ValueError(
            f"mpijax: {argument}={counts} must have one entry for each of the {size} ranks"
        )
    return tuple(checks.within(count, argument, 0, 2**63) for count in np.asarray(counts).tolist())


def _counts_for(name: str, x: PyTree, counts: Counts | None, comm: CommLike) -> tuple[int, ...]:
    if counts is not None:
        return _static_counts(counts, comm)
    if not is_eager():
        raise TypeError(
            f"mpijax: under jit or another transformation {name} needs counts, since they set the "
            "shape of its result. Split the rows by mpijax.partition(n), and pass its counts."
        )
    check_arrays(x, "x")
    rows = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(x)} or {(0,)}
    if len(rows) != 1 or () in rows:
        raise ValueError("mpijax: all arrays in x must have a first axis, of the same length")
    return tuple(gather_numbers(f"{name}(the counts)", rows.pop()[0], resolve(comm)))


def _check_rows(x: PyTree, rows: int, reason: str) -> None:
    for leaf in jax.tree.leaves(x):
        if leaf.shape[:1] != (rows,):
            raise ValueError(f"mpijax: x has shape {leaf.shape}, but needs {rows} rows, {reason}")


def _own_rows(x: PyTree, plan: Plan) -> PyTree:
    _check_rows(
        x := as_arrays(x), plan.options.rows(plan.comm.rank), f"as counts[{plan.comm.rank}] says"
    )
    return x


@public("counts")
def _allgatherv(x: PyTree, counts: tuple[int, ...], *, comm: CommLike) -> PyTree:
    plan = plan_for("allgatherv", comm, move.Blocks(counts=counts))
    return move.allgather(plan, _own_rows(x, plan))


@collective
def allgatherv(x: PyTree, counts: Counts | None = None, *, comm: CommLike = None) -> PyTree:
    """Concatenates the ranks' rows, of which rank i has ``counts[i]``.

    ``allgatherv(array([1]) | array([2, 3]), counts=(1, 2))`` is ``array([1, 2, 3])`` on both.
    An eager call may leave ``counts`` out.
    """
    return _allgatherv(x, _counts_for("allgatherv", x, counts, comm), comm=comm)


@lazy_zeros.with_lazy_zeros
@public("counts", "root")
def _gatherv(x: PyTree, counts: tuple[int, ...], root: int, *, comm: CommLike) -> PyTree:
    plan = plan_for("gatherv", comm, move.Blocks(root_in(comm, root), counts))
    rows = move.gather(plan, _own_rows(x, plan))
    if plan.comm.rank == plan.options.root:
        return rows
    return jax.tree.map(
        lambda leaf: lazy_zeros.zeros_from(leaf, (sum(counts), *leaf.shape[1:])), rows
    )


@collective
def gatherv(
    x: PyTree, counts: Counts | None = None, root: int = 0, *, comm: CommLike = None
) -> PyTree:
    """Like ``allgatherv``, for the root alone. The others get zeros."""
    return _gatherv(x, _counts_for("gatherv", x, counts, comm), root, comm=comm)


@public("counts", "root")
def _scatterv(x: PyTree, counts: tuple[int, ...], root: int, *, comm: CommLike) -> PyTree:
    _check_rows(x := placeholders.thaw(x, "x"), sum(counts), "the sum of counts, on every rank")
    return scatter_rows(plan_for("scatterv", comm, move.Blocks(root_in(comm, root), counts)), x)


@collective
def scatterv(x: PyTree, counts: Counts, root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Gives rank i the next ``counts[i]`` rows of the root's ``x``.

    All ranks pass the root's shape; off the root a ``jax.ShapeDtypeStruct`` will do.
    """
    return _scatterv(root_operand(x, root, comm), _static_counts(counts, comm), root, comm=comm)


@public("capacity")
def alltoallv(
    x: PyTree, send_counts: Any, *, capacity: int, comm: CommLike = None
) -> tuple[PyTree, Array]:
    """Sends rank i the next ``send_counts[i]`` rows of ``x``. The counts may be traced.

    Gives ``(y, recv_counts)``. ``y`` has ``capacity`` rows: those that arrived, in rank order, and
    then zeros. If more would arrive on any rank, all ranks raise and nothing is sent. The rows of
    ``x`` and ``capacity`` may differ between ranks.
    """
    capacity = checks.within(capacity, "capacity", 0, jnp.iinfo(jnp.result_type(int)).max + 1)
    plan, leaves = plan_for("alltoallv", comm, move.Capacity(capacity)), Leaves(x := as_arrays(x))
    if not leaves.arrays or jax.tree.leaves(x)[0].ndim == 0:
        raise ValueError("mpijax: x must hold at least one array, with rows along its first axis")
    _check_rows(x, len(leaves.arrays[0]), "like its first leaf")
    counts = as_control(send_counts, "send_counts", (plan.comm.size,))
    *rows, received = move.alltoallv.bind(
        plan.replace(labels=leaves.labels), [*leaves.arrays, counts]
    )
    return leaves.form.rebuild(rows), received


@public("counts", "new_counts")
def _repartition(
    x: PyTree, counts: tuple[int, ...], new_counts: tuple[int, ...], *, comm: Comm
) -> PyTree:
    _check_rows(x := as_arrays(x), counts[comm.rank], f"as counts[{comm.rank}] says")
    leaves, start = Leaves(x), sum(counts[: comm.rank])
    if not leaves.arrays:
        return x
    edges = np.clip([0, *itertools.accumulate(new_counts)], start, start + counts[comm.rank])
    plan = plan_for(
        "repartition",
        comm,
        move.Capacity(new_counts[comm.rank]),
        labels=leaves.labels,
        remark=f"counts={counts}, new_counts={new_counts}",
    )
    sent = as_control(np.diff(edges), "counts", (comm.size,))
    return leaves.form.rebuild(move.alltoallv.bind(plan, [*leaves.arrays, sent])[:-1])


@collective
def repartition(x: PyTree, counts: Counts, new_counts: Counts, *, comm: CommLike = None) -> PyTree:
    """Moves rows so that rank i has ``new_counts[i]`` in place of ``counts[i]``, in the same order.

    ``repartition(array([1, 2, 3]) | array([]), (3, 0), (2, 1))`` is ``array([1, 2]) | array([3])``.
    """
    old, new = _static_counts(counts, comm), _static_counts(new_counts, comm, "new_counts")
    if sum(old) != sum(new):
        raise ValueError(
            f"mpijax: new_counts add up to {sum(new)} rows, but must to {sum(old)}, like counts"
        )
    return _repartition(x, old, new, comm=resolve(comm))
