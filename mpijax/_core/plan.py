"""The static description of one call: the only parameter of every primitive."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

from ..comm import Comm


class Phase(enum.IntEnum):
    """Which part of a derivative a call carries. Calls of different phases never match."""

    VALUE = 0
    TANGENT = 1
    COTANGENT = 2


class Bound(enum.IntEnum):
    """What it means when a bounded count is above its limit. The handler has the messages."""

    COUNT = 0
    INDEX = 1  # which also needs at least one entry
    TAIL = 2
    WEIGHTS = 3


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str  # the function that the user called
    comm: Comm
    site: str
    phase: Phase = Phase.VALUE

    # By leaf.
    labels: tuple[str, ...] = ()  # the path in the pytree
    ops: tuple[str, ...] = ()

    # The same on all ranks.
    root: int | None = None
    counts: tuple[int, ...] | None = None  # rows by rank; None for one each
    offset: int | None = None
    periodic: bool = False
    exclusive: bool = False
    reverse: bool = False
    bound: Bound = Bound.COUNT
    remark: str = ""  # other arguments, as text

    # This rank's own.
    capacity: int = 0
    num_sent: int = 0  # leading leaves that have no result
    any_source: bool = False
    any_tag: bool = False

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    def select(self, leaves: Sequence[int]) -> "Plan":
        """The same call on some of the leaves."""
        return self.replace(
            labels=tuple(self.labels[i] for i in leaves),
            ops=tuple(self.ops[i] for i in leaves) if self.ops else (),
            num_sent=sum(i < self.num_sent for i in leaves),
        )

    def using(self, op: str) -> "Plan":
        return self.replace(ops=(op,) * len(self.labels))

    def rows(self, rank: int) -> int:
        return 1 if self.counts is None else self.counts[rank]

    def all_rows(self) -> int:
        return self.comm.size if self.counts is None else sum(self.counts)

    def options(self) -> list[str]:
        """What all ranks must agree on, beside the leaves."""
        ops = "/".join(self.ops if len(set(self.ops)) > 1 else self.ops[:1])
        values = {
            "op": ops or None,
            "root": self.root,
            "counts": self.counts,
            "offset": self.offset,
        }
        return [
            *(f"{name}={value}" for name, value in values.items() if value is not None),
            *(flag for flag in ("periodic", "exclusive", "reverse") if getattr(self, flag)),
            *filter(None, [self.remark]),
        ]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join([*self.options(), f'comm={self.comm._id}'])})"
