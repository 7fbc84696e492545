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
from .records import Summary


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _merge(plan: Plan, summaries: list[Summary]) -> list[Any]:
    plan = plan.but(ops=tuple(summary.op for summary in summaries))
    records = [tie([s.record()], empties_in(s))[0] for s in summaries]
    records = allreduce.bind(plan, records)
    return [summary.unpack(record) for summary, record in zip(summaries, records, strict=True)]


def _merge_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[Any, Any]:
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
    plan = summing(plan.replace(labels=("",) * len(parts)))
    totals = iter(allreduce.bind_tangents(plan, parts, values[:1]))
    out = [
        SymbolicZero(jax.typeof(result).to_tangent_aval()) if part is None else next(totals)
        for result, part in zip(jax.tree.leaves(results), flat, strict=True)
    ]
    return results, jax.tree.unflatten(jax.tree.structure(results), out)


_merge.defjvp(_merge_jvp, symbolic_zeros=True)


def merge(
    name: str,
    comm: CommLike,
    summaries: PyTree,
    remark: str = "",
    count_errors: CountErrors | None = None,
) -> PyTree:
    """Replaces each summary in the tree by its result over all ranks."""
    found, tree = jax.tree.flatten_with_path(summaries, is_leaf=lambda s: isinstance(s, Summary))
    options = Reduction(count_errors=count_errors or CountErrors())
    plan = plan_for(
        name, comm, options, labels=tuple(label(path) for path, _ in found), remark=remark
    )
    return jax.tree.unflatten(tree, _merge(plan, [summary for _, summary in found]))
