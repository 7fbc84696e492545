"""The probes of the patches in patches.py and of ``num_devices``. features.py says when they run.

The probes use a dummy call, which has the effects of a real call but communicates nothing.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive, jaxprs_in_params, primitives
from jax.interpreters import batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from . import patches, private
from .features import Feature, expect, probe_for
from .private import EFFECT, CallEffect

_DUMMY_EFFECT = CallEffect(name="probe")
_SCALAR = jax.ShapeDtypeStruct((), np.float32)
_VECTOR = jax.ShapeDtypeStruct((2,), np.float32)

_dummy = Primitive("mpijax_probe")
_dummy.def_effectful_abstract_eval(lambda aval, on_lowering: (aval, {EFFECT, _DUMMY_EFFECT}))
batching.fancy_primitive_batchers[_dummy] = lambda _, operands, axes, **params: (
    _dummy.bind(*operands, **params),
    axes[0],
)


def _lower_dummy(ctx: Any, operand: Any, on_lowering: Callable[[Any], None]) -> list[Any]:
    on_lowering(ctx)
    private.keep_with_program(ctx, _DUMMY_EFFECT)
    private.pass_token(ctx, ctx.tokens_in.get(EFFECT))
    return [operand]


mlir.register_lowering(_dummy, _lower_dummy)


def _dummy_call(x: Any, on_lowering: Callable[[Any], None] = lambda ctx: None) -> Any:
    """Returns ``x``. Lowering the call passes the lowering context to ``on_lowering``."""
    return _dummy.bind(x, on_lowering=on_lowering)


@probe_for(Feature.JAX_JIT, needs_backend=True)
def _probe_jit_dispatch() -> None:
    """Every run of a jitted function must reach the observer, with its calls and its token."""
    seen = []

    def observe(calls: Any, run: Callable[[], Any], token: Callable[[], Any]) -> Any:
        private.forget_token()
        expect(token() is None, "the token of an effect cannot be dropped")
        results = run()
        expect(hasattr(token(), "block_until_ready"), "a program leaves no token")
        expect(private.runtime_tokens.output_runtime_tokens, "a device leaves no token")
        seen.append(calls)
        return results

    patches.probe_observer.set(observe)
    x = np.float32(0)
    jitted = jax.jit(lambda x: _dummy_call(x))
    for program in (jitted, jitted.lower(x).compile()):
        program(x), program(x)  # The second run would take JAX's C++ fast path, if it could.
    expect(seen == [{_DUMMY_EFFECT}] * 4, "jit bypasses the dispatch function that mpijax wraps")


def _dummy_calls_in(jaxpr: Any, in_scan: bool = False) -> Iterator[bool]:
    """Yields, for each dummy call in the jaxpr, whether the call is inside a scan."""
    for equation in jaxpr.eqns:
        if equation.primitive is _dummy:
            yield in_scan
        for inner in jaxprs_in_params(equation.params):
            yield from _dummy_calls_in(inner, in_scan or equation.primitive is primitives.scan_p)


@probe_for(Feature.SCAN_GRADIENT)
def _probe_scan_gradient() -> None:
    """A call with loop-invariant operands must stay inside a scan that is differentiated."""

    def loop(weight: Any) -> Any:
        def step(carry: Any, _: None) -> tuple[Any, None]:
            return carry * _dummy_call(np.float32(1)), None

        return lax.scan(step, weight, length=2)[0]

    def transposed(x: Any) -> Any:
        return jax.linear_transpose(loop, x)(x)

    # Each of these derivatives goes through a different rule of the scan.
    for derivative in (jax.grad(loop), transposed, jax.grad(jax.checkpoint(loop))):
        in_scan = list(_dummy_calls_in(jax.make_jaxpr(derivative)(_SCALAR).jaxpr))
        expect(in_scan and all(in_scan), "differentiation moves a call out of a scan")


@probe_for(Feature.VMAP)
def _probe_batched_predicates() -> None:
    """A cond or while_loop that communicates must be rejected just if its predicate is batched."""

    def cond(tested: Any, other: Any) -> Any:
        return lax.cond(tested > 0, lambda x: _dummy_call(x), lambda x: x, other)

    def while_loop(tested: Any, other: Any) -> Any:
        return lax.while_loop(lambda c: _dummy_call(c[0]) > 0, lambda c: c, (tested, other))

    def is_rejected(function: Callable[..., Any], *arguments: Any) -> bool:
        in_axes = tuple(0 if argument.shape else None for argument in arguments)
        try:
            jax.make_jaxpr(jax.vmap(function, in_axes))(*arguments)
        except patches.BatchedPredicateError:
            return True
        return False

    for function in (cond, while_loop):
        expect(
            is_rejected(function, _VECTOR, _SCALAR) and not is_rejected(function, _SCALAR, _VECTOR),
            f"the predicate of a {function.__name__} is not where mpijax looks for it",
        )


@probe_for(Feature.SEVERAL_DEVICES, needs_backend=True)
def _probe_device_count() -> None:
    """``num_devices`` must count the devices of a sharded jit and of a shard_map."""
    counts: list[int] = []
    call = functools.partial(
        _dummy_call, on_lowering=lambda ctx: counts.append(private.num_devices(ctx))
    )
    mesh, split = AbstractMesh((2,), ("x",)), PartitionSpec("x")
    x = jax.ShapeDtypeStruct((2,), np.float32, sharding=NamedSharding(mesh, split))
    for function in (call, jax.shard_map(call, mesh=mesh, in_specs=split, out_specs=split)):
        jax.jit(function).trace(x).lower(lowering_platforms=("cpu",))
    expect(counts == [2, 2], "a lowering does not show how many devices its program has")
