"""Merges any number of summaries over the ranks in one allreduce, and differentiates the merge."""

import functools
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .._arrays.leaves import PyTree, is_inexact, label
from .._ops.reduce import CountErrors, Reduction, allreduce, summing
from .._primitive.anchors import anchor_of, empties_in, tie
from .._primitive.modes import strict_modes_off
from .._primitive.operation import plan_for
from .._primitive.plan import Plan
from .._runtime.communicator import CommLike
from .._spmd.axes import AxisComm
from .records import Agreed, BoundedCount, Summary


def record_of(summary: Summary) -> Array:
    """Returns the summary's record, which depends on the samples even if this rank has none.

    JAX would otherwise treat the record of an empty array as a constant, and this rank would miss
    the backward pass (see _primitive/anchors.py).
    """
    return tie([summary.record()], empties_in(summary))[0]


def no_tangent(x: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(x).to_tangent_aval())


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def results_of(
    plan: Plan | None, summaries: list[Summary], merged: list[Array] | None
) -> list[Any]:
    """Merges the summaries' records over the ranks, and returns each summary's result.

    If the caller has merged the records already, it passes them as ``merged``, and only the
    derivative communicates. If ``plan`` is None, nothing is sent, and the results describe this
    rank's samples.
    """
    if merged is None:
        merged = [record_of(summary) for summary in summaries]
        merged = merged if plan is None else allreduce.bind(plan, merged)
    return [summary.unpack(record) for summary, record in zip(summaries, merged, strict=True)]


def _results_jvp(plan: Plan | None, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Computes each summary's ``tangent`` locally, and sums the tangents over the ranks."""
    results = results_of(plan, *primals)
    with strict_modes_off():
        each = zip(primals[0], tangents[0], results, strict=True)
        local = [summary.tangent(dots, result) for summary, dots, result in each]
    flat = jax.tree.leaves(local, is_leaf=lambda part: part is None)
    parts = [part for part in flat if part is not None]
    nonzero = [dot for dot in jax.tree.leaves(tangents[0]) if not isinstance(dot, SymbolicZero)]
    anchor = anchor_of([dot for dot in nonzero if is_inexact(dot)])
    # Make each part depend on all input tangents, so that vmap batches the same parts on all ranks.
    parts = [tie([part], anchor)[0] for part in parts]
    values = [y for y, part in zip(jax.tree.leaves(results), flat, strict=True) if part is not None]
    if plan is not None:
        plan = summing(plan.replace(labels=("",) * len(parts)))
        parts = allreduce.bind_tangents(plan, parts, values[:1])
    totals = iter(parts)
    out = [
        no_tangent(result) if part is None else next(totals)
        for result, part in zip(jax.tree.leaves(results), flat, strict=True)
    ]
    return results, jax.tree.unflatten(jax.tree.structure(results), out)


results_of.defjvp(_results_jvp, symbolic_zeros=True)


def local_result(summary: Summary) -> Any:
    """Returns the summary's result for this rank's samples only, without communicating."""
    return results_of(None, [summary], None)[0]


def plan_merge(
    name: str, comm: CommLike, summaries: PyTree, remark: str, **options: Any
) -> tuple[Plan[Reduction], list[Summary], Any]:
    """Returns the plan of the allreduce, the summaries as a flat list, and their tree structure."""
    found, tree = jax.tree.flatten_with_path(summaries, is_leaf=lambda s: isinstance(s, Summary))
    labels, leaves = tuple(label(path) for path, _ in found), [summary for _, summary in found]
    reduction = Reduction(tuple(summary.op for summary in leaves), **options)
    return plan_for(name, comm, reduction, labels=labels, remark=remark), leaves, tree


def merge(
    name: str,
    comm: CommLike,
    summaries: PyTree,
    remark: str = "",
    count_errors: CountErrors | None = None,
    agreed: tuple[str, Array] | None = None,
) -> PyTree:
    """Replaces each summary in a pytree by its result over all ranks, in one allreduce.

    Args:
        name: The name of the public function, for error messages.
        comm: The communicator. The default is ``mpijax.world()``.
        summaries: A pytree with a ``Summary`` at each leaf.
        remark: A description of static arguments, which must be the same on all ranks.
        count_errors: The messages to raise if a ``BoundedCount`` is out of range.
        agreed: The name and value of an argument that may be traced. The value travels with the
            records, and all ranks raise an error if it differs between them. The shards of a
            ``shard_map`` run one program, so the value is not compared there.
    """
    errors = count_errors or CountErrors()
    plan, leaves, tree = plan_merge(name, comm, summaries, remark, count_errors=errors)
    if isinstance(plan.comm, AxisComm):
        # No kernel runs that could raise, but the shapes are static, and so are most counts.
        for summary in leaves:
            if isinstance(summary, BoundedCount):
                summary.check_while_tracing(name, plan.comm.size, errors)
    elif agreed:
        argument, value = agreed
        leaves.append(Agreed(jax.lax.stop_gradient(value)))
        plan = plan.replace(labels=(*plan.labels, argument))
        plan = plan.but(ops=(*plan.options.ops, Agreed.op), agreed=argument)
    return jax.tree.unflatten(tree, results_of(plan, leaves, None)[: tree.num_leaves])
