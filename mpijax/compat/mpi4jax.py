"""The interface of mpi4jax 0.9: its arguments, its results off the root, and its derivatives."""

import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from mpi4py import MPI

from .. import collectives, p2p
from .._arrays.leaves import check_integers_fit
from .._ops import operators
from .._ops import reduce as reducing
from .._ops.envelopes import ANY_SOURCE, ANY_TAG, Status
from .._primitive.eager import collective, public
from .._primitive.operation import Operation, plan_for
from ..comm import CommLike, resolve
from ..config import config, parse

__version__ = "0.9.1"
__all__ = [
    "allgather",
    "allreduce",
    "alltoall",
    "barrier",
    "bcast",
    "gather",
    "has_cuda_support",
    "has_sycl_support",
    "recv",
    "reduce",
    "scan",
    "scatter",
    "send",
    "sendrecv",
]

_NO_TOKEN = object()


def _refuse_token(token: Any) -> None:
    if token is not _NO_TOKEN:
        raise RuntimeError("mpijax: calls run in program order; remove the token argument")


def _array(x: Any) -> Array:
    check_integers_fit(x, "x")
    return jnp.asarray(x)


_user_operators: dict[int, Callable[[Array, Array], Array]] = {}


def _operator(op: MPI.Op) -> Any:
    """A name, or for a user-defined operator a function that calls it on the host."""
    if not isinstance(op, MPI.Op):
        raise TypeError(f"mpijax: op must be an mpi4py operator such as MPI.SUM, not {op!r}")
    if op.is_predefined:
        return operators.name_of(op)

    def on_host(left: Any, right: Any) -> np.ndarray:
        result = np.array(right)
        op.Reduce_local(np.array(left).ravel(), result.reshape(-1))
        return result

    def user_defined(left: Array, right: Array) -> Array:
        like = jax.ShapeDtypeStruct(right.shape, right.dtype)
        return jax.pure_callback(on_host, like, left, right, vmap_method="broadcast_all")

    # The same function each time, so that it compiles once. It keeps `op` and its id alive.
    return _user_operators.setdefault(id(op), user_defined)


# In mpi4jax's convention a sum over the ranks and the identity are each other's transposes.
_sum: Operation = Operation("allreduce", transpose=lambda plan, cts, _: _identity.bind(plan, cts))
_identity: Operation = Operation.identity(
    "transposed_sum", lambda plan, cts, _: _sum.bind(plan, cts)
)


@public()
def _allreduce_sum(x: Array, *, comm: CommLike) -> Array:
    return reducing.reduce_with(_sum, plan_for("allreduce", comm, reducing.Reduction()), x, "sum")


@collective
def allreduce(x: Any, op: MPI.Op, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """The reduction, on every rank. The transpose of a sum is the identity."""
    _refuse_token(token)
    if (op := _operator(op)) == "sum":
        return _allreduce_sum(_array(x), comm=comm)
    return collectives.allreduce(_array(x), op, comm=comm)


@collective
def allgather(x: Any, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """The ranks' arrays, stacked."""
    _refuse_token(token)
    return collectives.allgather(_array(x), comm=comm)


@collective
def alltoall(x: Any, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Sends row i to rank i."""
    _refuse_token(token)
    return collectives.alltoall(_array(x), comm=comm)


@collective
def barrier(*, comm: CommLike = None, token: Any = _NO_TOKEN) -> None:
    """Waits for all ranks."""
    _refuse_token(token)
    collectives.barrier(comm=comm)


@collective
def bcast(x: Any, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """The root's array."""
    _refuse_token(token)
    return collectives.bcast(_array(x), root, comm=comm)


@collective
def gather(x: Any, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """The ranks' arrays, stacked, on the root. The others get their ``x`` back."""
    _refuse_token(token)
    rows = collectives.gather(_array(x), root, comm=comm)
    return rows if resolve(comm).rank == root else x


@collective
def reduce(
    x: Any, op: MPI.Op, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN
) -> Array:
    """The reduction, on the root. The others get their ``x`` back."""
    _refuse_token(token)
    total = collectives.reduce(_array(x), _operator(op), root, comm=comm)
    return total if resolve(comm).rank == root else x


@collective
def scan(x: Any, op: MPI.Op, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """The reduction over the ranks up to and including this one."""
    _refuse_token(token)
    return collectives.scan(_array(x), _operator(op), comm=comm)


@collective
def scatter(x: Any, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """This rank's row of the root's array. The others pass an array like one row."""
    _refuse_token(token)
    x, comm = _array(x), resolve(comm)
    whole = x if comm.rank == root else jax.ShapeDtypeStruct((comm.size, *x.shape), x.dtype)
    return collectives.scatter(whole, root, comm=comm)


def send(x: Any, dest: int, *, tag: int = 0, comm: CommLike = None, token: Any = _NO_TOKEN) -> None:
    """Sends an array."""
    _refuse_token(token)
    p2p.send(_array(x), dest, tag=tag, comm=comm)


def _wildcards(source: int, tag: int) -> tuple[Any, Any]:
    return (
        ANY_SOURCE if source == MPI.ANY_SOURCE else source,
        ANY_TAG if tag == MPI.ANY_TAG else tag,
    )


def _report(status: MPI.Status | None, received: Array, found: Status) -> Array:
    """Fills the user's status object when the call runs."""
    size = received.size * received.dtype.itemsize

    def fill(source: Any, tag: Any) -> None:
        assert status is not None
        status.source, status.tag, status.error = int(source), int(tag), MPI.SUCCESS
        status.Set_elements(MPI.BYTE, 0 if source == MPI.PROC_NULL else size)

    if status is not None and isinstance(found.source, jax.core.Tracer):
        jax.debug.callback(fill, *found, ordered=True)
    elif status is not None:
        fill(*found)
    return received


def recv(
    x: Any,
    source: int = MPI.ANY_SOURCE,
    *,
    tag: int = MPI.ANY_TAG,
    comm: CommLike = None,
    status: MPI.Status | None = None,
    token: Any = _NO_TOKEN,
) -> Array:
    """Receives an array like ``x``."""
    _refuse_token(token)
    source, tag = _wildcards(source, tag)
    return _report(status, *p2p.recv(_array(x), source, tag=tag, return_status=True, comm=comm))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _exchange(x: Array, like: Array, peers: dict[str, Any], tags: dict[str, Any]) -> Any:
    return p2p.sendrecv(x, like=like, return_status=True, **peers, **tags)


@_exchange.defjvp
def _exchange_jvp(peers: dict[str, Any], tags: dict[str, Any], primals: Any, tangents: Any) -> Any:
    """The default tag is a wildcard, so derivatives take a fixed one and rely on their order."""
    result = _exchange(*primals, peers, tags)
    dot = p2p.sendrecv(tangents[0], like=tangents[1], **peers)
    return result, (dot, Status(*[np.zeros((), jax.dtypes.float0)] * 2))  # type: ignore[arg-type]


def sendrecv(
    sendbuf: Any,
    recvbuf: Any,
    source: int,
    dest: int,
    *,
    sendtag: int = 0,
    recvtag: int = MPI.ANY_TAG,
    comm: CommLike = None,
    status: MPI.Status | None = None,
    token: Any = _NO_TOKEN,
) -> Array:
    """Sends ``sendbuf``, and receives an array like ``recvbuf``."""
    _refuse_token(token)
    source, recvtag = _wildcards(source, recvtag)
    peers, tags = (
        {"source": source, "dest": dest, "comm": comm},
        {"tag": sendtag, "recv_tag": recvtag},
    )
    return _report(status, *_exchange(_array(sendbuf), jnp.asarray(recvbuf), peers, tags))


def has_cuda_support() -> bool:
    """Always true: every build opens CUDA at run time."""
    return True


def has_sycl_support() -> bool:
    """Always false."""
    return False


def _variable(name: str) -> bool | None:
    return parse("log", os.environ[name], name) if os.environ.get(name) else None


if _variable("MPI4JAX_DEBUG"):
    config.log = True
if (_aware := _variable("MPI4JAX_USE_CUDA_MPI")) is not None and config.gpu_transport == "auto":
    config.gpu_transport = "mpi" if _aware else "staged"
