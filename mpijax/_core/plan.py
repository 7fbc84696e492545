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


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str  # the function that the user called
    comm: Comm
    site: str
    labels: tuple[str, ...] = ()  # by leaf: its path in the pytree
    ops: tuple[str, ...] = ()  # by leaf: the operator of a reduction
    phase: Phase = Phase.VALUE
    root: int | None = None

    def replace(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, **changes)

    def select(self, leaves: Sequence[int]) -> "Plan":
        """The same call on some of the leaves."""
        return self.replace(
            labels=tuple(self.labels[i] for i in leaves),
            ops=tuple(self.ops[i] for i in leaves) if self.ops else (),
        )

    def using(self, op: str) -> "Plan":
        return self.replace(ops=(op,) * len(self.labels))

    def options(self) -> dict[str, Any]:
        """What all ranks must agree on, beside the leaves."""
        ops = "/".join(self.ops if len(set(self.ops)) > 1 else self.ops[:1])
        options = {"op": ops or None, "root": self.root}
        return {name: value for name, value in options.items() if value is not None}

    def __repr__(self) -> str:
        options = (f"{name}={value}" for name, value in self.options().items())
        return f"{self.name}({', '.join([*options, f'comm={self.comm._id}'])})"
