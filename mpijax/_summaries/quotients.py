"""Computes ``mean`` and ``average`` in a form that ``jax.linear_transpose`` accepts as linear.

Both are a total divided by a divisor, which is a count or a sum of weights. One allreduce returns
the total and the divisor, so JAX assumes that both depend on the data, and the quotient does not
look linear. Partial evaluation is the step in which JAX separates what depends on the data from
what does not. A custom rule for that step therefore moves the divisors into an allreduce of their
own.

Partial evaluation does not look inside a ``custom_jvp``. So the allreduce and the division stay
outside any ``custom_jvp``, and the derivative is attached to the quotients afterwards.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import set_current_trace
from jax.interpreters import partial_eval

from .._arrays.leaves import PyTree
from .._arrays.scaling import scaled
from .._ops.reduce import Reduction, allreduce, summing
from .._primitive.plan import Phase, Plan
from .._runtime.communicator import CommLike
from .._spmd.axes import AxisComm
from .merging import no_tangent, plan_merge, record_of, results_of
from .records import Count, ScaledSum, Summary, stack, tangent_of
from .samples import Samples, axis_remark


def _in_two_calls(plan: Plan[Reduction], leaves: list[Array]) -> list[Array]:
    """Merges the divisors in one allreduce, and then sums the totals in another.

    In ``leaves`` and in the result, totals and divisors alternate.
    """
    plan, totals, divisors = plan.but(quotients=False), leaves[0::2], leaves[1::2]
    merged = allreduce.bind(plan.select(range(1, len(leaves), 2)), divisors)
    plan = summing(plan.select(range(0, len(leaves), 2)))
    if not jnp.issubdtype(divisors[0].dtype, jnp.inexact):  # The divisors are counts.
        totals = allreduce.bind(plan, totals)
    else:
        # These are scaled sums, and each total has the exponent of its divisor. Convert the totals
        # to the exponents of the merged divisors, so that a plain sum can add them.
        units = [ScaledSum.exponent_in(record) for record in merged]
        parts = [
            scaled(total[..., 1], ScaledSum.exponent_in(divisor) - unit)
            for total, divisor, unit in zip(totals, divisors, units, strict=True)
        ]
        sums = zip(units, allreduce.bind(plan, parts), strict=True)
        totals = [stack(unit, total, dtype=total.dtype) for unit, total in sums]
    return [leaf for pair in zip(totals, merged, strict=True) for leaf in pair]


def _partial_eval(trace: Any, *operands: Any, plan: Plan[Any], anchored: bool) -> Any:
    """Splits an allreduce of quotients in two if its divisors are known but some total is not."""
    known = [operand.is_known() for operand in operands]
    paired = plan.phase == Phase.VALUE and getattr(plan.options, "quotients", False)
    if paired and all(known[1::2]) and not all(known):
        with set_current_trace(trace):
            return _in_two_calls(plan, list(operands))
    params = {"plan": plan, "anchored": anchored}
    return trace.default_process_primitive(allreduce.primitive, operands, params)


partial_eval.custom_partial_eval_rules[allreduce.primitive] = _partial_eval


def _divided(results: list[Any]) -> list[Array]:
    def divide(total: Any, divisor: Any) -> Array:
        if isinstance(divisor, Count):
            return total / divisor.astype(total.real.dtype)
        return total.value / divisor.value  # Their exponents are equal, and cancel.

    return list(map(divide, results[0::2], results[1::2]))


@jax.custom_jvp
def _constant_record(summary: Summary) -> Array:
    """Returns the record with a zero tangent. Unlike ``stop_gradient``, this can be transposed."""
    return record_of(summary)


def _constant_record_jvp(primals: Any, _: Any) -> tuple[Array, Any]:
    record = _constant_record(*primals)
    return record, no_tangent(record)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivative(
    plan: Plan, quotients: list[Array], summaries: list[Summary], merged: list[Array]
) -> list[Array]:
    """Returns ``quotients`` unchanged, and gives them the derivative that the summaries define."""
    return quotients


def _with_derivative_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[Any, Any]:
    _, summaries, merged = primals
    dots = tangent_of(lambda s: _divided(results_of(plan, s, merged)), summaries, tangents[1])
    return _with_derivative(plan, *primals), dots


_constant_record.defjvp(_constant_record_jvp, symbolic_zeros=True)
_with_derivative.defjvp(_with_derivative_jvp, symbolic_zeros=True)


def quotients(
    name: str, comm: CommLike, samples: PyTree, pair: Callable[[Samples], tuple[Summary, Summary]]
) -> PyTree:
    """Returns, for each leaf of ``samples``, a total divided by a divisor, both over all ranks.

    ``pair`` returns the summaries of a leaf's total and of its divisor, which is a count or a sum
    of weights.
    """
    pairs, remark = jax.tree.map(pair, samples), axis_remark(samples)
    plan, summaries, _ = plan_merge(name, comm, pairs, remark, quotients=True)
    records = [_constant_record(summary) for summary in summaries]
    # On mesh axes no primitive is bound, so partial evaluation could not split the call.
    is_split = isinstance(plan.comm, AxisComm) and records
    merged = _in_two_calls(plan, records) if is_split else allreduce.bind(plan, records)
    values = _divided([s.unpack(record) for s, record in zip(summaries, merged, strict=True)])
    values = _with_derivative(plan, values, summaries, merged)
    return jax.tree.unflatten(jax.tree.structure(samples), values)
