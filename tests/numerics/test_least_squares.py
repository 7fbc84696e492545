"""``lstsq`` of unequal rows, against dense solves in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import chunked, fake_gpu, mpi, nodes, on_ranks, shm
from harness.ranks import (
    assert_close,
    assert_same_on_all_ranks,
    mpijax,
    on_first_rank,
    own,
    random,
    uneven,
)

METHODS = ["normal", "dual", "cg", "auto"]


def dense(a, b, damping):
    return jnp.linalg.solve(a.conj().T @ a + damping * jnp.eye(a.shape[1]), a.conj().T @ b)


@pytest.mark.extended
@on_ranks(shm(3), x64=True, limit=180)
@pytest.mark.parametrize("rows", [5, 200])
def test_every_method_on_a_complex_pytree(rows):
    a, b = random((rows, 71), "complex128"), random((rows,), "float64", 1)

    def as_tree(x):
        return {"w": x[..., :70].reshape(*x.shape[:-1], 7, 10), "bias": x[..., 70]}

    @jax.jit
    def solve(a, b):
        return [mpijax.linalg.lstsq(a, b, damping=0.1, method=m, return_info=True) for m in METHODS]

    results = solve(as_tree(uneven(a)), uneven(b))
    for x, info in results:
        assert_close(x, as_tree(dense(a, b, 0.1)), 1e-9)
        assert info.converged and info.residual < 1e-7
    assert_same_on_all_ranks(results)


@pytest.mark.extended
@on_ranks(shm(3), x64=True, limit=180)
@pytest.mark.parametrize("method", METHODS[1:])  # "auto" takes "normal" here
def test_derivatives_and_batches(method):
    a, b = random((70, 4), "complex128"), random((70, 2), "complex128", 1)

    def loss(solve):
        return lambda a, b, damping: jnp.sum(solve(a, b, damping) ** 3).imag

    def ours(a, b, damping):
        return mpijax.linalg.lstsq(a, b, damping=damping, method=method, tol=1e-13)

    def derivatives(gradient, a, b):
        def both(b):
            return jax.jvp(gradient, (a, b, 2.0), (a * a, b, 1.0))

        return jax.jit(jax.vmap(both, 1, -1))(b)

    gradient = mpijax.grad(loss(ours), (0, 1, 2), replicated=(False, False, True))
    expected = on_first_rank(lambda: derivatives(jax.grad(loss(dense), (0, 1, 2)), a, b))
    expected = jax.tree.map(lambda y: uneven(y) if y.ndim > 1 else y, expected)
    assert_close(derivatives(gradient, uneven(a), uneven(b)), expected, 1e-10)


@on_ranks(shm(3), x64=True)
def test_a_batch_of_matrices():
    a, b = random((5, 2, 9), "float64"), random((5,), "float64")
    solve = jax.vmap(lambda a: mpijax.linalg.lstsq(a, uneven(b), damping=0.1), 1)
    assert_close(jax.jit(solve)(uneven(a)), jax.vmap(lambda a: dense(a, b, 0.1), 1)(a), 1e-10)


@on_ranks(shm(3) + fake_gpu("mixed"), x64=True, limit=120)
@pytest.mark.parametrize(
    "method", ["auto", *(pytest.param(m, marks=pytest.mark.extended) for m in ("dual", "cg"))]
)
def test_several_right_hand_sides_and_a_damping_for_each_column(method):
    a, b = random((6, 9), "float64"), random((6, 2), "float64", 1) * [1, 1e-30]
    # With an undamped column, "auto" must leave the dual form.
    for first in [0.5] if method == "dual" else [0.5, 0.0]:
        damping = np.array([first, *np.geomspace(0.1, 10, 8)])
        options = {"damping": damping, "method": method, "tol": 1e-13, "return_info": True}
        x, info = mpijax.linalg.lstsq(uneven(a), uneven(b), **options)
        assert_close(x * np.array([1, 1e30]), dense(a, b * [1, 1e30], damping), 1e-10)
        assert info.converged.all() and (info.residual < np.array([1e-9, 1e-39])).all()


@on_ranks(shm(2), x64=True)
def test_a_batch_of_right_hand_sides_takes_one_factorisation():
    a, b = random((5, 9), "float64"), random((5, 3, 2), "float64", 1)
    solve = jax.vmap(lambda b: mpijax.linalg.lstsq(uneven(a), b, damping=0.1), 1, 1)
    assert_close(solve(uneven(b)), dense(a, b.reshape(5, 6), 0.1).reshape(9, 3, 2), 1e-10)
    assert "scan" not in str(jax.make_jaxpr(solve)(uneven(b)))


@on_ranks(shm(2) + fake_gpu("nccl"), x64=True, limit=120)
def test_dependent_columns_without_damping_give_the_solution_of_least_norm():
    a, b = random((30, 3), "complex128") @ random((3, 5), "complex128", 1), random((30,), "float64")

    def solve(a):
        return mpijax.linalg.lstsq(a, uneven(b), method="normal")

    x, slope = jax.jit(lambda a: jax.jvp(solve, (a,), (a,)))(uneven(a))
    assert_close([x, solve(uneven(a))], [np.linalg.pinv(a, 1e-10) @ b] * 2, 1e-9)
    assert np.isnan(slope).all()  # The pseudo-inverse jumps when the matrix changes.


@pytest.mark.extended
@on_ranks(shm(4) + chunked(3) + nodes("0,1,0,1"), x64=True, limit=120)
@pytest.mark.parametrize("shape", [(260, 1101), (4001, 260)])
def test_panels_and_long_products_on_every_transport(shape):
    """In the chunked job, BLAS's sizes seem to overflow at a thousand."""
    a, b = random(shape, "complex128"), random(shape[:1], "complex128", 1)
    expected = on_first_rank(lambda: np.linalg.lstsq(a, b)[0])
    assert_close(mpijax.linalg.lstsq(uneven(a), uneven(b)), expected, 1e-11)


@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("dtype, columns", [("complex128", 37), ("float32", 4)])
def test_gram_with_its_derivative_and_a_batch(dtype, columns):
    a, dot = random((2, 7, 2, columns), dtype)

    def with_slope(gram, a, dot):
        return jax.jit(jax.vmap(lambda a, dot: jax.jvp(gram, [a], [dot]), 1))(a, dot)

    found = with_slope(
        lambda a: mpijax.linalg.gram(jax.lax.split(a, [1, columns - 1], 1)), uneven(a), uneven(dot)
    )
    assert_close(found, with_slope(lambda a: a.conj().T @ a, a, dot))


@on_ranks(shm(1) + mpi(2), x64=True)
def test_the_dual_form_is_as_accurate_as_a_dense_one():
    left, right = (np.linalg.qr(random((n, 150), "float64", n))[0] for n in (150, 300))
    values, b = np.geomspace(1, 1e-7, 150), random((150,), "float64")
    a, damping = (left * values) @ right.T, 1e-11
    exact = right @ (values / (values**2 + damping) * (left.T @ b))
    theirs = a.T @ np.linalg.solve(a @ a.T + damping * np.eye(150), b)
    ours = mpijax.linalg.lstsq(uneven(a), uneven(b), damping=damping)
    assert np.linalg.norm(ours - exact) < 5 * np.linalg.norm(theirs - exact)


@pytest.mark.extended
@on_ranks(shm(4))
def test_many_parameters_take_a_few_times_the_memory_of_the_own_rows():
    rows, columns = 400, 100_000
    a, b = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, columns), (rows,)])
    program = jax.jit(mpijax.linalg.lstsq).lower(a, b).compile()
    assert program.memory_analysis().temp_size_in_bytes < 3.5 * 4 * rows * columns


@on_ranks(shm(2))
@pytest.mark.parametrize("method", METHODS[:3])
def test_float32_at_any_scale(method):
    a, b = random((3, 3)), random((3,), seed=1)
    for of_a, of_b in np.float32([(1e10, 1e-20), (1e-10, 1e20), (1e25, 1), (1e-25, 1e-25)]):
        x = mpijax.linalg.lstsq(uneven(a * of_a), uneven(b * of_b), method=method)
        assert_close(x / (of_b / of_a), np.linalg.solve(a, b), 1e-3)


@on_ranks(shm(2))
@pytest.mark.parametrize("method", METHODS[1:])  # "auto" takes "normal" here
def test_linear_transpose(method):
    a, cotangent = random((9, 3)), random((3,), seed=1)

    def solve(b):
        return mpijax.linalg.lstsq(uneven(a), b, damping=1.0, method=method)

    # The transpose sums the ranks' cotangents, and an inner jit must make no difference.
    function = jax.jit(solve) if method == "dual" else solve
    (found,) = jax.linear_transpose(function, uneven(a[:, 0]))(cotangent / mpijax.size())
    assert_close(found, uneven(a @ np.linalg.solve(a.T @ a + np.eye(3), cotangent)), 1e-4)


@on_ranks(shm(2))
def test_a_derivative_by_cg_is_right_or_nan():
    a, b = random((3, 5)), random((3,), seed=1)

    @jax.jit
    def slope(damping):
        def first(b):
            options = {"damping": damping, "method": "cg", "maxiter": 2, "return_info": True}
            return mpijax.linalg.lstsq(uneven(a), b, **options)[0][0]

        return mpijax.grad(first, replicated=False)(uneven(b))

    assert_close(slope(1.0), uneven(a @ np.linalg.inv(a.T @ a + np.eye(5))[0]), 1e-4)
    assert np.isnan(slope(0.0)).all()


@on_ranks(shm(2))
def test_failures_show_and_bad_arguments_are_named():
    lstsq, a, b = mpijax.linalg.lstsq, uneven(random((30, 9))), uneven(random((30,)))
    assert np.isnan(lstsq(a, b, method="cg", maxiter=2)).all()
    x, info = lstsq(a, b, method="cg", maxiter=2, return_info=True)
    assert np.isfinite(x).all() and (info.converged, info.iterations) == (False, 2)
    with pytest.raises(RuntimeError, match="different values of damping"):
        lstsq(a, b, damping=own(0.1, 0.2), method="normal")
    with mpijax.world().dup() as comm, pytest.raises(RuntimeError, match=r"(?s)mismatch.*'z'"):
        lstsq({"w": a[:, :2], own("a", "z"): a[:, 2:]}, b, method="normal", comm=comm)
    for call, message in [
        (lambda: lstsq(a, b, method="sr"), "method='sr' must be one of"),
        (lambda: lstsq(a, b[1:]), r"a has an array of shape .* like b"),
        (lambda: lstsq(a, a[..., None]), "b must be one array"),
        (lambda: lstsq(a, b, damping=b), "damping must be one real number"),
        (lambda: lstsq({}, b), "a holds no arrays"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(call)
