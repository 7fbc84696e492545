"""Gradients that equal those of one process holding all the data.

Plain ``jax.grad`` on every rank differentiates the sum of the ranks' outputs, and treats each
rank's copy of a shared parameter as a separate variable. The functions here differentiate the mean
of the outputs, and combine the ranks' gradients for shared parameters.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import valid_jaxtype

from ._arrays.float0 import is_float0
from ._arrays.leaves import PyTree, is_inexact, label
from ._arrays.static_leaves import StaticLeaves
from ._jax.private import is_eager
from ._ops import reduce as reducing
from ._primitive.modes import strict_modes_off
from ._primitive.operation import Operation, plan_for
from ._primitive.plan import Plan
from ._spmd.axes import MESHES, AxisComm, choose
from ._spmd.global_arrays import local_mesh
from .collectives import allreduce
from .comm import CommLike
from .config import config
from .replicas import check_replicas, comparable_leaves

_ARRAYS = (jax.Array, np.ndarray, np.generic)

# The identity, whose transpose averages the cotangents over the ranks.
_replicated = Operation.identity(
    "replicated", lambda plan, cts, _: reducing.allreduce.bind(reducing.summing(plan, "mean"), cts)
)


def replicated(x: PyTree, *, comm: CommLike = None) -> PyTree:
    """Marks ``x`` as the same on all ranks, so that its gradient is averaged over the ranks.

    The forward pass is the identity. With ``params = replicated(params)`` at the top of a loss,
    ``jax.grad`` returns the whole gradient on every rank. Use it where another library, such as
    Flax or Equinox, takes the gradient. Applying it twice is harmless.

    Args:
        x: A pytree with the same values on all ranks. Leaves that are not floating-point or complex
            arrays pass through untouched.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        The same values as ``x``.

    Communication:
        None in the forward pass, and one allreduce of the cotangents in the backward pass. With
        ``config.strict``, the forward pass checks the marked leaves as ``assert_replicated`` does.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> data = [1.0, 3.0][mpijax.rank()]
        >>> float(jax.grad(lambda theta: mpijax.replicated(theta) * data)(1.0))
        2.0
    """
    return _mark_replicated(plan_for("replicated", comm), x, check=config.strict)


def _mark_replicated(plan: Plan, x: PyTree, check: bool) -> PyTree:
    """Implements ``replicated``. If ``check`` is set, the ranks also compare their values."""
    static = StaticLeaves(x, lambda leaf: not (isinstance(leaf, _ARRAYS) and is_inexact(leaf)))
    with_paths, structure = jax.tree.flatten_with_path(static.rest)
    if check and with_paths:
        check_replicas(static.rest, "replicated", "x", comm=plan.comm)
    if is_eager() or not with_paths:
        return x
    plan = plan.replace(labels=tuple(label(path) for path, _ in with_paths))
    marked = _replicated.bind(plan, [leaf for _, leaf in with_paths])
    return static.rejoin(jax.tree.unflatten(structure, marked))


def _split_off_constants(argument: PyTree, allow_int: bool) -> StaticLeaves:
    """Separates the leaves that cannot be differentiated, such as a model's functions.

    An argument that is itself such a leaf is not separated, so that JAX raises its usual error.
    """

    def is_constant(leaf: Any) -> bool:
        if isinstance(leaf, int):
            return not allow_int
        return not isinstance(leaf, _ARRAYS) and not valid_jaxtype(leaf)

    return StaticLeaves(argument, lambda leaf: leaf is not argument and is_constant(leaf))


def _replicated_flags(replicated: Any, count: int) -> list[bool]:
    """Validates the ``replicated`` argument, and returns one flag for each of ``count`` argnums."""
    flags = list(replicated) if isinstance(replicated, tuple | list) else [replicated] * count
    if len(flags) != count or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"mpijax: replicated must be one bool, or one for each of the {count} argnums: True "
            f"for an argument that all ranks share, False for a rank's own data. "
            f"Got {replicated!r}."
        )
    return flags


def _needless_in_sharded_programs() -> NotImplementedError:
    return NotImplementedError(
        "mpijax: mpijax.grad and value_and_grad are for MPI's ranks. For global arrays, and inside "
        "shard_map with check_vma, plain jax.grad of a loss such as mpijax.mean(...) is the true "
        "gradient; use that instead."
    )


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    replicated: bool | Sequence[bool],
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    comm: CommLike = None,
) -> Callable[..., Any]:
    """Creates a function that evaluates and differentiates the mean of ``f`` over the ranks.

    This is the distributed ``jax.value_and_grad``. For a replicated argument, every rank gets the
    whole gradient. For any other argument, each rank gets the gradient with respect to its own
    slice. Leaves that are neither arrays nor floats, such as a model's functions, get the gradient
    None.

    All ranks have the same weight in the mean. If they hold different numbers of samples, use
    ``mpijax.mean`` inside ``f``.

    A replicated argument also counts as replicated when the result is differentiated again, so
    ``jax.jacfwd`` and ``jax.jacrev`` of its gradient both return the whole Hessian.

    Args:
        f: The function to differentiate. It returns a scalar, which may differ between ranks.
        argnums: The positional argument or arguments to differentiate with respect to.
        replicated: One bool, or one bool for each of ``argnums``. True means that all ranks hold
            the same value of the argument, such as parameters. False means that the argument is
            this rank's own slice of the data.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``. ``aux`` is not averaged over the
            ranks.
        holomorphic: Whether ``f`` is holomorphic, as for ``jax.grad``.
        allow_int: Whether to accept integer inputs, as for ``jax.grad``.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A function with the arguments of ``f`` that returns ``(value, gradient)``, or with
        ``has_aux`` ``((value, aux), gradient)``. The gradient is a tuple if ``argnums`` is a
        sequence.

    Raises:
        TypeError: If ``replicated`` is not one bool, or one bool for each of ``argnums``.

    Communication:
        The returned function is collective. Besides the calls in ``f`` and their derivatives, it
        makes one allreduce of the value and of the replicated arguments' gradients. With
        ``config.strict``, it also checks each replicated argument as ``assert_replicated`` does.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> data = [1.0, 3.0][mpijax.rank()]
        >>> step = mpijax.value_and_grad(lambda theta: theta * data, replicated=True)
        >>> [float(result) for result in step(5.0)]
        [10.0, 2.0]
    """
    returns_tuple = isinstance(argnums, Sequence)
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    flags = _replicated_flags(replicated, len(numbers))
    options = {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}

    def local_value_and_grad(*args: Any, **kwargs: Any) -> Any:
        positions = {number % len(args) for number in numbers if -len(args) <= number < len(args)}
        constants = {i: _split_off_constants(args[i], allow_int) for i in positions}

        @functools.wraps(f)
        def with_constants(*args: Any) -> Any:
            return f(
                *[constants[i].rejoin(a) if i in positions else a for i, a in enumerate(args)],
                **kwargs,
            )

        variables = [constants[i].rest if i in positions else a for i, a in enumerate(args)]
        return jax.value_and_grad(with_constants, numbers, **options)(*variables)  # type: ignore[arg-type]

    def with_shared_marked(args: Sequence[Any]) -> Sequence[Any]:
        """Applies ``replicated`` to the shared arguments, for the sake of an outer derivative.

        Otherwise ``jax.jacrev`` of the gradient would return only this rank's part of the Hessian.
        """
        if is_eager():
            return args
        plan, shared = plan_for("grad", comm), set(itertools.compress(numbers, flags))
        return [
            _mark_replicated(plan, arg, check=False) if shared & {i, i - len(args)} else arg
            for i, arg in enumerate(args)
        ]

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        if isinstance(comm, MESHES) or isinstance(chosen := choose(comm), AxisComm):
            raise _needless_in_sharded_programs()
        size = chosen.size
        value, grads = local_value_and_grad(*with_shared_marked(args), **kwargs)
        for number in itertools.compress(numbers, flags) if config.strict else ():
            check_replicas(comparable_leaves(args[number]), "grad", f"argument {number}", comm=comm)
        value, aux = value if has_aux else (value, None)
        # So far `grads` is the gradient of the sum of the ranks' values. For the gradient of their
        # mean, average over the ranks for a shared argument, and divide by the size otherwise.
        shared = {i: grad for i, grad in enumerate(grads) if flags[i]}
        if local_mesh((value, shared)):
            raise _needless_in_sharded_programs()
        value, shared = allreduce((value, shared), "mean", comm=comm)
        with strict_modes_off():
            grads = tuple(
                shared[i]
                if flags[i]
                else jax.tree.map(lambda g: g if is_float0(g) else g / size, grad)
                for i, grad in enumerate(grads)
            )
        return (value, aux) if has_aux else value, grads if returns_tuple else grads[0]

    return differentiated


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    replicated: bool | Sequence[bool],
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    comm: CommLike = None,
) -> Callable[..., Any]:
    """Creates a function that differentiates the mean of ``f`` over the ranks.

    This is the distributed ``jax.grad``. It returns the gradient that ``value_and_grad`` describes,
    without the value.

    Args:
        f: The function to differentiate. It returns a scalar, which may differ between ranks.
        argnums: The positional argument or arguments to differentiate with respect to.
        replicated: One bool, or one bool for each of ``argnums``. True means that all ranks hold
            the same value of the argument, such as parameters. False means that the argument is
            this rank's own slice of the data.
        has_aux: Whether ``f`` returns a pair ``(value, aux)``. ``aux`` is not averaged over the
            ranks.
        holomorphic: Whether ``f`` is holomorphic, as for ``jax.grad``.
        allow_int: Whether to accept integer inputs, as for ``jax.grad``.
        comm: The communicator, a ``Comm`` or an mpi4py intracommunicator. The default is the world.

    Returns:
        A function with the arguments of ``f`` that returns the gradient, or with ``has_aux``
        ``(gradient, aux)``. The gradient is a tuple if ``argnums`` is a sequence.

    Raises:
        TypeError: If ``replicated`` is not one bool, or one bool for each of ``argnums``.

    Communication:
        The returned function is collective, and makes the same calls as for ``value_and_grad``.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> data = [1.0, 3.0][mpijax.rank()]
        >>> gradient = mpijax.grad(lambda theta, x: theta * x, (0, 1), replicated=(True, False))
        >>> [float(result) for result in gradient(5.0, data)]
        [2.0, 2.5]
    """
    value_and_grad_of_f = value_and_grad(
        f,
        argnums,
        replicated=replicated,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int,
        comm=comm,
    )

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad_of_f(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated
