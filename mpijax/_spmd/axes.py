"""Defines ``AxisComm``, the communicator whose ranks are the shards inside ``shard_map``.

A call on an ``AxisComm`` becomes XLA's own collectives while it is traced, so it has no effect, no
token and no custom call. JAX's rules for those collectives then provide its transpose.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, get_abstract_mesh

from .._platform import checks
from .._runtime.communicator import Comm, CommLike, is_open, resolve, world

MESHES = (Mesh, AbstractMesh)


class AxisComm(tuple[Any, ...]):
    """The names of manual mesh axes. The shards along them are the ranks, in row-major order.

    Without any names there is one rank, and every collective is the identity.
    """

    @property
    def size(self) -> int:
        return lax.axis_size(tuple(self)) if self else 1

    @property
    def rank(self) -> Any:
        """The index of this shard, which is traced because all shards run the same program."""
        return lax.axis_index(tuple(self)) if self else 0


AnyComm: TypeAlias = Comm | AxisComm

ONE_RANK = AxisComm()


def devices_cover_job() -> bool:
    """Returns False if there are MPI ranks that JAX's devices know nothing about."""
    return not is_open() or world().size in (1, jax.process_count())


def check_devices_cover_job(alternative: str) -> None:
    """Raises if ``comm=None`` would silently leave out other ranks. ``alternative`` is the cure."""
    if not devices_cover_job():
        raise ValueError(
            f"mpijax: comm=None is ambiguous for arrays on several devices, because the "
            f"{world().size} MPI ranks are not the processes of jax.distributed. Pass "
            f"{alternative} to use only this process's devices, or start the job with mpijax-run."
        )


def _named_axes(names: Iterable[Any]) -> AxisComm:
    """Checks that each name is a distinct axis that is bound here, and returns the communicator."""
    comm = AxisComm(names)
    try:
        lax.axis_size(tuple(comm))
    except NameError:
        bound = ", ".join(map(repr, get_abstract_mesh().manual_axes)) or "none"
        raise ValueError(
            f"mpijax: comm={tuple(comm)} must name axes of an enclosing shard_map or pmap, but the "
            f"axes here are: {bound}. For a global array, leave comm out."
        ) from None
    if len(set(comm)) != len(comm):
        raise ValueError(f"mpijax: comm={tuple(comm)} names an axis twice")
    return comm


def choose(comm: CommLike) -> AnyComm:
    """Converts a ``comm=`` argument to either kind of communicator.

    Inside a ``shard_map`` on several devices, None and a mesh stand for all the manual axes.
    """
    if isinstance(comm, AxisComm):
        return comm
    if isinstance(comm, str | tuple | list):
        return _named_axes([comm] if isinstance(comm, str) else comm)
    if (mesh := get_abstract_mesh()).manual_axes:
        if comm is None and mesh.size > 1:
            check_devices_cover_job(f"comm={mesh.manual_axes}")
            return AxisComm(mesh.manual_axes)
        if isinstance(comm, MESHES):
            return AxisComm(mesh.manual_axes)
    return resolve(comm)


def root_in(comm: CommLike, root: Any) -> int:
    """Checks that ``root`` is a rank of ``comm``, and returns it as a Python integer."""
    return checks.member(root, "root", choose(comm).size)


def sum_before(values: Array, comm: AnyComm) -> Array:
    """Returns the sum of the entries of the earlier ranks, given one entry for each rank."""
    return jnp.sum(values, where=jnp.arange(comm.size) < comm.rank, dtype=values.dtype)


def varying_axes(x: Any) -> frozenset[Any]:
    """Returns the manual axes along which ``x`` may differ, as ``check_vma`` tracks them."""
    return (x if hasattr(x, "manual_axis_type") else jax.typeof(x)).manual_axis_type.varying


def checks_varying_axes() -> bool:
    """Returns whether the caller is inside a ``shard_map`` that has ``check_vma`` on."""
    names = get_abstract_mesh().manual_axes
    return bool(names) and bool(varying_axes(lax.axis_index(names[0])))


def as_varying(x: Array, names: Iterable[Any]) -> Array:
    """Returns ``x`` with a type that lets it differ along these axes. Nothing is sent."""
    wanted = set(names) - varying_axes(x)
    missing = tuple(name for name in get_abstract_mesh().manual_axes if name in wanted)
    return lax.pcast(x, missing, to="varying") if missing and checks_varying_axes() else x


def varying_like(tree: Any, like: Any) -> Any:
    """Applies ``as_varying`` to each leaf, with the axes of the matching leaf of ``like``."""
    return jax.tree.map(lambda x, other: as_varying(x, varying_axes(other)), tree, like)


def as_invariant(x: Array, comm: AnyComm) -> Array:
    """Returns a value that is the same on all ranks, with a type by which ``check_vma`` knows that.

    JAX has no cast in this direction, so it takes a collective where the type has to change.
    """
    if isinstance(comm, AxisComm) and varying_axes(x) & set(comm):
        return lax.psum(jnp.where(comm.rank == 0, x, 0), tuple(comm)).astype(x.dtype)
    return x
