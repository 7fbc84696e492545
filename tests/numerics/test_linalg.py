"""Norms and solvers of split vectors, against dense ones in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse.linalg
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import (
    MPI,
    assert_close,
    assert_same_on_all_ranks,
    collectives_in,
    mpijax,
    own,
    random,
    uneven,
)

SOLVERS = pytest.mark.parametrize("solver", ["cg", "gmres"])


def counts_of(n):
    return MPI.COMM_WORLD.allgather(len(uneven(np.arange(n))))


def times(rows, counts):
    return lambda v: rows @ mpijax.allgatherv(v, counts)


def matrix_for(solver, n, dtype="float64", condition=10):
    left, right = (np.linalg.qr(random((n, n), dtype, seed))[0] for seed in (1, 2))
    return (left * np.geomspace(1, condition, n)) @ (left if solver == "cg" else right).conj().T


@on_ranks(shm(1, 3))
def test_inner_products_and_norms():
    x, y = ({"a": random((7, 2), "complex64", s), "b": random((5,), seed=s + 2)} for s in (0, 1))
    flat_x, flat_y = (np.concatenate([v["a"].ravel(), v["b"]]).astype(complex) for v in (x, y))
    x, y = jax.tree.map(uneven, (x, y))
    assert_close(mpijax.linalg.vdot(x, y), np.vdot(flat_x, flat_y))
    for ord in (1, 2, 3.5, np.inf):
        for scale in (1e-30, 1, 1e30):
            found = mpijax.linalg.norm(jax.tree.map(lambda a, s=scale: a * np.float32(s), x), ord)
            assert_close(found / np.float32(scale), np.linalg.norm(flat_x, ord))
        assert mpijax.linalg.norm(0 * x["b"], ord) == 0
    b = random((5,), seed=2)
    assert_close(
        mpijax.grad(mpijax.linalg.norm, replicated=False)(x["b"]), uneven(b) / np.linalg.norm(b)
    )
    assert collectives_in(mpijax.linalg.norm, x) == ["allreduce"]


@on_ranks(shm(1, 3) + mpi(2), x64=True)
@SOLVERS
def test_a_complex_system_over_a_pytree(solver):
    a, b, counts = matrix_for(solver, 12, "complex128"), random((12,), "complex128"), counts_of(12)
    rough = times(uneven(np.linalg.inv(a + 0.3 * np.eye(12) * (solver == "cg")) * 1.1), counts)

    def as_tree(f):
        return lambda v: {"only": f(v["only"][:, 0])[:, None]}

    @jax.jit
    def both(b, x0):
        solve = getattr(mpijax.linalg, solver)
        return [
            solve(as_tree(times(uneven(a), counts)), b, start, tol=1e-11, M=M)
            for start, M in [(None, None), (x0, as_tree(rough))]
        ]

    tree = {"only": uneven(b)[:, None]}
    (plain, slow), (helped, fast) = both(tree, tree)
    expected = {"only": uneven(np.linalg.solve(a, b))[:, None]}
    assert_close([plain, helped], [expected] * 2, 1e-9)
    assert slow.converged and fast.converged and fast.iterations < slow.iterations
    assert_same_on_all_ranks((slow, fast))


@on_ranks(shm(2), x64=True)
@pytest.mark.parametrize("leaves", [3, 12])
def test_cg_over_few_and_many_leaves(leaves):
    a, b = matrix_for("cg", 48), random((48,), "float64")
    multiply = times(uneven(a), counts_of(48))

    def as_tree(v):
        return [part.reshape(1, -1) for part in jnp.array_split(v, leaves)]

    x, info = mpijax.linalg.cg(
        lambda v: as_tree(multiply(jnp.concatenate(v, 1)[0])), as_tree(uneven(b)), tol=1e-11
    )
    assert info.converged
    assert_close(x, as_tree(uneven(np.linalg.solve(a, b))), 1e-9)


@on_ranks(shm(2))
def test_cg_ignores_what_the_preconditioner_makes_of_a_zero_residual():
    b = jnp.ones(2)
    x, info = mpijax.linalg.cg(lambda v: 2 * v, b, M=lambda v: v * v / v)
    assert (info.converged, info.iterations) == (True, 1)
    assert_close(x, b / 2)


@pytest.mark.extended
@on_ranks(shm(3), x64=True, limit=180)
@SOLVERS
def test_derivatives_and_batches(solver):
    a, b, counts = matrix_for(solver, 8, "complex128"), random((2, 8), "complex128"), counts_of(8)
    diagonal = uneven(np.eye(8))

    def ours(shift, b):
        operator = times(uneven(a) + shift * diagonal, counts)
        x, _ = getattr(mpijax.linalg, solver)(
            operator, b, b, tol=1e-12, atol=1e-11, M=lambda v: 2 * v
        )
        return 1e-20 * mpijax.sum(x**3).imag  # cotangents far below atol

    def dense(shift, b):
        return 1e-20 * jnp.sum(jnp.linalg.solve(a + shift * np.eye(8), b) ** 3).imag

    def derivatives(gradient, b):
        return jax.jit(jax.vmap(lambda b: jax.jvp(gradient, (0.1, b), (1.0, b)), 1, -1))(b)

    found = derivatives(mpijax.grad(ours, (0, 1), replicated=(True, False)), uneven(b.T))
    expected = jax.tree.map(
        lambda y: uneven(y) if y.ndim == 2 else y, derivatives(jax.grad(dense, (0, 1)), b.T)
    )
    assert_close(*jax.tree.map(lambda y: 1e20 * y, (found, expected)), 1e-8)


@pytest.mark.extended
@on_ranks(shm(2), x64=True)
@SOLVERS
def test_an_ill_conditioned_system_is_solved_as_well_as_by_scipy(solver):
    a, b = matrix_for(solver, 40, condition=1e8), random((40,), "float64")
    options = {"maxiter": 5000} if solver == "cg" else {"restart": 40, "maxiter": 5}
    x, info = getattr(mpijax.linalg, solver)(
        times(uneven(a), counts_of(40)), uneven(b), tol=1e-14, **options
    )
    theirs, _ = getattr(scipy.sparse.linalg, solver)(a, b, rtol=1e-14, **options)
    residual = np.linalg.norm(b - a @ np.asarray(mpijax.allgatherv(x, counts_of(40))))
    assert residual < 3 * np.linalg.norm(b - a @ theirs)
    assert not info.converged and residual / 3 < info.residual < 3 * residual


@on_ranks(shm(2))
@SOLVERS
def test_edge_cases_are_reported(solver):
    diagonal = uneven(np.arange(1, 31, dtype="float32"))

    @jax.jit
    def solve(diagonal, b, maxiter=100):
        return getattr(mpijax.linalg, solver)(lambda v: diagonal * v, b, maxiter=maxiter)

    for scale in np.float32([0, 1e-30, 1e30]):
        x, info = solve(diagonal, scale * diagonal)
        assert info.converged and np.allclose(x, scale, rtol=1e-3, atol=0)
    x, info = solve(0 * diagonal + 2, diagonal)
    assert (info.converged, info.iterations) == (True, 1) and np.allclose(x, diagonal / 2)
    for d, b in [
        (diagonal, diagonal * own(1, np.nan)),
        (diagonal * own(1, np.nan), diagonal),
        (diagonal * own(0, 1), diagonal),
    ]:
        assert not solve(d, b)[1].converged
    info = solve(diagonal**4, diagonal, 1)[1]
    assert (info.converged, info.iterations) == (False, 1 if solver == "cg" else 20)
    with pytest.raises(RuntimeError, match="mismatch.*maxiter"):
        solve(diagonal, diagonal, own(3, 4))
        mpijax.synchronize()


@on_ranks(shm(2), x64=True)
def test_cg_transposes_neither_a_real_operator_nor_its_preconditioner():
    diagonal = uneven(np.arange(1.0, 7))

    def looped(f):
        return lambda v: jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (1, f(s[1])), (0, v))[1]

    def total(b):
        operator, inverse = looped(lambda v: diagonal * v), looped(lambda v: v / diagonal)
        return mpijax.sum(mpijax.linalg.cg(operator, b, tol=1e-12, M=inverse)[0])

    assert_close(jax.jit(mpijax.grad(total, replicated=False))(diagonal), 1 / diagonal, 1e-10)


@on_ranks(shm(2))
def test_the_collectives_of_an_iteration():
    def in_innermost_loop(jaxpr):
        loops = [eqn.params["body_jaxpr"].jaxpr for eqn in jaxpr.eqns if "body_jaxpr" in eqn.params]
        solves = [eqn.params["jaxprs"].solve.jaxpr for eqn in jaxpr.eqns if "jaxprs" in eqn.params]
        # The first loop at each level is the solver's. A later loop only judges the result.
        inner = [*loops, *solves]
        return in_innermost_loop(inner[0]) if inner else str(jaxpr).count("mpijax_allreduce")

    for solver, expected in [(mpijax.linalg.cg, 1), (mpijax.linalg.gmres, 2)]:
        traced = jax.make_jaxpr(lambda b, solver=solver: solver(lambda v: 2 * v, b))(jnp.ones(3))
        assert in_innermost_loop(traced.jaxpr) == expected


@on_ranks(shm(2))
def test_bad_arguments_are_named():
    linalg, b = mpijax.linalg, jnp.ones(3)
    for call, message in [
        (lambda: linalg.cg(jnp.eye(3), b), "operator must be a function"),
        (lambda: linalg.cg(lambda v: v[:2], b), "operator's result must have the structure"),
        (lambda: linalg.cg(lambda v: 1j * v, b), "operator's result is complex"),
        (lambda: linalg.cg(lambda v: v, b, [b]), "x0 must have the structure"),
        (lambda: linalg.gmres(lambda v: v, b, restart=0), "restart=0"),
        (lambda: linalg.gmres(lambda v: v, b, tol="small"), "tol"),
        (lambda: linalg.norm(b, "fro"), "ord='fro'"),
        (lambda: linalg.vdot(b, b[:2]), "y must have the structure"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
