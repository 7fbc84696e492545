"""Eager calls: each is one compiled program, which has finished when the call returns."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from .. import _native
from .._arrays import leaves
from .._jax.private import is_eager
from .._runtime import call_sites, queue
from .._runtime.communicator import Comm, resolve
from .sealing import dispatch, seal

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PROGRAMS = 512  # per communicator; each new lambda as an operator adds one

# An eager call's program serves every line that makes the call, so it holds no source line.
_tracing_eager_call = contextvars.ContextVar("tracing_eager_call", default=False)


in_eager_call = _tracing_eager_call.get


def site() -> str:
    """The source line for a call that is being traced."""
    return "" if in_eager_call() else call_sites.caller()


def _compile(function: Callable[..., Any], static: dict[str, Any]) -> Callable[..., Any]:
    def program(arguments: dict[str, Any]) -> Any:
        previous = _tracing_eager_call.set(True)
        try:
            return function(**arguments, **static)
        finally:
            _tracing_eager_call.reset(previous)

    program.__name__ = function.__name__
    return jax.jit(seal(program))


def run_now(
    function: Callable[..., Any], comm: Comm, static: dict[str, Any], arguments: Any, line: str
) -> Any:
    """Runs ``function(**arguments, **static)`` to its end, compiled once for each shape."""
    key = (function, *static.items(), *map(type, static.values()))
    program = comm._programs.get(key)
    if program is None:
        if len(comm._programs) >= _MOST_PROGRAMS:
            del comm._programs[next(iter(comm._programs))]
        program = comm._programs[key] = _compile(function, static)
    queue.take_turn()
    _native.set_eager_site(line)
    try:
        result = dispatch(program, arguments)
    except TypeError:
        for name, value in arguments.items():
            leaves.check_arrays(value, name)
        raise
    queue.finish()
    return result


def _is_hashable(*values: Any) -> bool:
    try:
        hash(values)
    except TypeError:
        return False
    return True


def public(*static_names: str) -> Callable[[Function], Function]:
    """Makes an eager call of the function one compiled program. ``comm`` is always static."""

    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_eager() or len(args) > len(positional):
                return function(*args, **kwargs)
            arguments = dict(**dict(zip(positional, args, strict=False)), **kwargs)
            static = {name: arguments.pop(name) for name in static_names if name in arguments}
            comm = static["comm"] = resolve(arguments.pop("comm", None))
            for name, value in arguments.items():
                leaves.check_integers_fit(value, name)
            if not _is_hashable(*static.values()):  # then each primitive is compiled on its own
                return function(*args, **kwargs)
            return run_now(function, comm, static, arguments, call_sites.caller())

        return cast(Function, call)

    return decorate
