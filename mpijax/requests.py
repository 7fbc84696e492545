"""Non-blocking sends, receives and allreduces, and the ``Request`` that each of them returns."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxpr_as_fun

from ._arrays import float0, placeholders
from ._arrays.leaves import Form, Leaves, PyTree, as_arrays
from ._jax.private import is_eager
from ._ops import envelopes, messages, operators
from ._ops import reduce as reducing
from ._ops.envelopes import ANY_SOURCE, ANY_TAG, Status
from ._primitive.eager import public
from ._primitive.modes import strict_modes_off
from ._primitive.operation import Arrays, Operation, plan_for
from ._primitive.plan import Plan
from .comm import Comm, CommLike, resolve


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_handle", "_stand_ins"],
    meta_fields=["_form", "_comm", "_fold"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Request:
    """A non-blocking call in progress, as returned by ``isend``, ``irecv`` and ``iallreduce``.

    Every request must be waited for exactly once, with ``wait``, ``overlap`` or ``wait_all``. A
    second wait raises, and a request that is never waited for is reported at exit. Until the wait,
    the runtime owns the buffers and a copy of the outgoing data, so the caller may reuse or donate
    its own arrays.

    A request is a pytree: a loop can carry it, and one jitted function can return it for another to
    wait for. Requests cannot be differentiated. They have no public attributes.
    """

    # Identifies the request to the runtime. The shape is (2,), after any axes that vmap adds.
    _handle: Array
    # One empty array per result, which records the result's shape and dtype.
    _stand_ins: tuple[Array, ...]
    # Rebuilds the result's pytree from the received arrays.
    _form: Form
    _comm: Comm
    # The function that an iallreduce got as `op`. The wait folds it over the gathered rows.
    _fold: Callable[[Array, Array], Array] | None = None

    def wait(self, *, return_status: bool = False) -> Any:
        """Blocks until the call has finished, and returns its result.

        Args:
            return_status: Whether to also return the source and the tag of a received message.

        Returns:
            What ``recv`` or ``allreduce`` would have returned, or None for an ``isend``. With
            ``return_status``, the pair of that result and a ``Status``.

        Communication:
            Completes the call that was started, and starts no other.
        """
        return float0.restore(_finish(self, return_status, comm=self._comm))

    def test(self) -> Array:
        """Checks without blocking whether the call has finished.

        Unlike ``MPI_Test``, this does not release the request, so ``wait`` must still be called.

        Returns:
            A boolean scalar array, which is true if ``wait`` would return at once.

        Communication:
            Local. It polls the call that was started.
        """
        return _poll(self, comm=self._comm)

    def overlap(self, f: Callable[..., Any], /, *args: Any) -> tuple[Any, Any]:
        """Computes ``f(*args)`` while the data is in transit, and then waits for the request.

        XLA orders computations only by their data dependencies. Without this method, it may
        schedule the computation before the start of the request or after the wait.

        Args:
            f: The function to compute. Under a JAX transformation it is traced as by ``jit``, and
                must return a pytree of arrays.
            *args: The arguments of ``f``.

        Returns:
            The pair of the result of ``wait()`` and the result of ``f(*args)``.

        Raises:
            TypeError: If ``f`` is not callable.

        Communication:
            Completes the call that was started, as ``wait`` does.

        Examples:
            On two ranks, as rank 0 sees it:

            >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
            >>> total, squares = mpijax.iallreduce(x).overlap(jnp.square, x)
            >>> total.tolist(), squares.tolist()
            ([4, 6], [1, 4])
        """
        if not callable(f):
            raise TypeError(f"mpijax: f must be a function, not {type(f).__name__}")
        if is_eager():
            output = jax.block_until_ready(f(*args))
            return self.wait(), output
        # Run `f` in a branch of a `cond` whose predicate depends on the start of the request, and
        # whose output the wait depends on. An optimization barrier would not do: XLA removes
        # barriers before it schedules the program, but it keeps a branch together.
        traced, shapes = jax.make_jaxpr(lambda: f(*args), return_shape=True)()
        with strict_modes_off():
            handle, leaves = jax.lax.cond(
                _is_started(self._handle),
                lambda: (self._handle, list(jaxpr_as_fun(traced)())),
                lambda: (0 * self._handle, [*map(_zeros, traced.out_avals)]),
            )
        output = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
        return dataclasses.replace(self, _handle=handle).wait(), output

    def _bind(self, operation: Operation, stand_ins: Arrays) -> Arrays:
        """Applies the wait or the test to the handle. ``stand_ins`` describe the outputs."""
        labels = ("",) * (1 + len(stand_ins))
        plan = plan_for(operation.name, self._comm, messages.Message(num_sent=1), labels=labels)
        return operation.bind(plan, [self._handle, *stand_ins])


@jax.custom_batching.custom_vmap
def _is_started(handle: Array) -> Array:
    """Returns True for every request, in a way that XLA cannot fold into a constant.

    Under ``vmap`` the result stays unbatched, so that the ``cond`` does not become a ``select``.
    """
    return jnp.any(handle != 0)


_is_started.def_vmap(lambda size, batched, handle: (_is_started(handle), False))


def _zeros(aval: Any) -> Any:
    """Returns zeros for an abstract value. Only NumPy can create an array of dtype ``float0``."""
    return (
        np.zeros(aval.shape, aval.dtype) if float0.is_float0(aval) else jax.lax.full_like(aval, 0)
    )


@public("return_status", is_collective=False)
def _finish(request: Request, return_status: bool, *, comm: Comm) -> Any:
    """Waits for the request, and rebuilds its result as a pytree."""
    # This empty array describes the two integer outputs, which are the source and the tag.
    empty_int = jax.lax.slice_in_dim(request._handle, 0, 0, axis=-1)
    *arrays, source, tag = request._bind(messages.wait, [*request._stand_ins, empty_int, empty_int])
    result = request._form.rebuild(arrays)
    if op := request._fold:
        batch_ndim = request._handle.ndim - 1
        result = jax.tree.map(
            lambda rows: operators.fold(op, jnp.moveaxis(rows, batch_ndim, 0)), result
        )
    return (result, Status(source, tag)) if return_status else result


@public(is_collective=False)
def _poll(request: Request, *, comm: Comm) -> Array:
    return request._bind(messages.test, [jnp.zeros((*request._handle.shape[:-1], 0), bool)])[0]


def _start(
    operation: Operation, plan: Plan, leaves: Arrays, controls: Arrays, expected: Leaves
) -> Request:
    """Starts ``operation`` on ``leaves``, and returns a request for a result like ``expected``.

    ``controls`` holds the peer and the tag of a message, and is empty for an allreduce.
    """
    (handle,) = operation.bind(plan.but(num_sent=len(leaves)), [*leaves, *controls])
    return Request(
        handle, tuple(map(placeholders.stand_in, expected.arrays)), expected.form, plan.mpi_comm
    )


@public(is_collective=False)
def _start_send(x: PyTree, controls: Arrays, *, comm: Comm) -> Request:
    sent = Leaves(as_arrays(x))
    return _start(
        messages.isend,
        plan_for(
            "isend", comm, messages.Message(controls=envelopes.known(controls)), labels=sent.labels
        ),
        sent.arrays,
        controls,
        Leaves(None),
    )


def isend(x: PyTree, dest: Any, *, tag: Any = 0, comm: CommLike = None) -> Request:
    """Starts sending a copy of ``x`` to another rank, and returns without waiting.

    This is ``MPI_Isend``, the non-blocking form of ``send``.

    Args:
        x: A pytree of arrays or Python scalars.
        dest: The rank to send to, which may be traced. With None or ``MPI.PROC_NULL``, nothing is
            sent.
        tag: The tag of the message, from 0 to a quarter of MPI's upper bound. It may be traced.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A ``Request``, whose ``wait`` returns None.

    Communication:
        Starts one point-to-point message with all leaves of ``x``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> peer = 1 - mpijax.rank()
        >>> request = mpijax.isend(x, peer)
        >>> mpijax.recv(x, peer).tolist()
        [3, 4]
        >>> request.wait()
    """
    comm = resolve(comm)
    return _start_send(x, envelopes.outgoing(dest, tag, comm), comm=comm)


@public("any_source", "any_tag", is_collective=False)
def _start_recv(
    like: PyTree, controls: Arrays, any_source: bool, any_tag: bool, *, comm: Comm
) -> Request:
    expected = Leaves(placeholders.thaw(like, "like"))
    options = messages.Message(
        any_source=any_source, any_tag=any_tag, controls=envelopes.known(controls)
    )
    plan = plan_for("irecv", comm, options, labels=expected.labels)
    return _start(
        messages.irecv, plan, [*map(placeholders.stand_in, expected.arrays)], controls, expected
    )


def irecv(
    like: PyTree, source: Any = ANY_SOURCE, *, tag: Any = 0, comm: CommLike = None
) -> Request:
    """Starts receiving a message from another rank, and returns without waiting.

    This is ``MPI_Irecv``, the non-blocking form of ``recv``.

    Args:
        like: A pytree of arrays or ``jax.ShapeDtypeStruct`` objects with the shapes and dtypes of
            the message. The values are not used.
        source: The rank to receive from, which may be traced, or ``ANY_SOURCE``. With None or
            ``MPI.PROC_NULL``, nothing is received and the result is zeros.
        tag: The tag to match, which may be traced, or ``ANY_TAG``.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A ``Request``, whose ``wait`` returns a pytree with the shapes and dtypes of ``like``.

    Communication:
        Starts the receive of one point-to-point message.
    """
    comm = resolve(comm)
    controls = envelopes.incoming(source, tag, comm)
    return _start_recv(
        placeholders.freeze(like), controls, source is ANY_SOURCE, tag is ANY_TAG, comm=comm
    )


@public("op")
def iallreduce(x: PyTree, op: Any = "sum", *, comm: CommLike = None) -> Request:
    """Starts an ``allreduce`` of a copy of ``x``, and returns without waiting.

    This is ``MPI_Iallreduce``. Use ``Request.overlap`` to compute while the data is in transit.

    Args:
        x: A pytree of arrays or Python scalars, with the same structure, shapes and dtypes on all
            ranks.
        op: The reduction operator, as for ``allreduce``.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A ``Request``, whose ``wait`` returns what ``allreduce`` would have returned.

    Communication:
        Starts one collective. All ranks must start it at the same point in their order of calls. If
        ``op`` is a function, the collective carries ``comm.size`` times the size of ``x``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> request = mpijax.iallreduce(x)
        >>> request.wait().tolist()
        [4, 6]
    """
    plan, x = plan_for("iallreduce", resolve(comm), messages.StartedReduction()), as_arrays(x)
    if not operators.is_function(op):
        plan, leaves = reducing.prepare(plan, x, op)
        return _start(messages.iallreduce, plan, leaves.arrays, [], leaves)

    def in_own_row(leaf: Array) -> Array:
        return (
            jnp.zeros_like(leaf, shape=(plan.comm.size, *leaf.shape)).at[plan.comm.rank].set(leaf)
        )

    # Folding a function needs every rank's `x`, but there is no non-blocking allgather. So each
    # rank fills its own row of an array of zeros, and a bitwise-or allreduce gathers the rows.
    rows = Leaves(jax.tree.map(in_own_row, x))
    request = _start(
        messages.iallreduce,
        plan.replace(labels=rows.labels, remark=operators.describe(op, x)).but(
            ops=("bor",) * len(rows.arrays)
        ),
        rows.arrays,
        [],
        rows,
    )
    return dataclasses.replace(request, _fold=op)


def wait_all(requests: PyTree) -> PyTree:
    """Waits for several requests, and returns their results.

    This is ``MPI_Waitall``.

    Args:
        requests: A list of ``Request`` objects, or any other pytree of them.

    Returns:
        The same pytree, with the result of ``wait()`` in place of each request.

    Raises:
        TypeError: If a leaf of ``requests`` is not a ``Request``.

    Communication:
        Completes the calls that were started, and starts no other.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> x = jnp.array([[1, 2], [3, 4]][mpijax.rank()])
        >>> peer = 1 - mpijax.rank()
        >>> _, received = mpijax.wait_all([mpijax.isend(x, peer), mpijax.irecv(x, peer)])
        >>> received.tolist()
        [3, 4]
    """

    def wait(request: Any) -> Any:
        if not isinstance(request, Request):
            raise TypeError(f"mpijax: requests must hold Request objects, not {request!r}")
        return request.wait()

    return jax.tree.map(wait, requests, is_leaf=lambda node: isinstance(node, Request))
