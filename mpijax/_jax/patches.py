"""The changes that mpijax makes to JAX."""

from collections.abc import Callable
from typing import Any

from jax._src import dispatch
from jax._src.interpreters import batching, pxla
from jax._src.lax.control_flow import conditionals, loops

from .private import EFFECT


def observe_jit_calls(before: Callable[[], None], after: Callable[[Any], None]) -> None:
    """Calls ``before()`` and ``after(token)`` around each ``jax.jit`` call that communicates."""
    tokens = dispatch.RuntimeTokenSet
    get_input, set_result = tokens.get_token_input, tokens.set_token_result

    def get_token_input(self: Any, effect: Any, devices: Any) -> Any:
        if effect is EFFECT:
            before()
        return get_input(self, effect, devices)

    def set_token_result(self: Any, effect: Any, token: Any) -> None:
        if effect is EFFECT:
            after(token)
        set_result(self, effect, token)

    tokens.get_token_input = get_token_input  # type: ignore[method-assign, assignment]
    tokens.set_token_result = set_token_result  # type: ignore[method-assign, assignment]


def _keep_calls_inside_scans() -> None:
    """Differentiating a scan hoists what has loop-invariant operands, such as a receive."""
    hoist = loops._scan_known_hoisting

    def hoist_unless_communicating(jaxpr: Any, consts: Any, residuals: int, *more: Any) -> Any:
        if EFFECT in jaxpr.effects:
            return jaxpr, consts, [False] * residuals, []
        return hoist(jaxpr, consts, residuals, *more)

    loops._scan_known_hoisting = hoist_unless_communicating


def _refuse_batched_predicates() -> None:
    """vmap runs every branch for every lane, and forgets finished lanes in an effectful test."""
    batch_cond = batching.fancy_primitive_batchers[conditionals.cond_p]
    evaluate_while = loops.while_p.abstract_eval

    def batch_cond_checked(batch: Any, operands: Any, axes: Any, **params: Any) -> Any:
        if axes[0] is not None and any(EFFECT in branch.effects for branch in params["branches"]):
            raise NotImplementedError(
                "mpijax: a cond whose predicate is batched by vmap cannot communicate. Make the "
                "call outside the cond and choose with jnp.where, or use jax.lax.map for vmap."
            )
        return batch_cond(batch, operands, axes, **params)

    def evaluate_while_checked(*avals: Any, cond_jaxpr: Any, **params: Any) -> Any:
        if cond_jaxpr.out_avals[0].shape and EFFECT in cond_jaxpr.effects:
            raise NotImplementedError(
                "mpijax: a while_loop predicate that is batched by vmap cannot communicate. "
                "Compute it in the loop's body and carry it, or use jax.lax.map for vmap."
            )
        return evaluate_while(*avals, cond_jaxpr=cond_jaxpr, **params)

    batching.fancy_primitive_batchers[conditionals.cond_p] = batch_cond_checked
    loops.while_p.def_effectful_abstract_eval(evaluate_while_checked)


def _pass_tokens_to_compiled_functions() -> None:
    """From its second call on, ``lower().compile()`` takes a path that forgets the token."""
    create = pxla.MeshExecutable.create_cpp_call

    def create_unless_communicating(self: Any, *args: Any, **kwargs: Any) -> Any:
        if EFFECT in getattr(self.unsafe_call, "ordered_effects", ()):
            return None
        return create(self, *args, **kwargs)

    pxla.MeshExecutable.create_cpp_call = create_unless_communicating  # type: ignore[method-assign]


_keep_calls_inside_scans()
_pass_tokens_to_compiled_functions()
_refuse_batched_predicates()
