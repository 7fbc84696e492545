"""JAX's private names that have no public counterpart, and the effect that is made of them."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Effect
from jax.interpreters import mlir

try:
    from jax._src import effects
    from jax._src.core import abstract_token, trace_state_clean
    from jax._src.dispatch import runtime_tokens
    from jax._src.xla_bridge import backends_are_initialized

    _ORDERED = [
        effects.ordered_effects,
        effects.shardable_ordered_effects,  # so that our own refusal, with its advice, comes first
    ]
    _ALLOWED = [
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.custom_derivatives_allowed_effects,
        effects.remat_allowed_effects,
        # Without this, a differentiated scan would drop a call whose result one rank ignores.
        effects.partial_eval_kept_effects,
    ]
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"mpijax cannot run on jax {jax.__version__}: {error}. Upgrade mpijax, or downgrade jax."
    ) from error

__all__ = ["backends_are_initialized"]


class Communication(Effect):
    """The ordered effect that keeps calls in program order, and keeps unused ones alive."""

    def __repr__(self) -> str:
        return "MPI"


@dataclasses.dataclass(frozen=True)
class CallEffect(Effect):
    """An unordered effect that tells which calls are lost if a program fails.

    JAX's fast path for ``lower().compile()`` forgets the token of an ordered effect, but steps
    aside for this kind, so every call has one.
    """

    comm_id: int | None = None  # None for a call that no other rank waits for
    name: str = ""
    site: str = ""
    is_message: bool = False

    def __repr__(self) -> str:
        return "MPI token"


EFFECT = Communication()

for _kinds in _ORDERED + _ALLOWED:
    _kinds.add_type(Communication)
for _kinds in _ALLOWED:
    _kinds.add_type(CallEffect)

is_eager: Callable[[], bool] = trace_state_clean
TOKEN = abstract_token


def lower_with_new_token(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    inner = ctx.replace(tokens_in=mlir.TokenSet.create([EFFECT]), tokens_out=None)
    return mlir.lower_fun(function)(inner, *operands)


def num_devices(ctx: Any) -> int:
    """On how many devices the program that is being lowered will run."""
    context = ctx.module_context.axis_context
    return context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)


def pass_token(ctx: Any, token: Any) -> None:
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))


def keep_with_program(ctx: Any, use: CallEffect) -> None:
    """For the patch that sees the program run, by which time JAX has dropped its effects."""
    ctx.module_context.add_keepalive(use)


def reports_nan(error: BaseException) -> bool:
    """Whether it is what ``jax_debug_nans`` raises internally, before it runs a function again."""
    return type(error).__name__ == "InternalFloatingPointError"


def check_not_rerunning(error: BaseException) -> None:
    """``error`` is the exception that is being handled."""
    if reports_nan(error):
        raise FloatingPointError(
            f"invalid value ({getattr(error, 'ty', 'nan')}) in the result of a function that "
            "communicates. mpijax does not let JAX run it again to find the operation, since the "
            "other ranks would not. Look for it on one rank, or with jax.disable_jit()."
        )


@contextlib.contextmanager
def nan_checks_off() -> Iterator[None]:
    """Leaving ``jax.debug_nans(False)`` would turn this thread's fast path's check off for good."""
    hook: Any = getattr(sys.modules.get("jax._src.api"), "_post_hook_state", None)
    if not hasattr(hook, "swap_local"):
        yield
        return
    before = hook.swap_local(None)
    try:
        with jax.debug_nans(False), jax.debug_infs(False):
            yield
    finally:
        hook.set_local(before)


def forget_token() -> None:
    """Makes this thread's next program start from a new token. Other effects keep theirs."""
    getattr(runtime_tokens, "current_tokens", {}).pop(EFFECT, None)


def forget_failed_tokens() -> None:
    """The tokens of a failed program would fail every later one, and ``jax.effects_barrier``."""
    forget_token()
    outputs = getattr(runtime_tokens, "output_runtime_tokens", {})
    for device, token in list(outputs.items()):
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError:
            del outputs[device]
