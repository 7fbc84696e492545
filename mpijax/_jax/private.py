"""JAX's private names that have no public counterpart, and the effect that is made of them."""

from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core, dispatch, effects, xla_bridge
from jax.extend.core import Effect
from jax.interpreters import mlir


class Communication(Effect):
    """The ordered effect that keeps calls in program order, and keeps unused ones alive."""

    def __repr__(self) -> str:
        return "MPI"


EFFECT = Communication()

for _allowed in (
    effects.ordered_effects,
    effects.shardable_ordered_effects,  # so that our own refusal, with its advice, comes first
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    # Without this, a differentiated scan would drop a call whose result one rank ignores.
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(Communication)

is_eager: Callable[[], bool] = core.trace_state_clean
backends_are_initialized = xla_bridge.backends_are_initialized
TOKEN = core.abstract_token


def lower_with_new_token(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    inner = ctx.replace(tokens_in=mlir.TokenSet.create([EFFECT]), tokens_out=None)
    return mlir.lower_fun(function)(inner, *operands)


def num_devices(ctx: Any) -> int:
    """On how many devices the program that is being lowered will run."""
    context = ctx.module_context.axis_context
    return context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)


def pass_token(ctx: Any, token: Any) -> None:
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))


def forget_tokens() -> None:
    """Drops this thread's tokens. That of a failed call would fail every later call."""
    dispatch.runtime_tokens.current_tokens.pop(EFFECT, None)
    dispatch.runtime_tokens.output_runtime_tokens.clear()
