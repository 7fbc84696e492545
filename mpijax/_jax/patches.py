"""The changes that mpijax makes to JAX. ``mpijax.init`` applies them.

Each patch wraps one function of JAX, and passes the arguments on untouched unless the program has
mpijax's effect. If a patch cannot be applied, or its probe in probes.py fails, only the feature
that needs the patch raises an error.
"""

import contextvars
import functools
import importlib
import inspect
import itertools
import operator
import re
import types
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, primitives
from jax.interpreters import batching, partial_eval

from .features import NEWEST_TESTED, Feature, disable, is_tested_version, require
from .private import EFFECT, CallEffect

Function = Callable[..., Any]
# An observer runs a jitted program and returns its results. The arguments are the program's calls,
# a function that dispatches the program, and a function that returns our effect's latest token.
Observer = Callable[[frozenset[CallEffect], Callable[[], Any], Callable[[], Any]], Any]

# The errors that show that a private part of JAX no longer has the expected form.
_CHANGED = (ImportError, AttributeError, KeyError, IndexError, TypeError)

# A probe sets this variable in its own thread, so that its programs stay out of the queue.
probe_observer = contextvars.ContextVar[Observer]("probe_observer")


class BatchedPredicateError(NotImplementedError):
    """vmap has batched the predicate of a cond or while_loop that communicates."""


def _private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


def _communicates(value: Any) -> bool:
    """Returns whether the value is our effect, or a jaxpr, equation or tuple that contains it."""
    if type(value) is tuple:
        return any(map(_communicates, value))
    has_effects = isinstance(value, Jaxpr | ClosedJaxpr | JaxprEqn)
    return value is EFFECT or (has_effects and EFFECT in value.effects)


def _replace_if_communicating(original: Function, replacement: Function) -> Function:
    """Wraps ``original`` so that ``replacement`` runs instead if an argument communicates."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        communicates = any(map(_communicates, (*args, *kwargs.values())))
        return (replacement if communicates else original)(*args, **kwargs)

    return wrapper


def _check_if_communicating(original: Function, check: Function) -> Function:
    """Wraps ``original`` so that ``check`` sees the arguments first if one of them communicates."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    return _replace_if_communicating(original, checked)


def _observe_jit_calls(observe: Observer) -> None:
    """Makes ``observe`` run each ``jax.jit`` call that communicates."""
    programs = _private("interpreters.pxla").ExecuteReplicated
    tokens = _private("dispatch").runtime_tokens
    run = programs.__call__
    # The wrapper reads this attribute for every program, so without it JAX itself would break.
    operator.attrgetter("ordered_effects")(programs)

    @functools.wraps(run)
    def observed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if EFFECT not in self.ordered_effects:
            return run(self, *args, **kwargs)
        calls = frozenset(kept for kept in self.keepalive if isinstance(kept, CallEffect))
        dispatch = functools.partial(run, self, *args, **kwargs)
        observer = probe_observer.get(observe)
        return observer(calls, dispatch, lambda: tokens.current_tokens.get(EFFECT))

    programs.__call__ = observed


def _keep_calls_inside_scans() -> None:
    """Stops JAX from hoisting anything out of a differentiated scan that communicates.

    Before version 0.12.2, JAX moves operations with loop-invariant operands out of such a scan. A
    receive in the loop would then run only once.
    """
    loops = _private("lax.control_flow.loops")
    hoist = getattr(loops, "_scan_known_hoisting", None)
    if hoist is None:  # The probe finds out whether this JAX hoists by other means.
        return

    def hoist_nothing(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(hoist).bind(*args, **kwargs)
        jaxpr, consts, num_residuals, *_ = bound.arguments.values()
        return jaxpr, consts, [False] * num_residuals, []

    loops._scan_known_hoisting = _replace_if_communicating(hoist, hoist_nothing)


def _keep_calls_inside_checkpointed_scans() -> None:
    """Does the same for a scan under ``jax.checkpoint``, for which JAX has a separate rule.

    That rule hoists by splitting the loop's body with ``partial_eval_jaxpr_nounits``. The rest of
    JAX needs that function as it is, so only a copy of the rule gets the replacement.
    """
    if not hasattr(_private("lax.control_flow.loops"), "_scan_known_hoisting"):
        return  # JAX has removed both kinds of hoisting together.
    pe = _private("interpreters.partial_eval")
    rules = pe.partial_eval_jaxpr_custom_rules
    rule = rules[primitives.scan_p]

    def hoist_nothing(body: Any, varies: list[bool], _: Any) -> Any:
        """Splits the body into a part that only forwards the constants, and the whole body."""
        is_constant = [not flag for flag in varies]
        constants = list(itertools.compress(body.in_avals, is_constant))
        identity = jax.make_jaxpr(lambda *values: values)(*constants).jaxpr
        # The rule reuses this debug information for a function with other arguments.
        debug_info = identity.debug_info.with_unknown_names()
        hoisted = pe.close_jaxpr(identity.replace(debug_info=debug_info))
        in_loop = pe.move_binders_to_front(body, is_constant)
        return hoisted, in_loop, [True] * len(body.out_avals), constants

    patched_pe = types.SimpleNamespace(**vars(pe) | {"partial_eval_jaxpr_nounits": hoist_nothing})
    patched_rule = types.FunctionType(rule.__code__, rule.__globals__ | {"pe": patched_pe})
    rules[primitives.scan_p] = _replace_if_communicating(rule, patched_rule)


def _guard_scan_gradients() -> None:
    """Makes differentiating a scan that communicates require ``Feature.SCAN_GRADIENT``.

    A hoisted call would produce wrong numbers silently, so the check is in the scan's own rules.
    """
    linearizations = getattr(_private("interpreters.ad"), "primitive_linearizations", {})
    pe = _private("interpreters.partial_eval")
    checkpoint_rules = getattr(pe, "partial_eval_jaxpr_custom_rules", {})
    for rules in (partial_eval.custom_partial_eval_rules, linearizations, checkpoint_rules):
        if primitives.scan_p in rules:
            rules[primitives.scan_p] = _check_if_communicating(
                rules[primitives.scan_p], lambda *_, **__: require(Feature.SCAN_GRADIENT)
            )


def _reject_batched_predicates() -> None:
    """Makes vmap raise for a batched predicate that would decide whether a call is made.

    With a batched predicate, vmap runs every branch of a cond for every element of the batch. In a
    while_loop whose predicate has an effect, vmap loses track of the elements that have finished.
    """

    def check_cond(*args: Any, **params: Any) -> None:
        require(Feature.VMAP)
        predicate_axis = args[2][0]  # A batching rule takes the batch, the operands and their axes.
        if predicate_axis is not None:
            raise BatchedPredicateError(
                "mpijax: a cond whose predicate is batched by vmap cannot communicate. Make the "
                "call outside the cond and choose with jnp.where, or use jax.lax.map for vmap."
            )

    def check_while(*_: Any, **params: Any) -> None:
        try:
            predicate = params["cond_jaxpr"]
            is_batched = bool(predicate.out_avals[0].shape)
        except _CHANGED as error:  # This check also runs for loops outside vmap, which still work.
            disable(Feature.VMAP, error)
            return
        if is_batched and _communicates(predicate):
            raise BatchedPredicateError(
                "mpijax: a while_loop predicate that is batched by vmap cannot communicate. "
                "Compute it in the loop's body and carry it, or use jax.lax.map for vmap."
            )

    rules, cond, loop = batching.fancy_primitive_batchers, primitives.cond_p, primitives.while_p
    rules[cond] = _check_if_communicating(rules[cond], check_cond)
    loop.def_effectful_abstract_eval(_check_if_communicating(loop.abstract_eval, check_while))


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def warn_if_untested() -> None:
    """Warns if the installed JAX is newer than the newest tested version."""
    if _version_numbers(jax.__version__) > _version_numbers(NEWEST_TESTED):
        warnings.warn(
            f"mpijax is tested up to jax {NEWEST_TESTED}, and this is jax {jax.__version__}. If "
            "this version breaks a feature, that feature raises an error; please report it.",
            stacklevel=1,
        )


def apply(observe_jit: Observer) -> None:
    """Applies all patches. ``observe_jit`` will run each ``jax.jit`` call that communicates."""
    patches: list[tuple[Feature, Callable[[], None]]] = [
        (Feature.JAX_JIT, functools.partial(_observe_jit_calls, observe_jit)),
        (Feature.SCAN_GRADIENT, _keep_calls_inside_scans),
        (Feature.SCAN_GRADIENT, _keep_calls_inside_checkpointed_scans),
        (Feature.VMAP, _reject_batched_predicates),
    ]
    for feature, patch in patches:
        try:
            patch()
        except _CHANGED as error:
            disable(feature, error)
    if not is_tested_version():
        _guard_scan_gradients()
