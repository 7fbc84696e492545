"""The effects of mpijax's calls, and the private names of JAX that have no public counterpart."""

import dataclasses
from collections.abc import Callable, Sequence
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
        # JAX would otherwise reject a sharded program before mpijax can, and with less advice.
        effects.shardable_ordered_effects,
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

__all__ = ["backends_are_initialized", "runtime_tokens"]


class Communication(Effect):
    """The ordered effect that keeps calls in program order, and keeps unused calls alive."""

    def __repr__(self) -> str:
        return "MPI"


@dataclasses.dataclass(frozen=True)
class CallEffect(Effect):
    """An unordered effect that describes one call, so that a program's effects list its calls.

    If the program fails, mpijax reports these calls to the other ranks as skipped. Every call has
    such an effect, even if there is nothing to report: JAX's fast path for ``lower().compile()``
    drops the token of an ordered effect, but is not taken if there is an unordered effect.

    Attributes:
        comm_id: The id of the communicator, or None if no other rank waits for the call.
        name: The name of the call in error messages.
        site: The source line, as "file.py:12". It is empty in the program of an eager call.
        is_message: Whether the call is point-to-point rather than collective.
    """

    comm_id: int | None = None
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

# Returns whether the caller is outside all JAX transformations.
is_eager: Callable[[], bool] = trace_state_clean
TOKEN = abstract_token


def lower_with_new_token(ctx: Any, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Lowers ``function`` with a new token for our effect, and discards the resulting token."""
    inner = ctx.replace(tokens_in=mlir.TokenSet.create([EFFECT]), tokens_out=None)
    return mlir.lower_fun(function)(inner, *operands)


def num_devices(ctx: Any) -> int:
    """Returns the number of devices on which the program that is being lowered will run."""
    context = ctx.module_context.axis_context
    return context.mesh.size if hasattr(context, "mesh") else getattr(context, "num_devices", 1)


def pass_token(ctx: Any, token: Any) -> None:
    """Makes ``token`` the token that the next call in the program will take."""
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))


def keep_with_program(ctx: Any, call: CallEffect) -> None:
    """Attaches the call to the compiled program, where the patch of JAX's dispatch finds it.

    By the time that a program runs, JAX has dropped its list of unordered effects.
    """
    ctx.module_context.add_keepalive(call)


def forget_token() -> None:
    """Makes this thread's next program start from a new token. Other effects keep theirs."""
    # If JAX has renamed its tables of tokens, the probe of jax.jit fails, and no program leaves a
    # token. The defaults here and below keep eager calls and mpijax.jit working in that case.
    getattr(runtime_tokens, "current_tokens", {}).pop(EFFECT, None)


def forget_failed_tokens() -> None:
    """Drops a failed program's tokens, which would fail later programs and ``effects_barrier``."""
    forget_token()
    outputs = getattr(runtime_tokens, "output_runtime_tokens", {})
    for device, token in list(outputs.items()):
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError:
            del outputs[device]
