"""The static description of one call: the only parameter of every primitive."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from .._runtime.communicator import Comm


class Phase(enum.IntEnum):
    """Which part of a derivative a call carries. Calls of different phases never match."""

    VALUE = 0
    TANGENT = 1
    COTANGENT = 2


class Options:
    """The static arguments of one family of operations, as a frozen dataclass."""

    num_sent: int = 0  # the leading leaves that have no result
    own_axes: int = 0  # the leading axes of a leaf, along which ranks may have other lengths

    def shared(self) -> list[str]:
        """In words, what all ranks must agree on."""
        return []

    def attributes(self, plan: "Plan[Any]") -> dict[str, Any]:
        """What the handler reads, by name: integers, sequences of them, and strings."""
        return {}

    def select(self, leaves: Sequence[int]) -> Self:
        """For the same call on some of the leaves."""
        return self


def in_words(**values: Any) -> list[str]:
    """Those that are set, as "root=0" or "periodic"."""
    given = {n: value for n, value in values.items() if value is not None and value is not False}
    return [name if value is True else f"{name}={value}" for name, value in given.items()]


Family = TypeVar("Family", bound=Options)
Other = TypeVar("Other", bound=Options)


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Family]):
    name: str  # of the call, in messages
    comm: Comm
    site: str
    options: Family
    phase: Phase = Phase.VALUE
    labels: tuple[str, ...] = ()  # each leaf's path in the pytree
    remark: str = ""  # other arguments that all ranks must agree on, as text
    function: str = ""  # the public one that the user called, for profiles

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def using(self, options: Other) -> "Plan[Other]":
        """The same call of the user's, carried by an operation of another family."""
        return self.replace(options=options)  # type: ignore[return-value]

    def but(self, **changes: Any) -> Self:
        """With some options changed."""
        return self.replace(options=dataclasses.replace(self.options, **changes))  # type: ignore[type-var]

    def select(self, leaves: Sequence[int]) -> Self:
        labels = tuple(self.labels[i] for i in leaves)
        return self.replace(labels=labels, options=self.options.select(leaves))

    def shared(self) -> list[str]:
        return [*self.options.shared(), *filter(None, [self.remark])]

    def __repr__(self) -> str:
        return f"{self.name}({', '.join([*self.shared(), f'comm={self.comm._id}'])})"


NO_OPTIONS = Options()
