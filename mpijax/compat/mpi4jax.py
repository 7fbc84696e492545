"""A drop-in replacement for mpi4jax 0.9, implemented with mpijax's operations.

The functions follow mpi4jax where it differs from mpijax: in their arguments, in what ranks other
than the root get, and in the derivative of a sum. Each takes one array rather than a pytree.
Importing this module applies ``MPI4JAX_DEBUG`` and ``MPI4JAX_USE_CUDA_MPI`` to mpijax's settings.
"""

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
from .._primitive import rejections
from .._primitive.eager import public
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


def _reject_token(token: Any) -> None:
    if token is not _NO_TOKEN:
        raise RuntimeError("mpijax: calls run in program order; remove the token argument")


def _array(x: Any) -> Array:
    check_integers_fit(x, "x")
    return jnp.asarray(x)


_user_operators: dict[int, Callable[[Array, Array], Array]] = {}


def _operator(op: MPI.Op) -> Any:
    """Converts an mpi4py operator to mpijax's name for it, or to a JAX function.

    A user-defined operator becomes a function that calls the operator on the host.
    """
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

    # Return the same function for every call with this operator, so that the call compiles once.
    # The function keeps `op` alive, so no other object can reuse its id.
    return _user_operators.setdefault(id(op), user_defined)


# In mpi4jax's convention, a sum over the ranks and the identity are each other's transposes. In
# mpijax's own convention the transpose of a sum is a sum, so these are separate operations.
_sum: Operation = Operation("allreduce", transpose=lambda plan, cts, _: _identity.bind(plan, cts))
_identity: Operation = Operation.identity(
    "transposed_sum", lambda plan, cts, _: _sum.bind(plan, cts)
)


@public()
def _allreduce_sum(x: Array, *, comm: CommLike) -> Array:
    return reducing.reduce_with(
        _sum, plan_for("allreduce", resolve(comm), reducing.Reduction()), x, "sum"
    )


def allreduce(x: Any, op: MPI.Op, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Reduces ``x`` elementwise over all ranks. As in mpi4jax, a sum transposes to the identity.

    Args:
        x: This rank's array.
        op: An mpi4py operator, such as ``MPI.SUM``.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        The reduction on every rank, with the shape of ``x``.

    Communication:
        One collective.
    """
    _reject_token(token)
    if (op := _operator(op)) == "sum":
        return _allreduce_sum(_array(x), comm=comm)
    return collectives.allreduce(_array(x), op, comm=comm)


def allgather(x: Any, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Gathers every rank's ``x`` on every rank.

    Args:
        x: This rank's array.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        An array of shape ``(comm.size, *x.shape)``.

    Communication:
        One collective.
    """
    _reject_token(token)
    return collectives.allgather(_array(x), comm=comm)


def alltoall(x: Any, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Sends row ``i`` of ``x`` to rank ``i``.

    Args:
        x: An array with one row per rank.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        An array with the shape of ``x``, whose row ``i`` came from rank ``i``.

    Communication:
        One collective.
    """
    _reject_token(token)
    return collectives.alltoall(_array(x), comm=comm)


def barrier(*, comm: CommLike = None, token: Any = _NO_TOKEN) -> None:
    """Waits until all ranks have reached this call.

    Args:
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Communication:
        One collective, which carries no data.
    """
    _reject_token(token)
    collectives.barrier(comm=comm)


def bcast(x: Any, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Broadcasts the root's ``x`` to every rank.

    Args:
        x: An array with the same shape and dtype on all ranks.
        root: The rank whose array is sent.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        The root's array.

    Communication:
        One collective.
    """
    _reject_token(token)
    return collectives.bcast(_array(x), root, comm=comm)


def gather(x: Any, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Gathers every rank's ``x`` on the root.

    Args:
        x: This rank's array.
        root: The rank that receives the arrays.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        An array of shape ``(comm.size, *x.shape)`` on the root, and ``x`` on the other ranks.

    Communication:
        One collective.
    """
    _reject_token(token)
    rows = collectives.gather(_array(x), root, comm=comm)
    return rows if resolve(comm).rank == root else x


def reduce(
    x: Any, op: MPI.Op, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN
) -> Array:
    """Reduces ``x`` elementwise over all ranks, and returns the result on the root.

    Args:
        x: This rank's array.
        op: An mpi4py operator, such as ``MPI.SUM``.
        root: The rank that receives the result.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        The reduction on the root, and ``x`` on the other ranks.

    Communication:
        One collective.
    """
    _reject_token(token)
    total = collectives.reduce(_array(x), _operator(op), root, comm=comm)
    return total if resolve(comm).rank == root else x


def scan(x: Any, op: MPI.Op, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Computes an inclusive prefix reduction over the ranks.

    Args:
        x: This rank's array.
        op: An mpi4py operator, such as ``MPI.SUM``.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        The reduction of ``x`` over the ranks up to and including this rank.

    Communication:
        One collective.
    """
    _reject_token(token)
    return collectives.scan(_array(x), _operator(op), comm=comm)


def scatter(x: Any, root: int, *, comm: CommLike = None, token: Any = _NO_TOKEN) -> Array:
    """Sends row ``i`` of the root's ``x`` to rank ``i``.

    Args:
        x: On the root, an array with one row per rank. The other ranks pass an array with the shape
            and dtype of one row.
        root: The rank whose array is split.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        This rank's row.

    Communication:
        One collective.
    """
    _reject_token(token)
    x, comm = _array(x), resolve(comm)
    # In mpi4jax the other ranks pass an array like one row, but mpijax needs the root's shape.
    rows = x if comm.rank == root else jax.ShapeDtypeStruct((comm.size, *x.shape), x.dtype)
    return collectives.scatter(rows, root, comm=comm)


def send(x: Any, dest: int, *, tag: int = 0, comm: CommLike = None, token: Any = _NO_TOKEN) -> None:
    """Sends ``x`` to another rank.

    Args:
        x: The array to send.
        dest: The rank to send to.
        tag: The tag of the message.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Communication:
        One point-to-point message.
    """
    _reject_token(token)
    p2p.send(_array(x), dest, tag=tag, comm=comm)


def _wildcards(source: int, tag: int) -> tuple[Any, Any]:
    """Replaces MPI's integer wildcards by mpijax's ``ANY_SOURCE`` and ``ANY_TAG``."""
    return (
        ANY_SOURCE if source == MPI.ANY_SOURCE else source,
        ANY_TAG if tag == MPI.ANY_TAG else tag,
    )


def _fill_status(status: MPI.Status | None, received: Array, envelope: Status) -> Array:
    """Returns ``received``, and copies ``envelope`` into the user's status when the call runs."""
    size = received.size * received.dtype.itemsize

    def fill(source: Any, tag: Any) -> None:
        assert status is not None
        status.source, status.tag, status.error = int(source), int(tag), MPI.SUCCESS
        status.Set_elements(MPI.BYTE, 0 if source == MPI.PROC_NULL else size)

    if status is not None and isinstance(envelope.source, jax.core.Tracer):
        jax.debug.callback(fill, *envelope, ordered=True)
    elif status is not None:
        fill(*envelope)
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
    """Receives an array from another rank.

    Args:
        x: An array with the shape and dtype of the message. Its values are not used.
        source: The rank to receive from, or ``MPI.ANY_SOURCE``.
        tag: The tag to match, or ``MPI.ANY_TAG``.
        status: An ``MPI.Status`` to fill in when the call runs.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        The received array.

    Communication:
        One point-to-point message.
    """
    _reject_token(token)
    source, tag = _wildcards(source, tag)
    return _fill_status(
        status, *p2p.recv(_array(x), source, tag=tag, return_status=True, comm=comm)
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _exchange(x: Array, like: Array, peers: dict[str, Any], tags: dict[str, Any]) -> Any:
    return p2p.sendrecv(x, like=like, return_status=True, **peers, **tags)


@_exchange.defjvp
def _exchange_jvp(peers: dict[str, Any], tags: dict[str, Any], primals: Any, tangents: Any) -> Any:
    """Exchanges the tangents with tag 0, whatever the tags of the primal call are.

    mpi4jax's default receive tag is ``ANY_TAG``, and mpijax cannot differentiate a receive with a
    wildcard. With a fixed tag, the order of the messages matches the tangents instead.
    """
    result = _exchange(*primals, peers, tags)
    tangent = p2p.sendrecv(tangents[0], like=tangents[1], **peers)
    return result, (tangent, Status(*[np.zeros((), jax.dtypes.float0)] * 2))  # type: ignore[arg-type]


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
    """Sends ``sendbuf`` to one rank while receiving an array from another rank.

    Args:
        sendbuf: The array to send.
        recvbuf: An array with the shape and dtype of the incoming message. Its values are not used.
        source: The rank to receive from, or ``MPI.ANY_SOURCE``.
        dest: The rank to send to.
        sendtag: The tag of the outgoing message.
        recvtag: The tag of the incoming message, or ``MPI.ANY_TAG``.
        status: An ``MPI.Status`` to fill in when the call runs.
        comm: The communicator. The default is the world.
        token: Must be left out, because calls run in program order.

    Returns:
        The received array.

    Communication:
        One point-to-point message out and one in.
    """
    _reject_token(token)
    source, recvtag = _wildcards(source, recvtag)
    peers, tags = (
        {"source": source, "dest": dest, "comm": comm},
        {"tag": sendtag, "recv_tag": recvtag},
    )
    return _fill_status(status, *_exchange(_array(sendbuf), jnp.asarray(recvbuf), peers, tags))


def has_cuda_support() -> bool:
    """Reports whether this build supports CUDA.

    Returns:
        Always True, because every build of mpijax loads CUDA at run time.

    Communication:
        None.
    """
    return True


def has_sycl_support() -> bool:
    """Reports whether this build supports SYCL.

    Returns:
        Always False.

    Communication:
        None.
    """
    return False


def _environment_flag(name: str) -> bool | None:
    """Reads a boolean environment variable, or returns None if it is unset or empty."""
    # Borrow the parser of mpijax's own `log` setting, which is a boolean too.
    return parse("log", os.environ[name], name) if os.environ.get(name) else None


rejections.cover(__name__)

if _environment_flag("MPI4JAX_DEBUG"):
    config.log = True
if (
    _use_cuda_mpi := _environment_flag("MPI4JAX_USE_CUDA_MPI")
) is not None and config.gpu_transport == "auto":
    config.gpu_transport = "mpi" if _use_cuda_mpi else "staged"
