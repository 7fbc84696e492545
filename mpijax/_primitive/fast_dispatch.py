"""Calls from Python, on JAX's C++ dispatch path.

Any effect takes a jitted function off that path. So at the top level the traced function is sealed
inside an effect-free primitive, which gives it a token of its own. The queue keeps programs in
order, so no token needs to pass between them.
"""

import contextlib
import contextvars
import functools
import re
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import mlir

from .._jax.private import EFFECT, CallEffect, is_eager, lower_with_new_token
from .._runtime import queue, skipped_calls

_sealed = Primitive("mpijax_sealed")
_sealed.multiple_results = True


def _run_sealed(*consts: Any, jaxpr: Any) -> list[Any]:
    """The results, and an array that is ready when the program has run."""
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


def hide_effect(
    function: Callable[..., Any], if_it_communicates: Callable[[bool], None] = lambda _: None
) -> Callable[..., Any]:
    """``if_it_communicates`` learns whether the program uses all its arguments."""

    @functools.wraps(function)
    def sealed(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        uses = frozenset(effect for effect in traced.effects if isinstance(effect, CallEffect))
        marker: queue.Marker | None = None
        if set(traced.effects) == {EFFECT, *uses}:
            used = set(map(id, traced.consts))
            inputs = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            if_it_communicates(used.issuperset(map(id, inputs)))
            *results, done = _sealed.bind(*traced.consts, jaxpr=_Opaque(traced.jaxpr))
            marker = {uses: done}
        else:  # It does not communicate, or has other effects that need JAX's tokens anyway.
            results = jaxpr_as_fun(traced)()
        return jax.tree.unflatten(jax.tree.structure(shapes), results), marker

    return sealed


def dispatch(
    program: Any, args: tuple[Any, ...], kwargs: dict[str, Any], joins: bool = False
) -> Any:
    # A sharded program may set its mesh for good, and still call us on its local shards.
    if queue.sharded_marker and jax.sharding.get_abstract_mesh().size > 1:
        with jax.set_mesh(None):
            return dispatch(program, args, kwargs, joins)
    try:
        result, marker = program(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        status = re.match(r"[A-Z_]+: (mpijax)?", str(error))
        if status or isinstance(error, RuntimeError):  # so it may have come after the tracing
            with contextlib.suppress(Exception):
                for uses in program.eval_shape(*args, **kwargs)[1] or ():
                    skipped_calls.report(uses, error)
        if status and status[1] and isinstance(error, ValueError):
            # The C++ path reports a handler's failure with another type than the Python path.
            skipped_calls.mark_reported(failure := jax.errors.JaxRuntimeError(str(error)))
            raise failure from None
        raise
    if marker is not None:
        queue.dispatched(marker)
        if joins:
            queue.record_results(result)
    return result


class Jitted:
    """What ``mpijax.jit`` gives. ``lower``, ``trace`` and the like are those of ``jax.jit``."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._plain: Any = jax.jit(function, **options)
        if "out_shardings" in options:
            options = options | {"out_shardings": (options["out_shardings"], None)}
        self._fast: Any = jax.jit(hide_effect(function, self._found_to_communicate), **options)
        self._may_communicate = False
        self._uses_all_arguments = True

    def _found_to_communicate(self, uses_all_arguments: bool) -> None:
        """Called while tracing, which comes before the first run."""
        self._may_communicate = True
        self._uses_all_arguments &= uses_all_arguments
        queue.wait_unless_dependent(())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():  # the outer program must see the effect
            return self._plain(*args, **kwargs)
        if self._may_communicate:
            try:
                queue.wait_unless_dependent((args, kwargs) if self._uses_all_arguments else ())
            except queue.OwnedByAnotherThread:
                if self._fast.eval_shape(*args, **kwargs)[1] is not None:  # with these arguments
                    raise
        return dispatch(self._fast, args, kwargs, True)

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
