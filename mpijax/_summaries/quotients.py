"""Keeps ``mean`` and ``average`` linear in their data, as ``jax.linear_transpose`` sees them.

A total and its divisor come out of one call, so JAX takes both to depend on the data. Where it
separates what does from what does not, the divisors therefore get a call of their own.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import set_current_trace
from jax.interpreters import partial_eval

from .._ops.reduce import Reduction, allreduce, summing
from .._primitive.plan import Plan
from .records import ScaledSum, stack
from .scaling import scaled


def _in_two_calls(plan: Plan[Reduction], leaves: list[Array]) -> list[Array]:
    plan, totals, divisors = plan.but(quotients=False), leaves[0::2], leaves[1::2]
    merged = allreduce.bind(plan.select(range(1, len(leaves), 2)), divisors)
    plan = summing(plan.select(range(0, len(leaves), 2)))
    if not jnp.issubdtype(divisors[0].dtype, jnp.inexact):  # counts
        totals = allreduce.bind(plan, totals)
    else:  # Scaled sums. Each has the exponent of its divisor, so they can be added in one unit.
        units = [ScaledSum.exponent_in(record) for record in merged]
        parts = [
            scaled(total[..., 1], ScaledSum.exponent_in(divisor) - unit)
            for total, divisor, unit in zip(totals, divisors, units, strict=True)
        ]
        sums = zip(units, allreduce.bind(plan, parts), strict=True)
        totals = [stack(unit, total, dtype=total.dtype) for unit, total in sums]
    return [leaf for pair in zip(totals, merged, strict=True) for leaf in pair]


def _partial_eval(trace: Any, *operands: Any, plan: Plan[Any], anchored: bool) -> Any:
    known = [operand.is_known() for operand in operands]
    if getattr(plan.options, "quotients", False) and all(known[1::2]) and not all(known):
        with set_current_trace(trace):
            return _in_two_calls(plan, list(operands))
    params = {"plan": plan, "anchored": anchored}
    return trace.default_process_primitive(allreduce._primitive, operands, params)


def keep_linear() -> None:
    partial_eval.custom_partial_eval_rules[allreduce._primitive] = _partial_eval
