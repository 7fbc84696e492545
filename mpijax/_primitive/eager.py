"""Eager calls: each is one compiled program, which has finished when the call returns."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from .. import _native
from .._arrays import float0, leaves
from .._arrays.leaves import NUMPY
from .._jax.private import CallEffect, is_eager
from .._platform import call_sites
from .._runtime import profiler, queue
from .._runtime.communicator import Comm, CommLike, resolve
from .fast_dispatch import dispatch, hide_effect
from .modes import strict_modes_off

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PROGRAMS = 512  # per communicator; each new lambda as an operator adds one

# An eager call's program serves every line that makes the call, so it holds no source line.
_tracing_eager_call = contextvars.ContextVar("tracing_eager_call", default=False)


in_eager_call = _tracing_eager_call.get


def origin(name: str) -> tuple[str, str]:
    """The source line and the public function, for a call that is being traced."""
    return ("", name) if in_eager_call() else (call_sites.caller(), call_sites.called(name))


def _compile(function: Callable[..., Any], static: dict[str, Any]) -> Callable[..., Any]:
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
    """Runs ``function(**arguments, **static)`` to its end, compiled once for each shape."""
    # The user's modes must neither unroll our program nor refuse its peers and tags.
    modes: Any = jax.config
    if modes.jax_disable_jit or modes.jax_transfer_guard_host_to_device not in (None, "allow"):
        with jax.disable_jit(False), jax.transfer_guard_host_to_device("allow"):
            return run_now(function, comm, static, arguments, line, name)
    key = (function, *static.items(), *map(type, static.values()))
    program = comm._programs.get(key)
    if program is None:
        if len(comm._programs) >= _MOST_PROGRAMS:
            del comm._programs[next(iter(comm._programs))]
        program = comm._programs[key] = _compile(function, static)
    queue.wait_before_dispatch()
    name = (name or call_sites.called(function.__qualname__)) if profiler.scopes else ""
    _native.set_eager_site(line, name)
    try:
        result = dispatch(program, (), arguments)
    except TypeError:
        for argument, value in arguments.items():
            leaves.check_arrays(value, argument)
        raise
    queue.wait_and_raise()
    return result


def _run_with_care(
    function: Callable[..., Any], comm: Comm, static: dict[str, Any], arguments: Any
) -> Any:
    """For NumPy's 64-bit integers, which may not fit, and for float0."""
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


def _report_rejected_call(name: str, comm: CommLike, error: Exception) -> None:
    """A program that is only being traced loses no call, but plain grad and vmap run at once."""
    with (
        contextlib.suppress(RuntimeError, TypeError, ValueError),
        strict_modes_off(),
    ):  # for a bad `comm`
        use = CallEffect(
            resolve(comm)._id, name.lstrip("_")
        )  # first, since JAX cannot compute in a fork
        if is_eager() or not isinstance(jax.lax.iota("int32", 1), jax.core.Tracer):
            queue.report_rejected_call(use, error)


def collective(function: Function) -> Function:
    """For a function that checks arguments before it calls a ``public`` one."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            _report_rejected_call(function.__name__, kwargs.get("comm"), error)
            raise

    return cast(Function, call)


def _trace(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with strict_modes_off():
        if not any(map(float0.is_float0, jax.tree.leaves((args, kwargs)))):
            return function(*args, **kwargs)
        args, kwargs = float0.hide((args, kwargs))
        return float0.restore(function(*args, **kwargs))


def public(*static_names: str, is_collective: bool = True) -> Callable[[Function], Function]:
    """Makes an eager call of the function one compiled program. ``comm`` is always static."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        names = set(signature.parameters)
        positional = [
            p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
        ]

        def run(args: Any, kwargs: Any) -> Any:
            arguments = dict(zip(positional, args, strict=False), **kwargs)
            if len(arguments) != len(args) + len(kwargs) or not names.issuperset(kwargs):
                return function(*args, **kwargs)  # for Python's own error
            static: dict[str, Any] = {"comm": (comm := resolve(arguments.pop("comm", None)))}
            for name in static_names:
                if name in arguments:
                    static[name] = arguments.pop(name)
            if len(static) > 1 and not _is_hashable(*static.values()):
                return _trace(function, args, kwargs)  # each primitive is compiled on its own
            for leaf in jax.tree_util.tree_leaves(arguments):
                if isinstance(leaf, NUMPY) and leaf.dtype.char in "lLqQV":
                    return _run_with_care(function, comm, static, arguments)
            return run_now(function, comm, static, arguments, call_sites.caller())

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return run(args, kwargs) if is_eager() else _trace(function, args, kwargs)
            except Exception as error:
                if is_collective:
                    _report_rejected_call(function.__name__, kwargs.get("comm"), error)
                raise

        return cast(Function, call)

    return decorate
