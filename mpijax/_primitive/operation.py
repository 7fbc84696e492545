"""Defines ``Operation``: the JAX primitive for one kind of call, with all its rules.

The rules are abstract evaluation, lowering, JVP, transpose and batching. anchors.py explains what
anchors are, and why tangents that are known to be zero are still sent.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._arrays.leaves import Leaves, PyTree, is_inexact
from .._jax.features import Feature, require
from .._jax.private import (
    EFFECT,
    CallEffect,
    backends_are_initialized,
    keep_with_program,
    num_devices,
    pass_token,
)
from .._platform import cuda
from .._runtime.communicator import CommLike
from .._spmd.axes import AxisComm, choose
from . import eager, fast_dispatch, lowering
from .anchors import anchor_of, tie
from .modes import strict_modes_off
from .plan import NO_OPTIONS, Options, Phase, Plan

Arrays = Sequence[Array]
Shape = tuple[int, ...]


def _check_one_device(name: str, count: int) -> None:
    if count > 1:
        raise NotImplementedError(
            f"mpijax: {name} among MPI's ranks cannot be part of a program on {count} devices. For "
            "a reduction, a statistic or a solver on global arrays, pass comm=mesh. Inside "
            "shard_map, use collectives such as shift or allgather, with the mesh axes as comm. "
            "For this process's own arrays, call within `with jax.set_mesh(None):`."
        )


def plan_for(name: str, comm: CommLike, options: Options = NO_OPTIONS, **fields: Any) -> Plan:
    """Returns the plan of a call that the user is making now. ``fields`` are those of ``Plan``."""
    if isinstance(chosen := choose(comm), AxisComm):
        # No message or profile names the line, so let all lines share their traces.
        return Plan(name, chosen, "", options, **fields)
    _check_one_device(name, jax.sharding.get_abstract_mesh().size)
    site, function = eager.origin(name)
    return Plan(name, chosen, site, options, function=function, **fields)


class Forward(NamedTuple):
    """What a transpose rule knows about the call that it transposes."""

    avals: Sequence[Any]  # the abstract values of the leaves
    controls: Arrays
    anchor: Arrays  # one array, or none if the call had no anchor with a known value


@dataclasses.dataclass(eq=False)
class Operation:
    """A JAX primitive that lowers to the FFI target ``mpijax_<name>``.

    The operands are the leaves of a pytree, then the controls, and then perhaps an anchor. The
    *controls* are integer arrays such as peers, tags and counts. The results are one array for each
    leaf after the first ``plan.options.num_sent``, and then the *reports*: further outputs of the
    handler, such as the source and tag of a message.

    Every call has mpijax's ordered effect, so the calls of a program run in the order in which they
    were traced, even if their results are unused. XLA owns the buffers of operands and results.

    Attributes:
        name: The name of the primitive and of the FFI target, after "mpijax_".
        shape: Maps the plan and a leaf's shape to the shape of the leaf's result. Without this
            rule, the operation works in place.
        transpose: Maps the plan, the results' cotangents and a ``Forward`` to the leaves'
            cotangents.
        linearise: Maps the operation, plan, leaves, results and tangents to the results' tangents.
            Without this rule, the operation is linear and is applied to the tangents.
        why_not_differentiable: Returns the reason why the call has no derivative, or None.
        num_controls: The number of controls.
        reports: Returns the abstract values of the reports.
        by_rows: Whether the first axis of a leaf counts rows, whose number may differ by rank.
        batch_together: Whether vmap batches all leaves if any leaf is batched. Both ends of a
            message must agree on its shape.
        stands_in: Returns whether leaf i carries no data, and only gives the shape of a result.
        use: Returns the ``CallEffect`` that says how the call uses its communicator. The other
            ranks are told this if an error makes this rank skip the call.
        composed: For NCCL, maps the operation, plan and abstract operands to an equivalent
            function, made of calls that NCCL has and of XLA's own operations. It returns None if
            the call needs no replacement.
        lower: Emits the call. It has the signature of ``lowering.lower``.
        on_mesh: For a communicator of mesh axes, maps the plan and the operands to the results, by
            XLA's own collectives. It is traced in place of the primitive.
    """

    name: str
    shape: Callable[[Plan, Shape], Shape] | None = None
    transpose: Callable[[Plan, Arrays, Forward], Arrays] | None = None
    linearise: Callable[["Operation", Plan, Arrays, Arrays, Arrays], Arrays] | None = None
    why_not_differentiable: Callable[[Plan], str | None] = lambda plan: None
    num_controls: int = 0
    reports: Callable[[Plan], Sequence[Any]] = lambda plan: ()
    by_rows: bool = False
    batch_together: bool = False
    stands_in: Callable[[Plan, int], bool] = lambda plan, i: False
    use: Callable[[Plan], CallEffect] = lambda plan: CallEffect(
        plan.mpi_comm._id, plan.name, plan.site
    )
    composed: Callable[..., Callable[..., Arrays] | None] = lambda *_: None
    lower: Callable[..., tuple[Sequence[Any], Any]] = lowering.lower
    on_mesh: Callable[[Plan, Arrays], Arrays] | None = None

    @staticmethod
    def identity(name: str, transpose: Callable[[Plan, Arrays, Forward], Arrays]) -> "Operation":
        """Returns an operation that returns its operands, and communicates only when transposed.

        It has the effect of a call, so JAX keeps its transpose even if its result is unused.
        """
        return Operation(
            name,
            transpose=transpose,
            use=lambda plan: CallEffect(),
            lower=lambda _, ctx, leaves, token, plan: (leaves, token),
        )

    def __post_init__(self) -> None:
        self.primitive = primitive = Primitive(f"mpijax_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_effectful_abstract_eval(self._abstract_eval)
        mlir.register_lowering(primitive, self._lower)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        # Unlike a plain batching rule, this kind is also called when no operand is batched.
        batching.fancy_primitive_batchers[primitive] = self._batch

    def bind(self, plan: Plan, operands: Arrays, anchor: Arrays = ()) -> list[Array]:
        """Makes the call on a flat list of leaves and controls, and returns its flat results."""
        if isinstance(plan.comm, AxisComm):
            return list(self._bind_on_mesh(plan, operands))
        return list(self.primitive.bind(*operands, *anchor, plan=plan, anchored=bool(anchor)))

    def _bind_on_mesh(self, plan: Plan, operands: Arrays) -> Arrays:
        """Traces the ``on_mesh`` rule. JAX differentiates it, unless ``linearise`` has a say."""
        if self.on_mesh is None:
            raise NotImplementedError(
                f"mpijax: {plan.name} has no meaning among the shards of shard_map or pmap, which "
                "run one program in step. Call it outside, among MPI's ranks."
            )
        rule = functools.partial(self.on_mesh, plan)
        if not self.linearise or plan.phase != Phase.VALUE:
            return rule(operands)

        def jvp(primals: Arrays, tangents: Arrays) -> Any:
            results, dots = self._jvp(primals, tangents, plan=plan, anchored=False)
            return results, [ad.instantiate_zeros(dot) for dot in dots]

        call = jax.custom_jvp(lambda *operands: list(rule(operands)))
        call.defjvp(jvp)
        return call(*operands)

    def bind_tangents(self, plan: Plan, operands: Arrays, values: Arrays) -> list[Array]:
        """Makes the call on tangents, with an anchor that depends on the primal ``values``."""
        return self.bind(plan.replace(phase=Phase.TANGENT), operands, anchor_of(values))

    def __call__(self, plan: Plan, tree: PyTree) -> PyTree:
        """Makes the call on the leaves of a pytree, and returns the results in the same form."""
        leaves = Leaves(tree)
        return leaves.form.rebuild(self.bind(plan.replace(labels=leaves.labels), leaves.arrays))

    def _split(self, operands: Sequence[Any], anchored: bool) -> tuple[list[Any], ...]:
        """Splits the operands into three lists: the leaves, the controls, and any anchor."""
        end = len(operands) - anchored
        start = end - self.num_controls
        return list(operands[:start]), list(operands[start:end]), list(operands[end:])

    def _run(self, *operands: Array, plan: Plan, anchored: bool) -> Arrays:
        """Runs the primitive outside ``jit``, as happens under plain ``grad`` or ``vmap``."""
        static = {"plan": plan.replace(site="")}  # All source lines share one program.
        arguments = {"operands": operands[: len(operands) - anchored]}
        return eager.run_now(self.bind, plan.mpi_comm, static, arguments, plan.site, plan.function)

    def _lower(self, ctx: Any, *operands: Any, plan: Plan, anchored: bool) -> Sequence[Any]:
        if backends_are_initialized() and jax.device_count() > 1:
            require(Feature.SEVERAL_DEVICES)
        _check_one_device(plan.function, num_devices(ctx))
        if not fast_dispatch.is_lowering():  # The program will run through the patch of jax.jit.
            require(Feature.JAX_JIT)
            keep_with_program(ctx, self.use(plan))
        used = len(operands) - anchored  # The anchor matters only while tracing.
        inner = ctx.replace(avals_in=ctx.avals_in[:used])
        on_stream = cuda.stays_on_stream(ctx.module_context.platforms)
        if on_stream and (function := self.composed(self, plan, inner.avals_in)):
            with jax.enable_x64(True), strict_modes_off():
                results = mlir.lower_fun(function)(inner, *operands[:used])
            pass_token(ctx, inner.tokens_out.get(EFFECT))
            return results
        results, token = self.lower(self, inner, operands[:used], ctx.tokens_in.get(EFFECT), plan)
        pass_token(ctx, token)
        return results

    def _abstract_eval(self, *avals: Any, plan: Plan, anchored: bool) -> tuple[list[Any], set[Any]]:
        results = self._split(avals, anchored)[0][plan.options.num_sent :]
        if self.shape:
            results = [
                jax.core.ShapedArray(self.shape(plan, a.shape), a.dtype, weak_type=a.weak_type)
                for a in results
            ]
        return [*results, *self.reports(plan)], {EFFECT, self.use(plan)}

    def _jvp(
        self, primals: Arrays, tangents: Sequence[Any], *, plan: Plan, anchored: bool
    ) -> tuple[Arrays, Any]:
        """Makes the call on the values, and then on the tangents of the inexact leaves."""
        if reason := self.why_not_differentiable(plan):
            raise TypeError(f"mpijax: {plan.name} cannot be differentiated: {reason}")
        leaves, controls, anchor = self._split([jnp.asarray(x) for x in primals], anchored)
        results = self.bind(plan, leaves + controls, anchor)
        inexact = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
        with_tangent = [i - plan.options.num_sent for i in inexact if i >= plan.options.num_sent]
        dots = [ad.instantiate_zeros(tangents[i]) for i in inexact]
        # Keep the dependence on the anchor's tangent, for derivatives of higher order.
        dots = tie(dots, [ad.instantiate_zeros(dot) for dot in self._split(tangents, anchored)[2]])
        plan, inputs, outputs = (
            plan.select(inexact),
            [leaves[i] for i in inexact],
            [results[i] for i in with_tangent],
        )
        if self.linearise:
            dots = list(self.linearise(self, plan, inputs, outputs, dots))
        else:
            dots = self.bind_tangents(plan, dots + controls, outputs[:1] or inputs + anchor)
        out: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        for i, dot in zip(with_tangent, dots, strict=False):
            out[i] = dot
        return results, out

    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, plan: Plan, anchored: bool
    ) -> list[Any]:
        """Applies the transpose rule to all cotangents, including those known to be zero."""
        reason = self.why_not_differentiable(plan)
        if reason or not self.transpose:
            raise TypeError(
                f"mpijax: {plan.name} cannot be transposed: {reason or 'it is not linear'}"
            )
        leaves, controls, anchor = self._split(operands, anchored)
        linear = [ad.is_undefined_primal(leaf) for leaf in leaves]
        avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in leaves]
        dense = [
            ad.instantiate_zeros(ct) for ct in cotangents[: len(leaves) - plan.options.num_sent]
        ]
        phase = Phase.TANGENT if plan.phase == Phase.COTANGENT else Phase.COTANGENT
        known = [x for x in anchor if not ad.is_undefined_primal(x)]
        results = self.transpose(
            plan.replace(phase=phase), tie(dense, known), Forward(avals, controls, known)
        )
        out = [ct if is_linear else None for ct, is_linear in zip(results, linear, strict=True)]
        return out + [None] * (len(controls) + anchored)

    def _batch(
        self,
        batch: Any,
        operands: Arrays,
        axes: Sequence[int | None],
        *,
        plan: Plan,
        anchored: bool,
    ) -> Any:
        """Makes one call for the whole batch, or one call per element if a control is batched."""
        require(Feature.VMAP)
        leaves, controls, anchor = self._split(operands, anchored)
        leaf_axes, control_axes, _ = self._split(axes, anchored)
        bind = functools.partial(self.bind, plan, anchor=[x.ravel() for x in anchor])

        def move_batch_axis(array: Array, axis: int | None, position: int) -> Array:
            if axis is None:
                array, axis = jnp.broadcast_to(array, (batch.size, *jnp.shape(array))), 0
            return jnp.moveaxis(array, axis, position)

        if any(axis is not None for axis in control_axes):  # Peers, tags or counts differ.
            pairs = zip(leaves + controls, leaf_axes + control_axes, strict=True)
            results = lax.map(bind, [move_batch_axis(array, axis, 0) for array, axis in pairs])
            return results, [0] * len(results)

        batched = [axis is not None for axis in leaf_axes]
        # A cotangent may be a constant zero on this rank, and batched on another rank.
        if self.batch_together or plan.phase == Phase.COTANGENT:
            batched = [any(batched)] * len(leaves)
        # Ranks may batch along different axes, so the batch axis moves to a fixed position.
        position = self.by_rows + plan.options.own_axes
        for i, axis in enumerate(leaf_axes):
            if batched[i]:
                leaves[i] = move_batch_axis(leaves[i], axis, position)
        result_axes = [
            position if is_batched else None for is_batched in batched[plan.options.num_sent :]
        ]
        return bind(leaves + controls), result_axes + [None] * len(self.reports(plan))
