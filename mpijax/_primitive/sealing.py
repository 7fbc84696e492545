"""Calls from Python, on JAX's C++ dispatch path.

Any effect takes a jitted function off that path. So at the top level the traced function is sealed
inside an effect-free primitive, which gives it a token of its own. A device runs one thread's
programs in order, so no token needs to pass between them.
"""

import contextvars
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from .._jax.private import EFFECTS, is_eager, lower_with_new_token
from .._runtime import queue

_sealed = Primitive("mpijax_sealed")
_sealed.multiple_results = True


def _run_sealed(*consts: Any, jaxpr: Any) -> list[Any]:
    """The results, and a marker that is ready when the program has run."""
    return [*eval_jaxpr(jaxpr, consts), jnp.zeros((), bool)]


_sealed.def_impl(lambda *consts, jaxpr: _run_sealed(*consts, jaxpr=jaxpr.value))
_sealed.def_abstract_eval(
    lambda *_, jaxpr: [*(v.aval for v in jaxpr.value.outvars), jax.core.ShapedArray((), bool)]
)

_lowering = contextvars.ContextVar("lowering_sealed_program", default=False)
is_lowering = _lowering.get


def _lower_sealed(ctx: Any, *consts: Any, jaxpr: Any) -> Any:
    previous = _lowering.set(True)
    try:
        return lower_with_new_token(ctx, functools.partial(_run_sealed, jaxpr=jaxpr.value), consts)
    finally:
        _lowering.reset(previous)


mlir.register_lowering(_sealed, _lower_sealed)


class _Opaque:
    """Hides a jaxpr from the passes that look for effects in a primitive's parameters."""

    def __init__(self, value: Any) -> None:
        self.value = value


def seal(
    function: Callable[..., Any], if_it_communicates: Callable[[], None] = lambda: None
) -> Callable[..., Any]:
    @functools.wraps(function)
    def sealed(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        if set(traced.effects) == EFFECTS:
            if_it_communicates()
            *results, marker = _sealed.bind(*traced.consts, jaxpr=_Opaque(traced.jaxpr))
        else:  # It does not communicate, or has other effects that need JAX's tokens anyway.
            results, marker = jaxpr_as_fun(traced)(), None
        return jax.tree.unflatten(jax.tree.structure(shapes), results), marker

    return sealed


def dispatch(program: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # A sharded program may set its mesh for good, and still call us on its local shards.
    if queue.untracked and jax.sharding.get_abstract_mesh().size > 1:
        with jax.set_mesh(None):
            return dispatch(program, *args, **kwargs)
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
        self._fast: Any = jax.jit(seal(function, self._found_to_communicate), **options)
        self._may_communicate = False

    def _found_to_communicate(self) -> None:
        """Called while tracing, which comes before the first run."""
        self._may_communicate = True
        queue.join()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():  # the outer program must see the effect
            return self._plain(*args, **kwargs)
        if self._may_communicate:
            try:
                queue.join()
            except queue.Taken:
                if self._fast.eval_shape(*args, **kwargs)[1] is not None:  # with these arguments
                    raise
        return dispatch(self._fast, *args, **kwargs)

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
