"""Checks that the ranks pose the same least-squares problem, and chooses how to solve it."""

import jax.numpy as jnp
from jax import Array, lax

from .._platform import cuda
from .._spmd.axes import AnyComm, AxisComm
from .._summaries.merging import merge
from .._summaries.records import Total
from .problems import MAX_WHOLE_ORDER, Method, Problem, Solution
from .with_blas import solve_with_blas
from .with_xla import solve_with_xla


def count_rows(
    name: str, rows: int, remark: str, agreed: tuple[str, Array], comm: AnyComm
) -> Array | int:
    """Returns the rows on all ranks, and compares ``remark`` and ``agreed`` as ``merge`` does."""
    if isinstance(comm, AxisComm):
        return rows * comm.size
    return merge(name, comm, Total(jnp.array(rows, int)), remark, agreed=agreed)


def solve_problem(
    name: str, problem: Problem, rows: Array | int, method: Method, comm: AnyComm
) -> Solution:
    """Solves the problem, whose matrix has ``rows`` rows on all ranks. ``name`` is for errors."""
    # All ranks must take the same route, so one GPU in the job decides for all of them.
    if isinstance(comm, AxisComm) or cuda.job.any_rank_has_gpus or method.name == "cg":
        return solve_with_xla(problem, method, comm)
    if method.name != "auto" or problem.columns <= MAX_WHOLE_ORDER:
        return solve_with_blas(name, problem, method, comm)
    return lax.cond(
        problem.prefers_dual(rows),
        lambda: solve_with_blas(name, problem, method._replace(name="dual"), comm),
        lambda: solve_with_xla(problem, method._replace(name="cg"), comm),
    )
