"""Calls from Python, on JAX's C++ dispatch path.

Any effect takes a jitted function off that path. So at the top level the traced function is sealed
inside an effect-free primitive, which gives it a token of its own. A device runs one thread's
programs in order, so no token needs to pass between them.
"""

import contextvars
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from .. import _native
from ..comm import Comm, resolve
from . import leaves, queue, sites
from .jax_internals import EFFECT, eval_jaxpr, is_eager, lower_with_new_token

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_PROGRAMS = 512  # per communicator; each new lambda as an operator adds one

_sealed = Primitive("mpijax_sealed")
_sealed.multiple_results = True


def _run_sealed(*consts: Any, jaxpr: Any) -> list[Any]:
    """The results, and a marker that is ready when the program has run."""
    return [*eval_jaxpr(jaxpr, consts), jnp.zeros((), bool)]


_sealed.def_impl(lambda *consts, jaxpr: _run_sealed(*consts, jaxpr=jaxpr.value))
_sealed.def_abstract_eval(
    lambda *_, jaxpr: [*(v.aval for v in jaxpr.value.outvars), jax.core.ShapedArray((), bool)]
)
mlir.register_lowering(
    _sealed,
    lambda ctx, *consts, jaxpr: lower_with_new_token(
        ctx, functools.partial(_run_sealed, jaxpr=jaxpr.value), consts
    ),
)


class _Opaque:
    """Hides a jaxpr from the passes that look for effects in a primitive's parameters."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _seal(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def sealed(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        if set(traced.effects) == {EFFECT}:
            *results, marker = _sealed.bind(*traced.consts, jaxpr=_Opaque(traced.jaxpr))
        else:  # nothing to hide, or other effects that need JAX's own tokens anyway
            results, marker = jaxpr_as_fun(traced)(), None
        return jax.tree.unflatten(jax.tree.structure(shapes), results), marker

    return sealed


def _dispatch(program: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        result, marker = program(*args, **kwargs)
    except ValueError as error:
        # The C++ path reports a handler's failure with another type than the Python path.
        if str(error).startswith("FAILED_PRECONDITION: mpijax"):
            raise jax.errors.JaxRuntimeError(str(error)) from None
        raise
    if marker is not None:
        queue.dispatched(marker)
    return result


class Jitted:
    """What ``mpijax.jit`` gives. ``lower``, ``trace`` and the like are those of ``jax.jit``."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._plain: Any = jax.jit(function, **options)
        if "out_shardings" in options:
            options = options | {"out_shardings": (options["out_shardings"], None)}
        self._fast: Any = jax.jit(_seal(function), **options)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():  # the outer program must see the effect
            return self._plain(*args, **kwargs)
        queue.join()
        return _dispatch(self._fast, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)

    def clear_cache(self) -> None:
        self._plain.clear_cache()
        self._fast.clear_cache()


def jit(f: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """``jax.jit``, with its arguments and results, but without its per-call cost for effects.

    It nests inside any transformation, and keeps program order with ``jax.jit`` and eager calls.
    """
    return functools.partial(jit, **options) if f is None else Jitted(f, options)


# An eager call's program serves every line that makes the call, so it holds no source line.
_tracing_eager_call = contextvars.ContextVar("tracing_eager_call", default=False)


in_eager_call = _tracing_eager_call.get


def site() -> str:
    """The source line for a call that is being traced."""
    return "" if in_eager_call() else sites.caller()


def _compile(function: Callable[..., Any], static: dict[str, Any]) -> Callable[..., Any]:
    def program(arguments: dict[str, Any]) -> Any:
        previous = _tracing_eager_call.set(True)
        try:
            return function(**arguments, **static)
        finally:
            _tracing_eager_call.reset(previous)

    program.__name__ = function.__name__
    return jax.jit(_seal(program))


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
        result = _dispatch(program, arguments)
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
            if not _is_hashable(*static.values()):  # then each primitive is compiled on its own
                return function(*args, **kwargs)
            return run_now(function, comm, static, arguments, sites.caller())

        return cast(Function, call)

    return decorate
