"""The one mechanism behind every operation: effect, lowering, JVP, transpose and batching."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ..comm import CommLike, resolve
from . import dispatch, lowering
from .jax_internals import EFFECT, register_batching
from .leaves import Leaves, PyTree, is_inexact
from .plan import Phase, Plan

Arrays = Sequence[Array]


def plan_for(name: str, comm: CommLike, **options: Any) -> Plan:
    return Plan(name, resolve(comm), dispatch.site(), **options)


@dataclasses.dataclass(eq=False)
class Operation:
    """A primitive, and the FFI target ``mpijax_<name>``. Each leaf has one result."""

    name: str
    # (plan, cotangents of the results) -> cotangents of the leaves
    transpose: Callable[[Plan, Arrays], Arrays] | None = None
    # (plan, leaves, results, tangents) -> tangents of the results, if not by the operation itself
    linearise: Callable[["Operation", Plan, Arrays, Arrays, Arrays], Arrays] | None = None
    # The integers that the handler needs.
    parameters: Callable[[Plan], Sequence[int]] = lambda plan: ()
    lower: Callable[..., Sequence[Any]] = lowering.lower
    in_place: bool = True

    def __post_init__(self) -> None:
        self._primitive = primitive = Primitive(f"mpijax_{self.name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run)
        primitive.def_effectful_abstract_eval(lambda *avals, plan: (avals, {EFFECT}))
        mlir.register_lowering(primitive, functools.partial(self.lower, self))
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        register_batching(primitive, self._batch)

    def bind(self, plan: Plan, operands: Arrays) -> list[Array]:
        return list(self._primitive.bind(*operands, plan=plan))

    def __call__(self, plan: Plan, tree: PyTree) -> PyTree:
        leaves = Leaves(tree)
        return leaves.rebuild(self.bind(plan.replace(labels=leaves.labels), leaves.arrays))

    def _run(self, *operands: Array, plan: Plan) -> Arrays:
        static = {"plan": plan.replace(site="")}
        with jax.disable_jit(False):
            return dispatch.run_now(self.bind, plan.comm, static, {"operands": operands}, plan.site)

    def _jvp(self, primals: Arrays, tangents: Sequence[Any], *, plan: Plan) -> tuple[Arrays, Any]:
        primals = [jnp.asarray(primal) for primal in primals]
        results = self.bind(plan, primals)
        # Zero tangents travel too: another rank's may not be zero.
        moving = [i for i, leaf in enumerate(primals) if is_inexact(leaf)]
        moved = [ad.instantiate_zeros(tangents[i]) for i in moving]
        plan = plan.select(moving)
        if self.linearise:
            leaves, values = [primals[i] for i in moving], [results[i] for i in moving]
            moved = list(self.linearise(self, plan, leaves, values, moved))
        else:
            moved = self.bind(plan.replace(phase=Phase.TANGENT), moved)
        out: list[Any] = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        for i, tangent in zip(moving, moved, strict=True):
            out[i] = tangent
        return results, out

    def _transpose(self, cotangents: Sequence[Any], *operands: Any, plan: Plan) -> list[Any]:
        assert self.transpose
        phase = Phase.TANGENT if plan.phase == Phase.COTANGENT else Phase.COTANGENT
        # A rank whose cotangents are zero still takes part.
        dense = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
        results = self.transpose(plan.replace(phase=phase), dense)
        pairs = zip(operands, results, strict=True)
        return [result if ad.is_undefined_primal(operand) else None for operand, result in pairs]

    def _batch(self, _: Any, operands: Arrays, axes: Sequence[int | None], *, plan: Plan) -> Any:
        # Ranks may batch along different axes.
        pairs = zip(operands, axes, strict=True)
        aligned = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
        return self.bind(plan, aligned), [None if axis is None else 0 for axis in axes]
