"""Collectives in which the ranks hold different numbers of rows.

Rows are the entries along the first axis of every leaf. JAX needs static shapes, so the counts must
be known while tracing. The exception is ``alltoallv``, which pads its result instead.
"""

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
from ._primitive.eager import public
from ._primitive.operation import plan_for
from ._primitive.plan import Plan
from ._spmd.axes import AnyComm, root_in
from .collectives import root_operand, scatter_rows
from .comm import Comm, CommLike, resolve
from .objects import allgather_int
from .partitions import Partition

Counts = Sequence[int] | Partition


def _static_counts(counts: Any, comm: CommLike, argument: str = "counts") -> tuple[int, ...]:
    """Validates ``counts``, and returns one Python integer per rank."""
    size, counts = resolve(comm).size, counts.counts if isinstance(counts, Partition) else counts
    if any(isinstance(count, jax.core.Tracer) for count in jax.tree.leaves(counts)):
        raise TypeError(
            f"mpijax: {argument} must be known while tracing, because the shape of the "
            "result depends on it. Only alltoallv takes traced counts."
        )
    if np.shape(counts) != (size,):
        raise ValueError(
            f"mpijax: {argument}={counts} must have one entry for each of the {size} ranks"
        )
    return tuple(checks.within(count, argument, 0, 2**63) for count in np.asarray(counts).tolist())


def _given_or_gathered_counts(
    name: str, x: PyTree, counts: Counts | None, comm: CommLike
) -> tuple[int, ...]:
    """Returns ``counts``, or if it is None, gathers the row counts in an eager collective."""
    if counts is not None:
        return _static_counts(counts, comm)
    if not is_eager():
        raise TypeError(
            f"mpijax: under jit or another transformation {name} needs counts, because they set "
            "the shape of its result. Split the rows with mpijax.partition(n), and pass the "
            "partition as counts."
        )
    check_arrays(x, "x")
    rows = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(x)} or {(0,)}
    if len(rows) != 1 or () in rows:
        raise ValueError("mpijax: all arrays in x must have a first axis, of the same length")
    return tuple(allgather_int(f"{name}(the counts)", rows.pop()[0], resolve(comm)))


def _check_rows(x: PyTree, rows: int, reason: str) -> None:
    """Raises unless every leaf has ``rows`` rows. ``reason`` ends the error message."""
    for leaf in jax.tree.leaves(x):
        if leaf.shape[:1] != (rows,):
            raise ValueError(f"mpijax: x has shape {leaf.shape}, but needs {rows} rows, {reason}")


def _checked_local_rows(x: PyTree, plan: Plan) -> PyTree:
    """Returns ``x`` as arrays, after checking that it has as many rows as this rank's count."""
    _check_rows(
        x := as_arrays(x), plan.options.rows(plan.comm.rank), f"as counts[{plan.comm.rank}] says"
    )
    return x


@public("counts")
def _allgatherv(x: PyTree, counts: tuple[int, ...], *, comm: CommLike) -> PyTree:
    plan = plan_for("allgatherv", resolve(comm), move.Blocks(counts=counts))
    return move.allgather(plan, _checked_local_rows(x, plan))


def allgatherv(x: PyTree, counts: Counts | None = None, *, comm: CommLike = None) -> PyTree:
    """Concatenates every rank's rows on every rank, where the numbers of rows may differ.

    This is ``MPI_Allgatherv``.

    Args:
        x: A pytree of arrays with this rank's rows along the first axis of every leaf. The other
            axes and the dtypes must be the same on all ranks.
        counts: The number of rows on each rank, as a sequence of integers or a ``Partition``. The
            counts cannot be traced, and must be the same on all ranks. An eager call may leave them
            out.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A pytree like ``x``, whose leaves have ``sum(counts)`` rows in rank order.

    Raises:
        TypeError: If ``counts`` is traced, or is None under a JAX transformation.
        ValueError: If ``x`` does not have ``counts[comm.rank]`` rows.

    Communication:
        One collective, in which every rank receives every other rank's rows. Without ``counts``,
        another collective gathers the counts first.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1], [2, 3]][mpijax.rank()])
        >>> mpijax.allgatherv(x, counts=(1, 2)).tolist()
        [1, 2, 3]
    """
    return _allgatherv(x, _given_or_gathered_counts("allgatherv", x, counts, comm), comm=comm)


@lazy_zeros.with_lazy_zeros
@public("counts", "root")
def _gatherv(x: PyTree, counts: tuple[int, ...], root: int, *, comm: CommLike) -> PyTree:
    plan = plan_for("gatherv", resolve(comm), move.Blocks(root_in(comm, root), counts))
    rows = move.gather(plan, _checked_local_rows(x, plan))
    if plan.comm.rank == plan.options.root:
        return rows
    return jax.tree.map(
        lambda leaf: lazy_zeros.zeros_from(leaf, (sum(counts), *leaf.shape[1:])), rows
    )


def gatherv(
    x: PyTree, counts: Counts | None = None, root: int = 0, *, comm: CommLike = None
) -> PyTree:
    """Concatenates every rank's rows on the root, where the numbers of rows may differ.

    This is ``MPI_Gatherv``. Its transpose is ``scatterv``.

    Args:
        x: A pytree of arrays with this rank's rows along the first axis of every leaf. The other
            axes and the dtypes must be the same on all ranks.
        counts: The number of rows on each rank, as a sequence of integers or a ``Partition``. The
            counts cannot be traced, and must be the same on all ranks. An eager call may leave them
            out.
        root: The rank that receives the rows.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A pytree like ``x``, whose leaves have ``sum(counts)`` rows. The root gets the ranks' rows
        in rank order, and the other ranks get zeros.

    Raises:
        TypeError: If ``counts`` is traced, or is None under a JAX transformation.
        ValueError: If ``x`` does not have ``counts[comm.rank]`` rows.

    Communication:
        One collective, in which the root receives every other rank's rows. Without ``counts``,
        another collective gathers the counts first.
    """
    return _gatherv(x, _given_or_gathered_counts("gatherv", x, counts, comm), root, comm=comm)


@public("counts", "root")
def _scatterv(x: PyTree, counts: tuple[int, ...], root: int, *, comm: CommLike) -> PyTree:
    _check_rows(
        x := placeholders.thaw(x, "x"),
        sum(counts),
        "the sum of counts. All ranks pass the root's shape.",
    )
    return scatter_rows(
        plan_for("scatterv", resolve(comm), move.Blocks(root_in(comm, root), counts)), x
    )


def scatterv(x: PyTree, counts: Counts, root: int = 0, *, comm: CommLike = None) -> PyTree:
    """Splits the root's rows in order, and sends ``counts[i]`` of them to rank ``i``.

    This is ``MPI_Scatterv``. Its transpose is ``gatherv``.

    Args:
        x: A pytree of arrays with ``sum(counts)`` rows. All ranks pass the root's shapes and
            dtypes, but ranks other than the root may pass ``jax.ShapeDtypeStruct`` objects.
        counts: The number of rows on each rank, as a sequence of integers or a ``Partition``. The
            counts cannot be traced, and must be the same on all ranks.
        root: The rank whose ``x`` is split.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A pytree like ``x``, whose leaves have ``counts[comm.rank]`` rows.

    Raises:
        TypeError: If ``counts`` is traced.
        ValueError: If ``x`` does not have ``sum(counts)`` rows.

    Communication:
        One collective, in which every rank receives its own rows from the root.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> mpijax.scatterv(jnp.arange(5), mpijax.partition(5)).tolist()  # rank 1 gets [3, 4]
        [0, 1, 2]
    """
    return _scatterv(root_operand(x, root, comm), _static_counts(counts, comm), root, comm=comm)


@public("capacity")
def alltoallv(
    x: PyTree, send_counts: Any, *, capacity: int, comm: CommLike = None
) -> tuple[PyTree, Array]:
    """Splits the rows of ``x`` in order, and sends ``send_counts[i]`` of them to rank ``i``.

    This is ``MPI_Alltoallv``, except that the receivers need not know the counts. The counts may be
    traced, so new counts do not recompile the program. The transpose is the reverse exchange.

    Args:
        x: A pytree of arrays with this rank's rows along the first axis of every leaf. The other
            axes and the dtypes must be the same on all ranks. The number of rows may differ between
            ranks.
        send_counts: The number of rows to send to each rank, as integers of shape ``(comm.size,)``.
        capacity: The static number of rows of this rank's result. It may differ between ranks.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A pair ``(y, recv_counts)``. ``y`` is a pytree like ``x`` with ``capacity`` rows, which are
        the received rows in rank order, followed by zeros. ``recv_counts`` has shape
        ``(comm.size,)``, and holds the number of rows that came from each rank.

    Raises:
        jax.errors.JaxRuntimeError: On all ranks, if any rank would receive more rows than its
            ``capacity``. No rows are sent in that case.

    Communication:
        One collective call, which exchanges the counts and then the rows.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.arange(3) + 10 * mpijax.rank()
        >>> y, recv_counts = mpijax.alltoallv(x, jnp.array([1, 2]), capacity=4)
        >>> y.tolist(), recv_counts.tolist()  # rank 1 gets [1, 2, 11, 12] and [2, 2]
        ([0, 10, 0, 0], [1, 1])
    """
    capacity = checks.within(capacity, "capacity", 0, jnp.iinfo(jnp.result_type(int)).max + 1)
    return exchange_rows(x, send_counts, capacity, resolve(comm))


def exchange_rows(
    x: PyTree, send_counts: Any, capacity: int, comm: AnyComm
) -> tuple[PyTree, Array]:
    """Implements ``alltoallv``. Among mesh axes, the caller must ensure that the rows fit."""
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
    # Clip the new boundaries between ranks to this rank's range of rows. The differences are then
    # the numbers of rows to send to each rank.
    edges = np.clip([0, *itertools.accumulate(new_counts)], start, start + counts[comm.rank])
    plan = plan_for(
        "repartition",
        comm,
        move.Capacity(new_counts[comm.rank]),
        labels=leaves.labels,
        remark=f"counts={counts}, new_counts={new_counts}",
    )
    send_counts = as_control(np.diff(edges), "counts", (comm.size,))
    return leaves.form.rebuild(move.alltoallv.bind(plan, [*leaves.arrays, send_counts])[:-1])


def repartition(x: PyTree, counts: Counts, new_counts: Counts, *, comm: CommLike = None) -> PyTree:
    """Moves rows between ranks so that rank ``i`` holds ``new_counts[i]`` rows.

    The global order of the rows does not change.

    Args:
        x: A pytree of arrays with this rank's rows along the first axis of every leaf. The other
            axes and the dtypes must be the same on all ranks.
        counts: The number of rows on each rank, as a sequence of integers or a ``Partition``. The
            counts cannot be traced, and must be the same on all ranks.
        new_counts: The number of rows that each rank holds afterwards, in the same form.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A pytree like ``x``, whose leaves have ``new_counts[comm.rank]`` rows.

    Raises:
        TypeError: If ``counts`` or ``new_counts`` is traced.
        ValueError: If the two have different sums, or if ``x`` does not have ``counts[comm.rank]``
            rows.

    Communication:
        One ``alltoallv``, in which each row goes directly to its new rank.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1], [2, 3]][mpijax.rank()])
        >>> mpijax.repartition(x, (1, 2), (2, 1)).tolist()  # rank 1 gets [3]
        [1, 2]
    """
    old, new = _static_counts(counts, comm), _static_counts(new_counts, comm, "new_counts")
    if sum(old) != sum(new):
        raise ValueError(
            f"mpijax: new_counts add up to {sum(new)} rows, but must add up to {sum(old)}, "
            "like counts"
        )
    return _repartition(x, old, new, comm=resolve(comm))
