"""The changes that mpijax makes to JAX, which ``init`` applies.

Each wraps a function, and hands it the arguments untouched unless a program has mpijax's effect.
Where JAX no longer has what a patch expects, that patch's feature raises, and all else goes on.
"""

import enum
import functools
import importlib
import inspect
import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import primitives
from jax.interpreters import batching, partial_eval

from .private import EFFECT, CallEffect

NEWEST_TESTED = "0.12.1"

Function = Callable[..., Any]
# (the program's uses, a function that dispatches it, one that then gives its token) -> its results
Observer = Callable[[frozenset[CallEffect], Callable[[], Any], Callable[[], Any]], Any]
_CHANGED = (ImportError, AttributeError, KeyError, IndexError, TypeError)


class Feature(enum.Enum):
    """What depends on a patch, and what to do without it."""

    JAX_JIT = "communicate under jax.jit", "Use mpijax.jit"
    SCAN_GRADIENT = "take the gradient of a scan that communicates", "Write it as a Python loop"
    VMAP = "communicate under vmap", "Use jax.lax.map"


_lost: dict[Feature, Exception] = {}


def require(feature: Feature) -> None:
    if feature in _lost:
        what, instead = feature.value
        raise NotImplementedError(
            f"mpijax cannot {what} on jax {jax.__version__}, whose internals have changed "
            f"({_lost[feature]}). {instead}, upgrade mpijax, or install jax {NEWEST_TESTED}."
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


def _communicates(value: Any) -> bool:
    """Whether it is our effect, a jaxpr that has it, or a tuple with such a jaxpr."""
    if type(value) is tuple:
        return any(map(_communicates, value))
    is_jaxpr = type(value).__name__.endswith("Jaxpr")
    return value is EFFECT or (is_jaxpr and EFFECT in getattr(value, "effects", ()))


def _guarded(original: Function, instead: Function) -> Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        ours = any(map(_communicates, (*args, *kwargs.values())))
        return (instead if ours else original)(*args, **kwargs)

    return wrapper


def _checking(original: Function, check: Function) -> Function:
    def checked(*args: Any, **kwargs: Any) -> Any:
        check(*args, **kwargs)
        return original(*args, **kwargs)

    return _guarded(original, checked)


def _expect(function: Function, *patterns: str) -> Function:
    """The function, if its first parameters have these names."""
    names = list(inspect.signature(function).parameters)
    if len(names) < len(patterns) or not all(map(re.fullmatch, patterns, names)):
        raise TypeError(f"{function.__name__} now takes {', '.join(names)}")
    return function


def _observe_jit_calls(observe: Observer) -> None:
    """Has ``observe`` run each ``jax.jit`` call that communicates."""
    programs = _private("interpreters.pxla").ExecuteReplicated
    tokens = _private("dispatch").runtime_tokens
    run = _expect(programs.__call__, "self")
    operator.attrgetter("ordered_effects", "keepalive")(programs)
    operator.attrgetter("current_tokens")(tokens)

    @functools.wraps(run)
    def observed(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if EFFECT not in self.ordered_effects:
            return run(self, *args, **kwargs)
        uses = frozenset(kept for kept in self.keepalive if isinstance(kept, CallEffect))
        call = functools.partial(run, self, *args, **kwargs)
        return observe(uses, call, lambda: tokens.current_tokens.get(EFFECT))

    programs.__call__ = observed


def _keep_calls_inside_scans() -> None:
    """Differentiating a scan hoists what has loop-invariant operands, such as a receive."""
    loops = _private("lax.control_flow.loops")
    if _numbers(jax.__version__) >= [0, 12, 2] and not any("hoist" in name for name in dir(loops)):
        return  # JAX has stopped doing that
    hoist = _expect(loops._scan_known_hoisting, "jaxpr.*", ".*consts", "num_.*")

    def hoist_nothing(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(hoist).bind(*args, **kwargs)
        jaxpr, consts, num_residuals, *_ = bound.arguments.values()
        return jaxpr, consts, [False] * num_residuals, []

    loops._scan_known_hoisting = _guarded(hoist, hoist_nothing)


def _refuse_scan_gradients() -> None:
    """In place of the patch above, since a hoisted call would give wrong numbers."""
    linearisations = getattr(_private("interpreters.ad"), "primitive_linearizations", {})
    for rules in (partial_eval.custom_partial_eval_rules, linearisations):
        if primitives.scan_p in rules:
            rules[primitives.scan_p] = _checking(
                rules[primitives.scan_p], lambda *_, **__: require(Feature.SCAN_GRADIENT)
            )


def _refuse_batched_predicates() -> None:
    """vmap runs every branch for every lane, and forgets finished lanes in an effectful test."""

    def check_cond(_: Any, __: Any, axes: Any, *more: Any, **params: Any) -> None:
        if axes[0] is not None:
            raise NotImplementedError(
                "mpijax: a cond whose predicate is batched by vmap cannot communicate. Make the "
                "call outside the cond and choose with jnp.where, or use jax.lax.map for vmap."
            )

    def check_while(*_: Any, **params: Any) -> None:
        try:
            test = params["cond_jaxpr"]
            is_batched = bool(test.out_avals[0].shape)
        except _CHANGED as error:
            _lost[Feature.VMAP] = error
            return
        if is_batched and _communicates(test):
            raise NotImplementedError(
                "mpijax: a while_loop predicate that is batched by vmap cannot communicate. "
                "Compute it in the loop's body and carry it, or use jax.lax.map for vmap."
            )

    rules, cond, loop = batching.fancy_primitive_batchers, primitives.cond_p, primitives.while_p
    rules[cond] = _checking(_expect(rules[cond], ".*", ".*", "dims|.*axes"), check_cond)
    loop.def_effectful_abstract_eval(_checking(loop.abstract_eval, check_while))


def warn_if_untested() -> None:
    if _numbers(jax.__version__) > _numbers(NEWEST_TESTED):
        warnings.warn(
            f"mpijax is tested up to jax {NEWEST_TESTED}, and this is "
            f"{jax.__version__}. A feature that it breaks raises an error; please report that.",
            stacklevel=1,
        )


def apply(observe_jit: Observer) -> None:
    patches: dict[Feature, Callable[[], None]] = {
        Feature.JAX_JIT: functools.partial(_observe_jit_calls, observe_jit),
        Feature.SCAN_GRADIENT: _keep_calls_inside_scans,
        Feature.VMAP: _refuse_batched_predicates,
    }
    for feature, patch in patches.items():
        try:
            patch()
        except _CHANGED as error:
            _lost[feature] = error
    if Feature.SCAN_GRADIENT in _lost:
        _refuse_scan_gradients()
