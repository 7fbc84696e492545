"""Blocking point-to-point calls, and the ``shift`` collective.

A pytree travels as one message that holds the bytes of all its leaves.
"""

from typing import Any

from ._arrays import placeholders
from ._arrays.leaves import Leaves, PyTree, as_arrays
from ._ops import envelopes, messages, move
from ._ops.envelopes import ANY_SOURCE, ANY_TAG, Status
from ._platform import checks
from ._primitive.eager import public
from ._primitive.operation import Arrays, plan_for
from .comm import CommLike, resolve


@public("name", "any_source", "any_tag", "return_status", is_collective=False)
def _exchange(
    name: str,
    x: PyTree,
    like: PyTree,
    controls: Arrays,
    any_source: bool,
    any_tag: bool,
    return_status: bool,
    *,
    comm: CommLike,
) -> Any:
    """Sends ``x`` and receives a pytree like ``like``. ``send`` and ``recv`` omit one of the two.

    ``controls`` holds the destination, the send tag, the source and the receive tag. They are
    operands rather than static arguments, so that they can be traced.
    """
    sent, expected = Leaves(as_arrays(x)), Leaves(placeholders.thaw(like, "like"))
    options = messages.Message(len(sent.arrays), any_source, any_tag, envelopes.known(controls))
    plan = plan_for(name, comm, options, labels=sent.labels + expected.labels)
    operands = [*sent.arrays, *map(placeholders.stand_in, expected.arrays), *controls]
    *arrived, source, tag = messages.sendrecv.bind(plan, operands)
    result = expected.form.rebuild(arrived)
    return (result, Status(source, tag)) if return_status else result


def send(x: PyTree, dest: Any, *, tag: Any = 0, comm: CommLike = None) -> None:
    """Sends ``x`` to another rank.

    This is ``MPI_Send``, so it may block until the destination receives the message. Its transpose
    is a ``recv``.

    Args:
        x: A pytree of arrays or Python scalars.
        dest: The rank to send to, which may be traced. With None or ``MPI.PROC_NULL``, nothing is
            sent.
        tag: The tag of the message, from 0 to a quarter of MPI's upper bound. It may be traced.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Communication:
        One point-to-point message with all leaves of ``x``. Only the two peers take part.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> if mpijax.rank() == 1:
        ...     mpijax.send(jnp.array([3, 4]), dest=0)
        ... else:
        ...     print(mpijax.recv(jnp.array([0, 0]), source=1).tolist())
        [3, 4]
    """
    comm = resolve(comm)
    controls = envelopes.outgoing(dest, tag, comm) + envelopes.incoming(None, 0, comm)
    _exchange("send", x, None, controls, False, False, False, comm=comm)


def recv(
    like: PyTree,
    source: Any = ANY_SOURCE,
    *,
    tag: Any = 0,
    return_status: bool = False,
    comm: CommLike = None,
) -> Any:
    """Receives a message from another rank.

    This is ``MPI_Recv``. A message with the wrong number of bytes raises an error, but the right
    number of bytes in another shape or dtype goes unnoticed.

    The transpose is a ``send``. To differentiate a receive, name the source and the tag, and make
    ``like`` depend on the differentiated input. Otherwise JAX treats the result as a constant.

    Args:
        like: A pytree of arrays or ``jax.ShapeDtypeStruct`` objects with the shapes and dtypes of
            the message. The values are not used.
        source: The rank to receive from, which may be traced, or ``ANY_SOURCE``. With None or
            ``MPI.PROC_NULL``, nothing is received and the result is zeros.
        tag: The tag to match, which may be traced, or ``ANY_TAG``.
        return_status: Whether to also return the source and the tag of the received message.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A pytree with the shapes and dtypes of ``like``. With ``return_status``, the pair
        ``(x, Status(source, tag))``.

    Communication:
        One point-to-point message. The call blocks until the message has arrived.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> if mpijax.rank() == 1:
        ...     mpijax.send(jnp.array([3, 4]), dest=0, tag=7)
        ... else:
        ...     like = jnp.array([0, 0])
        ...     x, status = mpijax.recv(like, tag=mpijax.ANY_TAG, return_status=True)
        ...     print(x.tolist(), int(status.source), int(status.tag))
        [3, 4] 1 7
    """
    comm = resolve(comm)
    controls = envelopes.outgoing(None, 0, comm) + envelopes.incoming(source, tag, comm)
    wildcards = source is ANY_SOURCE, tag is ANY_TAG
    return _exchange(
        "recv", None, placeholders.freeze(like), controls, *wildcards, return_status, comm=comm
    )


def sendrecv(
    x: PyTree,
    *,
    dest: Any,
    source: Any,
    like: PyTree = None,
    tag: Any = 0,
    recv_tag: Any = None,
    return_status: bool = False,
    comm: CommLike = None,
) -> Any:
    """Sends ``x`` to one rank while receiving a message from another rank.

    This is ``MPI_Sendrecv``. Unlike a ``send`` followed by a ``recv``, it cannot deadlock at any
    message size. Its transpose is the same call with the peers swapped.

    Args:
        x: The pytree of arrays or Python scalars to send.
        dest: The rank to send to, which may be traced. With None or ``MPI.PROC_NULL``, nothing is
            sent.
        source: The rank to receive from, which may be traced, or ``ANY_SOURCE``. With None or
            ``MPI.PROC_NULL``, nothing is received and the result is zeros.
        like: The shapes and dtypes of the incoming message, as for ``recv``. The default is ``x``.
        tag: The tag of the outgoing message. It may be traced.
        recv_tag: The tag of the incoming message, or ``ANY_TAG``. The default is ``tag``.
        return_status: Whether to also return the source and the tag of the received message.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        The received pytree, with the shapes and dtypes of ``like``. With ``return_status``, the
        pair of that pytree and a ``Status``.

    Communication:
        One point-to-point message out and one in. Only this rank and its peers take part.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> peer = 1 - mpijax.rank()
        >>> mpijax.sendrecv(x, dest=peer, source=peer).tolist()
        [3, 4]
    """
    comm, recv_tag = resolve(comm), tag if recv_tag is None else recv_tag
    controls = envelopes.outgoing(dest, tag, comm) + envelopes.incoming(
        source, recv_tag, comm, "recv_tag"
    )
    like = x if like is None else placeholders.freeze(like)
    wildcards = source is ANY_SOURCE, recv_tag is ANY_TAG
    return _exchange("sendrecv", x, like, controls, *wildcards, return_status, comm=comm)


@public("offset", "periodic")
def shift(x: PyTree, offset: int = 1, *, periodic: bool = True, comm: CommLike = None) -> PyTree:
    """Sends each rank's ``x`` to the rank that is ``offset`` higher.

    With ``periodic``, this is ``np.roll`` over the ranks. It cannot deadlock at any message size.
    Its transpose is the shift by ``-offset``.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        offset: The static distance to shift by, which may be negative.
        periodic: Whether the ranks form a ring. If False, data that is shifted past the first or
            the last rank is dropped.
        comm: A communicator, or mesh axes. The default is the world, or inside ``shard_map`` all
            its axes.

    Returns:
        The ``x`` of rank ``comm.rank - offset``, or zeros if there is no such rank and ``periodic``
        is False.

    Communication:
        Collective, so all ranks must call it. Each rank sends one message and receives one, and
        waits only for its two peers, except in a communicator's first shift and with
        ``MPIJAX_CHECK=1``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> mpijax.shift(x).tolist()  # rank 1 gets [1, 2]
        [3, 4]
        >>> mpijax.shift(x, periodic=False).tolist()  # rank 1 gets [1, 2]
        [0, 0]
    """
    plan = plan_for("shift", comm, move.Shift(checks.integer(offset, "offset"), bool(periodic)))
    return move.shift(plan, as_arrays(x))
