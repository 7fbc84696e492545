"""Makes ``lax.custom_linear_solve`` differentiable inside a ``shard_map`` with ``check_vma`` on.

JAX traces the operator and the solver, and then casts every array that they close over to vary as
the right-hand side does. The traced functions still expect the original types, so differentiating
the solve fails as soon as they close over a replicated value, such as a tolerance.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal


def without_casts(solve: Callable[[Array], Any], b: Array) -> Any:
    """Returns ``solve(b)``, which only calls ``lax.custom_linear_solve``, without those casts."""
    closed, shapes = jax.make_jaxpr(solve, return_shape=True)(b)
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, b], strict=True))

    def read(variable: Any) -> Any:
        return variable.val if isinstance(variable, Literal) else values[variable]

    for equation in jaxpr.eqns:
        primitive, results = equation.primitive, list(map(read, equation.invars))
        if primitive.name != "pvary":
            bound = primitive.bind(*results, **equation.params)
            results = bound if primitive.multiple_results else [bound]
        values.update(zip(equation.outvars, results, strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))
