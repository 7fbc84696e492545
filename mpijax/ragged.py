"""Collectives in which the ranks have different numbers of rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ._arrays import placeholders
from ._arrays.leaves import Leaves, PyTree, as_arrays, as_control
from ._ops import move
from ._primitive import lazy_zeros
from ._primitive.eager import collective, public
from ._primitive.operation import plan_for
from ._primitive.plan import Plan
from ._runtime import checks
from ._runtime.communicator import root_in
from .collectives import root_operand, scatter_rows
from .comm import CommLike, resolve


def _static_counts(counts: Any, comm: CommLike) -> tuple[int, ...]:
    size = resolve(comm).size
    if any(isinstance(count, jax.core.Tracer) for count in jax.tree.leaves(counts)):
        raise TypeError("mpijax: counts must be known while tracing; alltoallv takes traced counts")
    if np.shape(counts) != (size,):
        raise ValueError(
            f"mpijax: counts={counts} must have one entry for each of the {size} ranks"
        )
    return tuple(checks.within(count, "counts", 0, 2**63) for count in np.asarray(counts).tolist())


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
def allgatherv(x: PyTree, counts: Sequence[int], *, comm: CommLike = None) -> PyTree:
    """Concatenates the ranks' rows, of which rank i has ``counts[i]``.

    ``allgatherv(array([1]) | array([2, 3]), counts=(1, 2))`` is ``array([1, 2, 3])`` on both.
    """
    return _allgatherv(x, _static_counts(counts, comm), comm=comm)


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
def gatherv(x: PyTree, counts: Sequence[int], root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Like ``allgatherv``, for the root alone. The others get zeros."""
    return _gatherv(x, _static_counts(counts, comm), root, comm=comm)


@public("counts", "root")
def _scatterv(x: PyTree, counts: tuple[int, ...], root: int, *, comm: CommLike) -> PyTree:
    _check_rows(x := placeholders.thaw(x, "x"), sum(counts), "the sum of counts, on every rank")
    return scatter_rows(plan_for("scatterv", comm, move.Blocks(root_in(comm, root), counts)), x)


@collective
def scatterv(x: PyTree, counts: Sequence[int], root: int = 0, *, comm: CommLike = None) -> PyTree:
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
