"""Non-blocking calls."""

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
    """A call in progress, to be waited for exactly once.

    It is a pytree: a loop can carry it, and one jitted call can return it for another to finish.
    """

    _handle: Array
    _stand_ins: tuple[Array, ...]
    _form: Form
    _comm: Comm
    _fold: Callable[[Array, Array], Array] | None = None

    def wait(self, *, return_status: bool = False) -> Any:
        """Waits, and gives what ``recv`` or ``allreduce`` would have, or None for ``isend``."""
        return float0.restore(_finish(self, return_status, comm=self._comm))

    def test(self) -> Array:
        """Whether ``wait`` would return at once. It must still be called."""
        return _poll(self, comm=self._comm)

    def overlap(self, f: Callable[..., Any], /, *args: Any) -> tuple[Any, Any]:
        """Computes ``f(*args)`` while the data moves, and waits. Gives ``(wait(), f(*args))``.

        Without it, the compiler may put that computation before the start or after the wait.
        """
        if not callable(f):
            raise TypeError(f"mpijax: f must be a function, not {type(f).__name__}")
        if is_eager():
            output = jax.block_until_ready(f(*args))
            return self.wait(), output
        # XLA drops optimization barriers before it orders the work, but keeps a branch whole.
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
        labels = ("",) * (1 + len(stand_ins))
        plan = plan_for(operation.name, self._comm, messages.Message(num_sent=1), labels=labels)
        return operation.bind(plan, [self._handle, *stand_ins])


@jax.custom_batching.custom_vmap
def _is_started(handle: Array) -> Array:
    """True for every request, which the compiler cannot know. It is one answer for all lanes."""
    return jnp.any(handle != 0)


_is_started.def_vmap(lambda size, batched, handle: (_is_started(handle), False))


def _zeros(aval: Any) -> Any:
    return (
        np.zeros(aval.shape, aval.dtype) if float0.is_float0(aval) else jax.lax.full_like(aval, 0)
    )


@public("return_status", is_collective=False)
def _finish(request: Request, return_status: bool, *, comm: Comm) -> Any:
    integer = jax.lax.slice_in_dim(request._handle, 0, 0, axis=-1)
    *arrays, source, tag = request._bind(messages.wait, [*request._stand_ins, integer, integer])
    result = request._form.rebuild(arrays)
    if op := request._fold:
        lanes = request._handle.ndim - 1
        result = jax.tree.map(lambda rows: operators.fold(op, jnp.moveaxis(rows, lanes, 0)), result)
    return (result, Status(source, tag)) if return_status else result


@public(is_collective=False)
def _poll(request: Request, *, comm: Comm) -> Array:
    return request._bind(messages.test, [jnp.zeros((*request._handle.shape[:-1], 0), bool)])[0]


def _start(
    operation: Operation, plan: Plan, leaves: Arrays, controls: Arrays, expected: Leaves
) -> Request:
    (handle,) = operation.bind(plan.but(num_sent=len(leaves)), [*leaves, *controls])
    return Request(
        handle, tuple(map(placeholders.stand_in, expected.arrays)), expected.form, plan.comm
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
    """Starts a ``send`` of a copy of ``x``."""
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
    """Starts a ``recv``."""
    comm = resolve(comm)
    controls = envelopes.incoming(source, tag, comm)
    return _start_recv(
        placeholders.freeze(like), controls, source is ANY_SOURCE, tag is ANY_TAG, comm=comm
    )


@public("op")
def iallreduce(x: PyTree, op: Any = "sum", *, comm: CommLike = None) -> Request:
    """Starts an ``allreduce`` of a copy of ``x``. All ranks must start it at the same point."""
    plan, x = plan_for("iallreduce", comm, messages.StartedReduction()), as_arrays(x)
    if not operators.is_function(op):
        plan, leaves = reducing.prepare(plan, x, op)
        return _start(messages.iallreduce, plan, leaves.arrays, [], leaves)

    def own_row(leaf: Array) -> Array:
        return (
            jnp.zeros_like(leaf, shape=(plan.comm.size, *leaf.shape)).at[plan.comm.rank].set(leaf)
        )

    # A function needs all ranks' rows. Or-ing arrays that are zero but for one row gathers them.
    rows = Leaves(jax.tree.map(own_row, x))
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
    """Waits for a list, or any pytree, of requests, and gives their results in the same form."""

    def wait(request: Any) -> Any:
        if not isinstance(request, Request):
            raise TypeError(f"mpijax: requests must hold Request objects, not {request!r}")
        return request.wait()

    return jax.tree.map(wait, requests, is_leaf=lambda node: isinstance(node, Request))
