"""The collectives that move data unchanged.

The transposes of ``bcast`` and ``allgather`` are sums, so reduce.py supplies those two.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from .._primitive.operation import Arrays, Forward, Operation, Shape
from .._primitive.plan import Options, Plan, in_words


@dataclasses.dataclass(frozen=True)
class Blocks(Options):
    """Who holds which rows."""

    root: int | None = None
    counts: tuple[int, ...] | None = None  # rows by rank; None for one each

    def rows(self, rank: int) -> int:
        return 1 if self.counts is None else self.counts[rank]

    def shared(self) -> list[str]:
        return in_words(root=self.root, counts=self.counts)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        return {"root": self.root, "counts": self.counts}


@dataclasses.dataclass(frozen=True)
class Shift(Options):
    offset: int
    periodic: bool

    def shared(self) -> list[str]:
        return in_words(offset=self.offset, periodic=self.periodic)

    def attributes(self, plan: Plan) -> dict[str, Any]:
        rank, size, nobody = plan.comm.rank, plan.comm.size, -1
        peers = {"dest": rank + self.offset, "source": rank - self.offset}
        return {
            name: peer % size if self.periodic or 0 <= peer < size else nobody
            for name, peer in peers.items()
        }


@dataclasses.dataclass(frozen=True)
class Capacity(Options):
    """The rows of an alltoallv's result, which are each rank's own choice."""

    rows: int


def _gathered_shape(plan: Plan[Blocks], shape: Shape) -> Shape:
    """Off the root there are no rows."""
    receives = plan.options.root in (None, plan.comm.rank)
    return (sum(map(plan.options.rows, range(plan.comm.size))) if receives else 0, *shape[1:])


def _transpose_alltoallv(plan: Plan[Capacity], cotangents: Arrays, forward: Forward) -> Arrays:
    received = alltoall.bind(plan.using(Blocks()).replace(labels=("",)), forward.controls)
    back = plan.using(Capacity(forward.avals[0].shape[0]))
    return alltoallv.bind(back, [*cotangents, *received])[:-1]


barrier = Operation("barrier")

bcast = Operation("bcast")

allgather = Operation("allgather", shape=_gathered_shape, by_rows=True)

gather: Operation = Operation(
    "gather",
    shape=_gathered_shape,
    transpose=lambda plan, cts, _: scatter.bind(plan, cts),
    by_rows=True,
)

scatter: Operation = Operation(
    "scatter",
    shape=lambda plan, shape: (plan.options.rows(plan.comm.rank), *shape[1:]),
    transpose=lambda plan, cts, _: gather.bind(plan, cts),
    by_rows=True,
)

alltoall: Operation = Operation(
    "alltoall",
    shape=lambda plan, shape: shape,
    transpose=lambda plan, cts, _: alltoall.bind(plan, cts),
    by_rows=True,
)

alltoallv: Operation = Operation(
    "alltoallv",
    shape=lambda plan, shape: (plan.options.rows, *shape[1:]),
    transpose=_transpose_alltoallv,
    num_controls=1,
    reports=lambda plan: [jax.core.ShapedArray((plan.comm.size,), jnp.result_type(int))],
    by_rows=True,
)

shift: Operation = Operation(
    "shift",
    shape=lambda plan, shape: shape,
    transpose=lambda plan, cts, _: shift.bind(plan.but(offset=-plan.options.offset), cts),
)
