"""Defines ``Plan``, the static description of one call, a parameter of every primitive."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from .._runtime.communicator import Comm
from .._spmd.axes import AnyComm


class Phase(enum.IntEnum):
    """Which part of a derivative a call carries. Calls of different phases never match."""

    VALUE = 0
    TANGENT = 1
    COTANGENT = 2


class Options:
    """The base class for the static arguments of a family of operations, such as the reductions.

    Each subclass is a frozen dataclass, because the parameters of a primitive must be hashable.

    Attributes:
        num_sent: The number of leading leaves that are only sent, and so have no result.
        own_axes: The number of leading axes of each leaf whose lengths may differ between ranks.
    """

    num_sent: int = 0
    own_axes: int = 0

    def shared(self) -> list[str]:
        """Returns the options on which all ranks must agree, as text such as "root=0"."""
        return []

    def attributes(self, plan: "Plan[Any]") -> dict[str, Any]:
        """Returns the values that the C++ handler reads by name: ints, lists of ints, strings."""
        return {}

    def select(self, leaves: Sequence[int]) -> Self:
        """Returns the options for the same call on only the leaves with these indices."""
        return self


def in_words(**values: Any) -> list[str]:
    """Formats the values as "root=0", or as "periodic" for True. Leaves out None and False."""
    given = {n: value for n, value in values.items() if value is not None and value is not False}
    return [name if value is True else f"{name}={value}" for name, value in given.items()]


Family = TypeVar("Family", bound=Options)
Other = TypeVar("Other", bound=Options)


@dataclasses.dataclass(frozen=True)
class Plan(Generic[Family]):
    """Everything about one call that is known while tracing, other than its arrays.

    Attributes:
        name: The name of the call in error messages.
        comm: The communicator, of MPI's ranks or of mesh axes.
        site: The user's source line, as "file.py:12". It is empty in the program of an eager call.
        options: The static arguments of the operation's family.
        phase: Whether the call carries values, tangents or cotangents.
        labels: The path of each leaf in its pytree.
        remark: Further arguments on which all ranks must agree, as text.
        function: The public function that the user called, which profiles show.
    """

    name: str
    comm: AnyComm
    site: str
    options: Family
    phase: Phase = Phase.VALUE
    labels: tuple[str, ...] = ()
    remark: str = ""
    function: str = ""

    @property
    def mpi_comm(self) -> Comm:
        """The communicator of a call that has been bound as a primitive, and so is MPI's."""
        assert isinstance(self.comm, Comm)
        return self.comm

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def using(self, options: Other) -> "Plan[Other]":
        """Returns a copy with other options, so that another family can carry out the call."""
        return self.replace(options=options)  # type: ignore[return-value]

    def but(self, **changes: Any) -> Self:
        """Returns a copy with some fields of ``options`` changed."""
        return self.replace(options=dataclasses.replace(self.options, **changes))  # type: ignore[type-var]

    def select(self, leaves: Sequence[int]) -> Self:
        """Returns the plan for the same call on only the leaves with these indices."""
        labels = tuple(self.labels[i] for i in leaves)
        return self.replace(labels=labels, options=self.options.select(leaves))

    def shared(self) -> list[str]:
        """Returns all the static arguments on which the ranks must agree, as text."""
        return [*self.options.shared(), *filter(None, [self.remark])]

    def __repr__(self) -> str:
        comm = self.comm._id if isinstance(self.comm, Comm) else self.comm
        return f"{self.name}({', '.join([*self.shared(), f'comm={comm}'])})"


NO_OPTIONS = Options()
