"""The decorators of public functions, and the execution of eager calls.

An eager call is a call outside all JAX transformations. It runs as one compiled program, which is
cached for each communicator and has finished when the call returns.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.sharding import get_abstract_mesh

from .. import _native
from .._arrays import float0, leaves
from .._arrays.leaves import NUMPY
from .._jax.private import is_eager
from .._platform import call_sites
from .._runtime import profiler, queue
from .._runtime.communicator import Comm, resolve
from .._spmd.axes import MESHES, AxisComm
from .._spmd.global_arrays import (
    ShardingRule,
    call_globally,
    call_on_shards,
    global_mesh,
    is_global,
)
from . import rejections
from .fast_dispatch import dispatch, hide_effect
from .modes import strict_modes_off

Function = TypeVar("Function", bound=Callable[..., Any])

# The size of each communicator's cache. Without a limit, a loop that passes a new lambda as the
# operator in each iteration would fill the memory with programs.
_MAX_PROGRAMS = 512

_tracing_eager_call = contextvars.ContextVar("tracing_eager_call", default=False)
# Returns whether the program of an eager call is being traced.
in_eager_call = _tracing_eager_call.get


def origin(name: str) -> tuple[str, str]:
    """Returns the user's source line and the public function, for a call that is being traced.

    The program of an eager call is shared by all lines that make the call, so its line is empty.
    """
    return ("", name) if in_eager_call() else (call_sites.caller(), call_sites.called(name))


def _compile(function: Callable[..., Any], static: dict[str, Any]) -> Callable[..., Any]:
    """Binds the static arguments, and jits the function in the form that ``dispatch`` takes."""

    def program(**arguments: Any) -> Any:
        previous = _tracing_eager_call.set(True)
        try:
            with strict_modes_off():
                return function(**arguments, **static)
        finally:
            _tracing_eager_call.reset(previous)

    program.__name__ = function.__name__
    return jax.jit(hide_effect(program))


def run_now(
    function: Callable[..., Any],
    comm: Comm,
    static: dict[str, Any],
    arguments: Any,
    line: str,
    name: str = "",
) -> Any:
    """Runs ``function(**arguments, **static)`` as a compiled program, and waits for it to finish.

    The program is compiled once for each set of shapes and static arguments. ``line`` is the user's
    source line. ``name`` is the function's name in profiles, and by default is read from the stack.
    """
    # The user's disable_jit must not split our program into single operations, and the user's
    # transfer guard must not reject its peers and tags, which come from the host.
    modes: Any = jax.config
    if modes.jax_disable_jit or modes.jax_transfer_guard_host_to_device not in (None, "allow"):
        with jax.disable_jit(False), jax.transfer_guard_host_to_device("allow"):
            return run_now(function, comm, static, arguments, line, name)
    if get_abstract_mesh().size > 1:  # The arrays are local, so a mesh that is set does not apply.
        with jax.set_mesh(None):
            return run_now(function, comm, static, arguments, line, name)
    # The types are part of the key because 1, 1.0 and True are equal.
    key = (function, *static.items(), *map(type, static.values()))
    program = comm._programs.get(key)
    if program is None:
        if len(comm._programs) >= _MAX_PROGRAMS:
            del comm._programs[next(iter(comm._programs))]
        program = comm._programs[key] = _compile(function, static)
    queue.wait_before_dispatch()
    name = (name or call_sites.called(function.__qualname__)) if profiler.scopes else ""
    _native.set_eager_site(line, name)
    try:
        result = dispatch(program, (), arguments)
    except TypeError:  # If an argument is no array, raise an error that names the argument.
        for argument, value in arguments.items():
            leaves.check_arrays(value, argument)
        raise
    queue.wait_and_raise()
    return result


def _run_with_numpy_checks(
    function: Callable[..., Any], comm: Comm, static: dict[str, Any], arguments: Any
) -> Any:
    """Runs an eager call with NumPy's 64-bit integers, which may not fit, or with float0 arrays."""
    line = call_sites.caller()
    for name, value in arguments.items():
        leaves.check_integers_fit(value, name)
    return float0.restore(run_now(function, comm, static, float0.hide(arguments), line))


def _is_hashable(*values: Any) -> bool:
    try:
        hash(values)
    except TypeError:
        return False
    return True


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the function directly, with strict modes off and float0 arrays set aside."""
    with strict_modes_off():
        if not any(map(float0.is_float0, jax.tree.leaves((args, kwargs)))):
            return function(*args, **kwargs)
        args, kwargs = float0.hide((args, kwargs))
        return float0.restore(function(*args, **kwargs))


def _meaningless_for_global_arrays(function: Callable[..., Any]) -> NotImplementedError:
    return NotImplementedError(
        f"mpijax: {function.__name__.lstrip('_')} has no meaning for a global array, which lies on "
        "several devices and has no ranks. Call it inside jax.shard_map, where the shards are the "
        "ranks. Reductions such as mpijax.sum take global arrays directly."
    )


def public(
    *static_names: str, is_collective: bool = True, sharding: ShardingRule | None = None
) -> Callable[[Function], Function]:
    """Returns the decorator for a public function, which runs each eager call as one program.

    Args:
        *static_names: The parameters that are static, besides ``comm``, which always is.
        is_collective: Whether to tell the other ranks of a skipped call if the function raises.
        sharding: How to split global arrays. Without a rule, the function rejects global arrays.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        names = set(signature.parameters)
        positional = [
            p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

        def run(args: Any, kwargs: Any) -> Any:
            arguments = dict(zip(positional, args, strict=False), **kwargs)
            if len(arguments) != len(args) + len(kwargs) or not names.issuperset(kwargs):
                return function(*args, **kwargs)  # Python raises its usual TypeError.
            given, static = arguments.pop("comm", None), {}
            for name in static_names:
                if name in arguments:
                    static[name] = arguments.pop(name)
            needs_numpy_checks, may_be_global = False, isinstance(given, MESHES)
            for leaf in jax.tree_util.tree_leaves(arguments):
                if isinstance(leaf, NUMPY):
                    # These are the codes of the 64-bit integers, and V is the code of float0.
                    needs_numpy_checks |= leaf.dtype.char in "lLqQV"
                else:
                    may_be_global |= is_global(leaf)
            if may_be_global and (mesh := global_mesh(given, arguments)):
                if sharding is None:
                    raise _meaningless_for_global_arrays(function)
                signature.bind(*args, **kwargs)  # The rules rely on the required arguments.
                with strict_modes_off():
                    return call_globally(function, sharding, mesh, static, arguments)
            if not is_eager() or isinstance(given, AxisComm):
                if sharding and (mesh := get_abstract_mesh()).manual_axes and mesh.explicit_axes:
                    with strict_modes_off():
                        return call_on_shards(
                            function, sharding, static | {"comm": given}, arguments
                        )
                return _trace(function, args, kwargs)
            static["comm"] = comm = resolve(given)
            if len(static) > 1 and not _is_hashable(*static.values()):
                return _trace(function, args, kwargs)  # Each primitive is compiled on its own.
            if needs_numpy_checks:
                return _run_with_numpy_checks(function, comm, static, arguments)
            return run_now(function, comm, static, arguments, call_sites.caller())

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return run(args, kwargs)
            except Exception as error:
                if is_collective:
                    rejections.report(function.__name__, args, kwargs, error)
                raise

        return cast(Function, rejections.mark(call) if is_collective else call)

    return decorate
