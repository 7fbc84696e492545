"""Keeps a linear function transposable although it rescales its argument.

A function that divides its argument by the argument's own magnitude, and multiplies the result by
that magnitude, is linear. But JAX sees products of two values that both depend on the argument, and
cannot transpose those.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive, set_current_trace
from jax.interpreters import batching, mlir, partial_eval


def _zero_if_unknown(trace: Any, exponent: Any) -> Any:
    if exponent.is_known():
        return exponent
    zero = np.zeros(exponent.shape, exponent.dtype)
    # Inside shard_map, the operations that follow expect the operand's varying mesh axes.
    if axes := tuple(exponent.aval.manual_axis_type.varying):
        with set_current_trace(trace):
            return lax.pcast(zero, axes, to="varying")
    return zero


# The primitive is the identity, except in partial evaluation, where an unknown operand results in a
# known zero. jax.linear_transpose evaluates its function partially, with the argument unknown.
_hint = Primitive("scale_hint")
_hint.def_impl(lambda exponent: exponent)
_hint.def_abstract_eval(lambda exponent: exponent)
mlir.register_lowering(_hint, lambda _, exponent: [exponent])
batching.defvectorized(_hint)
partial_eval.custom_partial_eval_rules[_hint] = _zero_if_unknown


def scale_hint(exponent: Array) -> Array:
    """Returns the integer ``exponent``, or zero where JAX needs it before it can be computed.

    The caller must be correct for any exponent, and use this one only to keep values within range.
    """
    return _hint.bind(exponent)


def _all_of_batch(flags: Sequence[Array], _axes: Any) -> tuple[Array, None]:
    return branch_hint(flags[0]), None


# This primitive is like the one above, but its result is never batched.
_branch = Primitive("branch_hint")
_branch.def_impl(lambda flag: flag)
_branch.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_branch, lambda _, flag: [flag])
batching.primitive_batchers[_branch] = _all_of_batch
partial_eval.custom_partial_eval_rules[_branch] = _zero_if_unknown


def branch_hint(flags: Array) -> Array:
    """Returns ``flags.all()``, or False where JAX needs it before it can be computed.

    The caller must be correct whenever the result is False. Under ``vmap`` the result covers the
    whole batch, because JAX cannot transpose a ``cond`` whose predicate is batched.
    """
    return _branch.bind(flags.all())
