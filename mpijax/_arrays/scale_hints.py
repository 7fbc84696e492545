"""Keeps a linear function transposable although it rescales its argument.

A function that divides its argument by the argument's own magnitude, and multiplies the result by
that magnitude, is linear. But JAX sees products of two values that both depend on the argument, and
cannot transpose those.
"""

from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, partial_eval


def _zero_if_unknown(_trace: Any, exponent: Any) -> Any:
    return exponent if exponent.is_known() else np.zeros(exponent.shape, exponent.dtype)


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
