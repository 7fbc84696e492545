"""The one mechanism behind every operation: effect, lowering, JVP, transpose and batching.

anchors.py explains the anchors, and why zeros are sent.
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
from .._jax.patches import Feature, require
from .._jax.private import EFFECT, CallEffect, keep_with_program, num_devices, pass_token
from .._platform import cuda
from .._runtime.communicator import CommLike, resolve
from . import eager, fast_dispatch, lowering
from .anchors import anchor_of, tie
from .modes import strict_modes_off
from .plan import NO_OPTIONS, Options, Phase, Plan

Arrays = Sequence[Array]
Shape = tuple[int, ...]


def _check_one_device(count: int) -> None:
    if count > 1:
        raise NotImplementedError(
            f"mpijax: a call cannot be part of a program on {count} devices (a sharded jit, "
            "shard_map or pmap). Start one rank for each device; or reduce with jax.lax.psum "
            "there, and call outside on x.addressable_data(0). If a mesh has been set, call "
            "within `with jax.set_mesh(None):`."
        )


def plan_for(name: str, comm: CommLike, options: Options = NO_OPTIONS, **fields: Any) -> Plan:
    _check_one_device(jax.sharding.get_abstract_mesh().size)
    site, function = eager.origin(name)
    return Plan(name, resolve(comm), site, options, function=function, **fields)


class Forward(NamedTuple):
    """What a transpose knows about the call that it reverses."""

    avals: Sequence[Any]  # of the leaves
    controls: Arrays
    anchor: Arrays


@dataclasses.dataclass(eq=False)
class Operation:
    """A primitive, and the FFI target ``mpijax_<name>``.

    Its operands are the leaves and then the controls: integers such as peers, tags and counts. Its
    results are one for each leaf after the first ``plan.options.num_sent``, and then the reports.
    """

    name: str
    # The shape of a leaf's result. Without this rule the operation works in place.
    shape: Callable[[Plan, Shape], Shape] | None = None
    # (plan, cotangents of the results, forward) -> cotangents of the leaves
    transpose: Callable[[Plan, Arrays, Forward], Arrays] | None = None
    # (operation, plan, leaves, results, tangents) -> tangents of the results, if it is not linear
    linearise: Callable[["Operation", Plan, Arrays, Arrays, Arrays], Arrays] | None = None
    # Why this call has no derivative, if it has none.
    why_not_differentiable: Callable[[Plan], str | None] = lambda plan: None
    num_controls: int = 0
    reports: Callable[[Plan], Sequence[Any]] = lambda plan: ()
    # Whether the first axis of a leaf counts rows, of which ranks may have different numbers.
    by_rows: bool = False
    # Whether vmap batches all leaves if any is batched: both ends of a message must agree.
    batch_together: bool = False
    # Whether leaf i is only a stand-in for the shape of a result.
    stands_in: Callable[[Plan, int], bool] = lambda plan, i: False
    use: Callable[[Plan], CallEffect] = lambda plan: CallEffect(plan.comm._id, plan.name, plan.site)
    # For NCCL, from (operation, plan, avals): the same function of the operands, made of calls that
    # it has and of XLA's own operations. None if the call is to stay as it is.
    composed: Callable[..., Callable[..., Arrays] | None] = lambda *_: None
    lower: Callable[..., tuple[Sequence[Any], Any]] = lowering.lower

    @staticmethod
    def identity(name: str, transpose: Callable[[Plan, Arrays, Forward], Arrays]) -> "Operation":
        """An operation that sends nothing, and whose transpose is kept like any other call."""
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
        return list(self.primitive.bind(*operands, *anchor, plan=plan, anchored=bool(anchor)))

    def bind_tangents(self, plan: Plan, operands: Arrays, values: Arrays) -> list[Array]:
        """The call that carries the tangents of one that gave ``values``."""
        return self.bind(plan.replace(phase=Phase.TANGENT), operands, anchor_of(values))

    def __call__(self, plan: Plan, tree: PyTree) -> PyTree:
        leaves = Leaves(tree)
        return leaves.form.rebuild(self.bind(plan.replace(labels=leaves.labels), leaves.arrays))

    def _split(self, operands: Sequence[Any], anchored: bool) -> tuple[list[Any], ...]:
        """The leaves, the controls, and the anchor if there is one."""
        end = len(operands) - anchored
        start = end - self.num_controls
        return list(operands[:start]), list(operands[start:end]), list(operands[end:])

    def _run(self, *operands: Array, plan: Plan, anchored: bool) -> Arrays:
        static, arguments = (
            {"plan": plan.replace(site="")},
            {"operands": operands[: len(operands) - anchored]},
        )
        return eager.run_now(self.bind, plan.comm, static, arguments, plan.site, plan.function)

    def _lower(self, ctx: Any, *operands: Any, plan: Plan, anchored: bool) -> Sequence[Any]:
        _check_one_device(num_devices(ctx))
        if not fast_dispatch.is_lowering():
            require(Feature.JAX_JIT)
            keep_with_program(ctx, self.use(plan))
        used = len(operands) - anchored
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
        if reason := self.why_not_differentiable(plan):
            raise TypeError(f"mpijax: {plan.name} cannot be differentiated: {reason}")
        leaves, controls, anchor = self._split([jnp.asarray(x) for x in primals], anchored)
        results = self.bind(plan, leaves + controls, anchor)
        moving = [i for i, leaf in enumerate(leaves) if is_inexact(leaf)]
        answered = [i - plan.options.num_sent for i in moving if i >= plan.options.num_sent]
        dots = [ad.instantiate_zeros(tangents[i]) for i in moving]
        dots = tie(dots, [ad.instantiate_zeros(dot) for dot in self._split(tangents, anchored)[2]])
        plan, inputs, outputs = (
            plan.select(moving),
            [leaves[i] for i in moving],
            [results[i] for i in answered],
        )
        if self.linearise:
            dots = list(self.linearise(self, plan, inputs, outputs, dots))
        else:
            dots = self.bind_tangents(plan, dots + controls, outputs[:1] or inputs + anchor)
        out: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        for i, dot in zip(answered, dots, strict=False):
            out[i] = dot
        return results, out

    def _transpose(
        self, cotangents: Sequence[Any], *operands: Any, plan: Plan, anchored: bool
    ) -> list[Any]:
        if not self.transpose or self.why_not_differentiable(plan):
            raise TypeError(
                f"mpijax: {plan.name} cannot be transposed: {self.why_not_differentiable(plan)}"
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
        require(Feature.VMAP)
        leaves, controls, anchor = self._split(operands, anchored)
        leaf_axes, control_axes, _ = self._split(axes, anchored)
        bind = functools.partial(self.bind, plan, anchor=[x.ravel() for x in anchor])

        def lanes_at(array: Array, axis: int | None, position: int) -> Array:
            if axis is None:
                array, axis = jnp.broadcast_to(array, (batch.size, *jnp.shape(array))), 0
            return jnp.moveaxis(array, axis, position)

        if any(axis is not None for axis in control_axes):  # the lanes have different partners
            pairs = zip(leaves + controls, leaf_axes + control_axes, strict=True)
            results = lax.map(bind, [lanes_at(array, axis, 0) for array, axis in pairs])
            return results, [0] * len(results)

        batched = [axis is not None for axis in leaf_axes]
        # A cotangent may be a constant zero here, and batched on another rank.
        if self.batch_together or plan.phase == Phase.COTANGENT:
            batched = [any(batched)] * len(leaves)
        # Ranks may batch along different axes, so the lanes move to a fixed one.
        position = self.by_rows + plan.options.own_axes
        for i, axis in enumerate(leaf_axes):
            if batched[i]:
                leaves[i] = lanes_at(leaves[i], axis, position)
        result_axes = [
            position if is_batched else None for is_batched in batched[plan.options.num_sent :]
        ]
        return bind(leaves + controls), result_axes + [None] * len(self.reports(plan))
