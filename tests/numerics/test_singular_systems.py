"""``cg`` and ``gmres`` on singular systems and in solves that fail, against dense solves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from harness.jobs import on_ranks, shm
from harness.pool import Job
from harness.ranks import (
    MPI,
    assert_close,
    assert_same_on_all_ranks,
    mpijax,
    on_first_rank,
    random,
    uneven,
)

SOLVERS = pytest.mark.parametrize("solver", ["cg", "gmres"])


def split(function, rows):
    """Turns a function of a whole vector with this many rows into an operator on split vectors."""
    counts = MPI.COMM_WORLD.allgather(len(uneven(np.arange(rows))))
    return lambda v: uneven(function(mpijax.allgatherv(v, counts)))


def laplacian(u):
    return 4 * u - sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))


def inverse_laplacian(b, shift=0.0):
    """Applies the pseudo-inverse of the periodic ``laplacian`` plus ``shift``."""
    line = 2 - 2 * np.cos(2 * np.pi * np.arange(len(b)) / len(b))
    values = line[:, None] + line + shift
    return np.fft.ifft2(np.fft.fft2(np.float64(b)) / np.where(values == 0, np.inf, values)).real


def with_pullback(solve):
    """Returns a compiled function of b, a cotangent and options: x, info and b's cotangent."""

    def both(b, cotangent, **options):
        x, pullback, info = jax.vjp(lambda b: solve(b, **options), b, has_aux=True)
        return x, info, pullback(cotangent)[0]

    return jax.jit(both)


@on_ranks(shm(2))
def test_a_derivative_whose_solve_stalls_is_nan():
    shift = split(lambda v: jnp.roll(v, 1), 40)
    b = np.sin(2 * np.pi * np.arange(40, dtype="float32") / 40)
    both = with_pullback(lambda b: mpijax.linalg.gmres(shift, b))
    x, info, slope = both(uneven(b), uneven(np.eye(40, dtype="float32")[3]))
    assert info.converged and np.isnan(slope).all()
    assert_close(x, uneven(np.roll(b, -1)), 1e-4)
    assert not both(uneven(b), uneven(0 * b))[2].any()


@on_ranks(shm(2), x64=True)
def test_a_derivative_has_its_own_budget():
    b, cotangent = random((2, 32, 32), "float64")
    operator = split(lambda u: laplacian(u) + 0.01 * u, 32)
    both = with_pullback(lambda b, **options: mpijax.linalg.cg(operator, b, **options))
    for shift, tol, converges in [
        (0.010001, 1e-5, True),
        (1e9, 1e-5, False),
        (0.01001, 0.0, False),
    ]:
        start = uneven(inverse_laplacian(b, shift))
        _, info, slope = both(uneven(b), uneven(cotangent), x0=start, tol=tol, maxiter=20)
        assert info.converged == converges
        assert_close(slope, uneven(inverse_laplacian(cotangent, 0.01)), 1e-3)
    # Without a tolerance, the derivative is truncated exactly as the value is.
    x, info, slope = both(uneven(b), uneven(b), tol=0.0, maxiter=5)
    assert info.iterations == 5 and np.isfinite(slope).all()
    assert_close(slope, x)


@pytest.mark.extended
@on_ranks(shm(2))
@SOLVERS
def test_a_derivative_that_only_rounding_limits_is_kept(solver):
    b = 1 + random((32, 32))
    operator = split(lambda u: laplacian(u) + np.float32(2**-10) * u, 32)
    both = with_pullback(lambda b, tol: getattr(mpijax.linalg, solver)(operator, b, tol=tol))
    for tol in (1e-5, 0.0):
        _, info, slope = both(uneven(b), uneven(b), tol=tol)
        assert not info.converged
        assert_close(slope, uneven(inverse_laplacian(b, 2**-10)), 1e-3)


@on_ranks(shm(2))
@SOLVERS
def test_a_singular_system_without_its_null_space(solver):
    b, cotangent = (v - v.mean() for v in random((2, 16, 16)))
    both = with_pullback(lambda b: getattr(mpijax.linalg, solver)(split(laplacian, 16), b))
    _, info, slope = both(uneven(b), uneven(cotangent))
    assert info.converged
    assert_close(slope, uneven(inverse_laplacian(cotangent)), 1e-3)
    for mean in (3e-5, 1e-3, 3e-2, 1):
        x, info, slope = both(uneven(b + mean), uneven(cotangent + mean))
        least = 16 * mean
        assert not info.converged and info.iterations < 1000
        assert 0.99 * least < info.residual <= min(3 * least, np.linalg.norm(b + mean))
        # x may drift along the null space, but not so far that its rounding spoils the rest.
        assert np.finfo("float32").eps * abs(x).max() < 1e-4
        assert mean < 1e-4 or np.isnan(slope).all()


@on_ranks(shm(2))
def test_gmres_reaches_the_least_residual_of_an_inconsistent_system():
    difference = split(lambda v: v - jnp.roll(v, 1), 6)
    x, info = mpijax.linalg.gmres(difference, uneven(np.eye(6, dtype="float32")[0]))
    assert not info.converged and abs(x).max() < 10
    assert_close(info.residual, 6**-0.5)


@on_ranks(shm(2), x64=True)
def test_a_truncated_cg_is_better_than_its_start():
    a, b = 2 * np.eye(40) - np.eye(40, k=1) - np.eye(40, k=-1), np.ones(40)
    operator = split(lambda v: a @ v, 40)
    solve = jax.jit(lambda steps: mpijax.linalg.cg(operator, uneven(b), maxiter=steps))
    # The residuals of the first 16 iterates are all larger than b.
    for steps in range(1, 21):
        x, info = solve(steps)
        assert info.residual < np.linalg.norm(b)
        assert_close(info.residual, mpijax.linalg.norm(uneven(b) - operator(x)), 1e-9)
    assert info.converged


@on_ranks(shm(2))
def test_cg_recovers_from_a_steep_rise_of_the_residual():
    diagonal, b = np.float32([1, 2, 1e-6, 2e-6]), np.float32([1e-3, 1e-3, 1, 1])
    x, info = mpijax.linalg.cg(lambda v: uneven(diagonal) * v, uneven(b))
    assert info.converged
    assert_close(x, uneven(b / diagonal), 1e-2)


@pytest.mark.extended
@on_ranks(shm(3))
@SOLVERS
def test_periodic_poisson_with_a_constant_null_space(solver):
    b, cotangent = random((2, 16, 16))
    solve, operator = getattr(mpijax.linalg, solver), split(laplacian, 16)
    both = with_pullback(lambda b, x0: solve(operator, b, x0, nullspace="constant"))
    for mean in (0, 1, 100):
        x, info, slope = both(uneven(b + mean), uneven(cotangent + mean), x0=uneven(b + 5))
        assert info.converged and info.iterations < 100
        assert_close((x, slope), tuple(uneven(inverse_laplacian(v)) for v in (b, cotangent)), 1e-3)
        assert_same_on_all_ranks(info)
    constant = uneven(0 * b + np.float32(0.3))
    x, info, slope = both(constant, constant, x0=constant)
    assert info.converged
    assert_close((x, slope), (0 * x, 0 * x))


@pytest.mark.extended
@on_ranks(shm(3), x64=True, limit=300)
@SOLVERS
def test_derivatives_and_batches_with_null_spaces_that_move(solver):
    """The operator is complex. For gmres, its left and right null spaces differ."""
    n, rank = 7, 5
    base, *changes = random((4, n, n), "complex128")
    b, scaling = random((n, 2), "complex128", 1), 1 + np.arange(n) / n

    def problem(t):
        right = base + 4 * np.eye(n) + t * changes[0]
        left = right if solver == "cg" else right + 0.3 * changes[1] + t * changes[2]
        p, q = jnp.linalg.inv(right)[:, rank:].T
        return left[:rank].conj().T @ right[:rank], [1e-9 * p, p + 2j * q, 0 * p, q]

    def as_tree(v):
        return {"all": v[:, None], "none": v[:0]}

    def ours(t, b):
        a, null = problem(t)
        multiply = split(lambda v: a @ v, n)
        x, _ = getattr(mpijax.linalg, solver)(
            lambda v: as_tree(multiply(v["all"][:, 0])),
            as_tree(b),
            tol=1e-12,
            M=lambda v: as_tree(uneven(scaling) * v["all"][:, 0]),
            nullspace=[as_tree(uneven(v)) for v in null],
        )
        return mpijax.sum((1 + x["all"]) ** 3).imag

    def dense(t, b):
        return jnp.sum((1 + jnp.linalg.pinv(problem(t)[0], rtol=1e-10) @ b) ** 3).imag

    def derivatives(gradient, b):
        return jax.jit(jax.vmap(lambda b: jax.jvp(gradient, (0.1, b), (1.0, b)), 1, -1))(b)

    found = derivatives(mpijax.grad(ours, (0, 1), replicated=(True, False)), uneven(b))
    expected = on_first_rank(lambda: derivatives(jax.grad(dense, (0, 1)), b))
    assert_close(found, jax.tree.map(lambda y: uneven(y) if y.ndim == 2 else y, expected), 1e-8)


@on_ranks(shm(2))
@pytest.mark.parametrize(
    ("solver", "nullspace"), [("cg", None), ("gmres", None), ("cg", "constant")]
)
def test_linear_transpose_outside_jit(solver, nullspace):
    a = 2 * np.eye(6) - np.roll(np.eye(6), 1, 0) - np.roll(np.eye(6), -1, 0)
    a = np.float32(a + np.eye(6) * (nullspace is None) + np.eye(6, k=2) * (solver == "gmres"))
    operator, b = split(lambda v: a @ v, 6), random((6,))

    def solve(b):
        return getattr(mpijax.linalg, solver)(operator, b, nullspace=nullspace)[0]

    (found,) = jax.linear_transpose(solve, uneven(b))(uneven(b))
    assert_close(found, uneven(np.linalg.pinv(a, 1e-5).T @ b), 1e-4)


@on_ranks(shm(2))
def test_a_bad_null_space_is_named():
    b = jnp.ones(3)
    for nullspace, message in [
        ("ones", "nullspace='ones' must be"),
        (b, r"pass \[vector\]"),
        ([b, b[:2]], r"nullspace\[1\] must have the structure"),
        ([1j * b], r"nullspace\[0\] is complex"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(lambda null=nullspace: mpijax.linalg.cg(lambda v: v, b, nullspace=null))


@pytest.mark.extended
@on_ranks([Job("optimised", 1, (("XLA_FLAGS", ""),))])
def test_cg_keeps_an_accurate_solution_whose_residual_is_rounding_noise():
    """It takes over 100,000 iterations, which need optimised code and no waits for other ranks."""
    n = 12_000
    b = (np.sin(np.linspace(0, 3, n)) + 0.3).astype("float32")
    exact = scipy.linalg.solveh_banded(np.array([[-1.0], [2.0]]).repeat(n, 1), b.astype("float64"))
    operator = split(lambda v: 2 * v - jnp.pad(v, (1, 0))[:-1] - jnp.pad(v, (0, 1))[1:], n)
    x, info, slope = with_pullback(lambda b: mpijax.linalg.cg(operator, b))(uneven(b), uneven(b))
    assert not info.converged and info.residual > 0.5 * np.linalg.norm(b)
    assert_close((x / exact.max(), slope / exact.max()), (uneven(exact / exact.max()),) * 2, 1e-3)
