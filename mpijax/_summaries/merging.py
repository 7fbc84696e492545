"""Merges any number of summaries across the ranks in one collective, and differentiates that."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._arrays.leaves import PyTree, label
from .._ops.reduce import CountErrors, Reduction, allreduce, summing
from .._primitive.anchors import empties_in, tie
from .._primitive.operation import plan_for
from .._primitive.plan import Plan
from .._runtime.communicator import CommLike
from .quotients import keep_linear
from .records import Agreed, Summary

keep_linear()


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _merge(plan: Plan | None, summaries: list[Summary]) -> list[Any]:
    records = [tie([s.record()], empties_in(s))[0] for s in summaries]
    if plan is not None:
        records = allreduce.bind(plan.but(ops=tuple(s.op for s in summaries)), records)
    return [summary.unpack(record) for summary, record in zip(summaries, records, strict=True)]


def _merge_jvp(plan: Plan | None, primals: Any, tangents: Any) -> tuple[Any, Any]:
    results = _merge(plan, *primals)
    leaves, structure = jax.tree.flatten(primals[0])
    dots = jax.tree.leaves(tangents[0])
    moving = {i: dot for i, dot in enumerate(dots) if not isinstance(dot, SymbolicZero)}

    def residuals(moved: dict[int, Array]) -> list[Any]:
        summaries = jax.tree.unflatten(
            structure, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return [s.residual(result) for s, result in zip(summaries, results, strict=True)]

    _, local = jax.jvp(residuals, ({i: leaves[i] for i in moving},), (moving,))
    flat = jax.tree.leaves(local, is_leaf=lambda part: part is None)
    parts = [part for part in flat if part is not None]
    parts = tie(parts, empties_in(moving))
    values = [y for y, part in zip(jax.tree.leaves(results), flat, strict=True) if part is not None]
    if plan is not None:
        plan = summing(plan.replace(labels=("",) * len(parts)))
        parts = allreduce.bind_tangents(plan, parts, values[:1])
    totals = iter(parts)
    out = [
        SymbolicZero(jax.typeof(result).to_tangent_aval()) if part is None else next(totals)
        for result, part in zip(jax.tree.leaves(results), flat, strict=True)
    ]
    return results, jax.tree.unflatten(jax.tree.structure(results), out)


_merge.defjvp(_merge_jvp, symbolic_zeros=True)


def alone(summary: Summary) -> Any:
    """The result for this rank's samples."""
    return _merge(None, [summary])[0]


def merge(
    name: str,
    comm: CommLike,
    summaries: PyTree,
    remark: str = "",
    count_errors: CountErrors | None = None,
    agreed: tuple[str, Array] | None = None,
    quotients: bool = False,
) -> PyTree:
    """Replaces each summary in the tree by its result over all ranks.

    All ranks must have the same ``remark``, and the same value of the argument that ``agreed``
    names. With ``quotients`` the summaries are pairs of a total and its divisor.
    """
    found, tree = jax.tree.flatten_with_path(summaries, is_leaf=lambda s: isinstance(s, Summary))
    labels, leaves = [label(path) for path, _ in found], [summary for _, summary in found]
    if agreed:
        labels.append(agreed[0])
        leaves.append(Agreed(jax.lax.stop_gradient(agreed[1])))
    options = Reduction(
        count_errors=count_errors or CountErrors(),
        agreed=agreed[0] if agreed else "",
        quotients=quotients,
    )
    plan = plan_for(name, comm, options, labels=tuple(labels), remark=remark)
    return jax.tree.unflatten(tree, _merge(plan, leaves)[: len(found)])
