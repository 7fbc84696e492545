"""Runs ``mpijax.jit`` functions and eager calls on JAX's fast C++ dispatch path.

Any effect makes a jitted function take JAX's slow Python path. So when a function is called outside
all transformations, its jaxpr is wrapped in a primitive that declares no effect. That primitive
creates a token of its own to order the calls inside it. No token needs to pass from one program to
the next, because _runtime/queue.py keeps the programs in order.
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

from .._jax.private import EFFECT, CallEffect, is_eager, lower_with_new_token
from .._runtime import queue

# The attribute that ``hide_effect`` sets on an error that the traced function has raised.
_RAISED_WHILE_TRACING = "_mpijax_raised_while_tracing"

_effect_free_call = Primitive("mpijax_effect_free_call")
_effect_free_call.multiple_results = True


def _evaluate(*consts: Any, jaxpr: Any) -> list[Any]:
    """Returns the jaxpr's results, and one more array that is ready when the program has run."""
    return [*eval_jaxpr(jaxpr, consts), jnp.zeros((), bool)]


_effect_free_call.def_impl(lambda *consts, jaxpr: _evaluate(*consts, jaxpr=jaxpr.value))
_effect_free_call.def_abstract_eval(
    lambda *_, jaxpr: [*(v.aval for v in jaxpr.value.outvars), jax.core.ShapedArray((), bool)]
)

_lowering = contextvars.ContextVar("lowering_effect_free_call", default=False)
# Returns whether the call that is being lowered is inside a function whose effect is hidden.
is_lowering = _lowering.get


def _lower(ctx: Any, *consts: Any, jaxpr: Any) -> Any:
    previous = _lowering.set(True)
    try:
        return lower_with_new_token(ctx, functools.partial(_evaluate, jaxpr=jaxpr.value), consts)
    finally:
        _lowering.reset(previous)


mlir.register_lowering(_effect_free_call, _lower)


class _Opaque:
    """Hides a jaxpr from the passes that look for effects in a primitive's parameters."""

    def __init__(self, value: Any) -> None:
        self.value = value


def hide_effect(
    function: Callable[..., Any], if_it_communicates: Callable[[bool], None] = lambda _: None
) -> Callable[..., Any]:
    """Wraps a function so that ``jax.jit`` sees none of mpijax's effects.

    The wrapper returns the function's result and a ``queue.Marker``. The marker is None, and
    nothing is hidden, if the function does not communicate or has other effects that need tokens.

    Args:
        function: The function to wrap.
        if_it_communicates: Called while tracing, if an effect is hidden. Its argument says whether
            the program uses all its array arguments.
    """

    @functools.wraps(function)
    def without_effect(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        try:
            traced, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        except (RuntimeError, ValueError) as error:
            vars(error)[_RAISED_WHILE_TRACING] = True
            raise
        calls = frozenset(effect for effect in traced.effects if isinstance(effect, CallEffect))
        marker: queue.Marker | None = None
        if set(traced.effects) == {EFFECT, *calls}:
            # The traced lambda closes over the arguments, so the used arguments are its constants.
            used = set(map(id, traced.consts))
            inputs = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            if_it_communicates(used.issuperset(map(id, inputs)))
            *results, done = _effect_free_call.bind(*traced.consts, jaxpr=_Opaque(traced.jaxpr))
            marker = {calls: done}
        else:
            results = jaxpr_as_fun(traced)()
        return jax.tree.unflatten(jax.tree.structure(shapes), results), marker

    return without_effect


def _calls_of(
    program: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> frozenset[CallEffect] | None:
    """Returns the calls that the program hides for these arguments, or None if it hides none."""
    try:
        marker = program.eval_shape(*args, **kwargs)[1]
    except Exception:  # JAX rejects the arguments, so there is no program.
        return None
    return marker and next(iter(marker))


def dispatch(
    program: Any, args: tuple[Any, ...], kwargs: dict[str, Any], may_be_followed: bool = False
) -> Any:
    """Starts ``program``, which is ``jax.jit(hide_effect(f))``, and adds it to the queue.

    Returns the result of ``f``. With ``may_be_followed``, a program that takes this result as an
    argument may be dispatched without waiting for this program.
    """
    # A sharded program may set a mesh for its whole run, and still call mpijax on its local shards.
    if queue.sharded_marker and jax.sharding.get_abstract_mesh().size > 1:
        with jax.set_mesh(None):
            return dispatch(program, args, kwargs, may_be_followed)
    try:
        result, marker = program(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        if _RAISED_WHILE_TRACING in vars(error) or not (calls := _calls_of(program, args, kwargs)):
            raise
        if (failure := queue.report_failed_dispatch(calls, error)) is error:
            raise
        raise failure from None
    if marker is not None:
        queue.dispatched(marker)
        if may_be_followed:
            queue.record_results(result)
    return result


class Jitted:
    """The function that ``mpijax.jit`` returns.

    It holds two jitted versions of the user's function. A call from plain Python runs the version
    whose effect is hidden. A call under a transformation runs the ordinary ``jax.jit`` version,
    which also provides ``lower``, ``trace`` and the other attributes.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._plain: Any = jax.jit(function, **options)
        if "out_shardings" in options:  # The fast version also returns a marker.
            options = options | {"out_shardings": (options["out_shardings"], None)}
        self._fast: Any = jax.jit(hide_effect(function, self._found_to_communicate), **options)
        self._may_communicate = False
        # JAX drops unused arguments, so a program does not fail just because such an argument has.
        self._uses_all_arguments = True

    def _found_to_communicate(self, uses_all_arguments: bool) -> None:
        """Runs while tracing, and waits for the queue, which ``__call__`` may not have done."""
        self._may_communicate = True
        self._uses_all_arguments &= uses_all_arguments
        queue.wait_unless_dependent(())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_eager():  # The enclosing program must see the effect.
            return self._plain(*args, **kwargs)
        if self._may_communicate:
            try:
                queue.wait_unless_dependent((args, kwargs) if self._uses_all_arguments else ())
            except queue.OwnedByAnotherThread:
                # Any thread may run the function with arguments for which it makes no call.
                if self._fast.eval_shape(*args, **kwargs)[1] is not None:
                    raise
        return dispatch(self._fast, args, kwargs, True)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_plain"), name)

    def clear_cache(self) -> None:
        """Drops the traced and compiled programs of both versions."""
        self._plain.clear_cache()
        self._fast.clear_cache()


def jit(f: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compiles a function like ``jax.jit``, with less overhead for each call if it communicates.

    mpijax's operations have an effect, and any effect makes ``jax.jit`` take its slow Python
    dispatch path. ``mpijax.jit`` hides that effect when the function is called from plain Python,
    so use it for short steps. A function with other effects, such as ``jax.debug.print``, is as
    slow as under ``jax.jit``.

    The compiled function can be nested in any JAX transformation, where it acts as ``jax.jit``
    does. Its communication stays in program order with ``jax.jit`` functions and eager calls.

    Args:
        f: The function to compile. If it is omitted, the result is a decorator.
        **options: Any keyword arguments of ``jax.jit``, such as ``static_argnames`` or
            ``donate_argnums``.

    Returns:
        A function with the arguments and results of ``f``, and with the methods of a ``jax.jit``
            function, such as ``lower`` and ``trace``. It may return before the program has
            finished, so an error may appear only when a result is read or in
            ``mpijax.synchronize()``.

    Communication:
        None of its own. Each call of the compiled function makes the calls that ``f`` makes.

    Examples:
        On two ranks, as rank 0 sees it:

        >>> @mpijax.jit
        ... def share(x):
        ...     return x / mpijax.allreduce(x)
        >>> float(share(1.0 + 2 * mpijax.rank()))
        0.25
    """
    return functools.partial(jit, **options) if f is None else Jitted(f, options)
