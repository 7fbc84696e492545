"""The solvers give NumPy's dense answers for global arrays and inside shard_map."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import DEVICES, on_ranks, sharded
from harness.meshes import mesh_of, put, whole
from harness.ranks import assert_close, mpijax, random
from jax.sharding import PartitionSpec as P
from numerics.test_reconfiguration import dense_sr

from .test_statistics import PLACEMENTS, run_placed

extended = pytest.mark.extended


@on_ranks(DEVICES, x64=True, limit=120)
@PLACEMENTS
def test_least_squares_and_norms(shape, explicit, spec):
    def results(a, b, comm):
        def solve(b, method):
            return mpijax.linalg.lstsq({"w": a}, b, damping=0.5, method=method, comm=comm)["w"]

        slope = jax.grad(lambda b: solve(b, "auto").real.sum())(b)
        norms = [mpijax.linalg.norm((a, b), order, comm=comm) for order in (2, np.inf)]
        inner = mpijax.linalg.vdot(a, a * 1j, comm=comm)
        return ([solve(b, "dual"), solve(b, "cg")], norms, inner), slope

    a, b = random((8, 5), "complex128"), random((8,), "complex128", seed=1)
    inverse = np.linalg.solve(a.conj().T @ a + 0.5 * np.eye(5), a.conj().T)
    norms = [np.linalg.norm(np.append(a, b), order) for order in (2, np.inf)]
    expected = ([inverse @ b] * 2, norms, np.vdot(a, a * 1j)), inverse.sum(0)
    assert_close(run_placed(results, [a, b], shape, explicit, spec, (P(), P("i"))), expected, 1e-9)


@on_ranks(DEVICES, x64=True, limit=120)
@PLACEMENTS
def test_stochastic_reconfiguration(shape, explicit, spec):
    w, x = random((21,), "float64") / 5, random((8, 21), "float64", 1)
    e, log_w = random((8,), "complex128", 2), random((8,), "float64", 3)

    def update(x, e, log_w, comm):
        def log_psi(w, x):
            return jnp.sin(x @ w) + 1j * (x * x) @ w

        jacobian = mpijax.linalg.log_jacobian(log_psi, jnp.asarray(w), x, chunk_size=2)
        options = {"log_weights": log_w, "momentum": 0.5, "previous": w, "comm": comm}
        found, info = mpijax.linalg.sr(jacobian, e, damping=0.1, **options)
        return (found, info.force, info.energy, info.variance, info.ess), info.converged

    found, converged = run_placed(update, [x, e, log_w], shape, explicit, spec)
    jacobian = np.cos(x @ w)[:, None] * x + 1j * x * x
    assert converged
    assert_close(found, dense_sr(jacobian, e, 0.1, log_w, prior=0.5 * w), 1e-9)


@on_ranks(DEVICES)
def test_the_jacobian_of_a_recurrent_model_on_global_samples():
    def log_psi(w, x):
        return jax.lax.scan(lambda h, spin: (jnp.tanh(w * h + spin), None), 0.0, x)[0]

    x = random((8, 4))
    expected = jax.vmap(jax.grad(log_psi), (None, 0))(0.5, x)
    assert_close(mpijax.linalg.log_jacobian(log_psi, 0.5, put(x, mesh_of(), "i")), expected)


@on_ranks(DEVICES)
def test_a_replicated_leaf_of_a_vector_counts_once():
    mesh, x = mesh_of(2, 2), random((6, 4))
    vector = [put(x, mesh, "i"), put(x, mesh), put(x, mesh, "j", "i"), x[0, :3], 2.0]
    expected = 3 * (x**2).sum() + (x[0, :3] ** 2).sum() + 4
    assert_close(mpijax.linalg.vdot(vector, vector), expected)
    assert_close(jax.jit(mpijax.linalg.norm)(vector), np.sqrt(expected))


def laplacian(n):
    return 2 * np.eye(n) - np.roll(np.eye(n), 1, 0) - np.roll(np.eye(n), -1, 0)


def expected_solution(b):
    """For the periodic operator (2 + t) times the Laplacian at t = 0: x, and the slope of |x|²."""
    x = np.linalg.pinv(2 * laplacian(len(b))) @ b
    return x, -(x**2).sum()


@on_ranks(DEVICES + sharded(2), x64=True, limit=120)
@pytest.mark.parametrize("solver", ["cg", pytest.param("gmres", marks=extended)])
@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=extended)])
def test_iterative_solvers_on_global_vectors(solver, explicit):
    mesh, b = mesh_of(explicit=explicit), random((8,), "float64")

    def solve(t, matrix, b):
        def operator(v):
            assert jax.typeof(v).sharding.spec == jax.typeof(b).sharding.spec
            return (2 + t) * jnp.matmul(matrix, v, out_sharding=P("i") if explicit else None)

        x, info = getattr(mpijax.linalg, solver)(operator, b, tol=1e-12, nullspace="constant")
        return (x**2).sum(), (x, info.converged)

    arrays = put((laplacian(8), b), mesh, "i")
    with jax.set_mesh(mesh if explicit else None):
        slope, (x, converged) = jax.jit(jax.grad(solve, has_aux=True))(0.0, *arrays)
        eager = solve(0.0, *arrays)[1][0]
    assert converged and eager.sharding.spec == P("i")
    assert_close(whole((x, slope)), expected_solution(b), 1e-9)
    assert_close(whole(eager), whole(x), 1e-9)


@on_ranks(DEVICES, x64=True, limit=120)
@pytest.mark.parametrize("solver", ["cg", pytest.param("gmres", marks=extended)])
@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=extended)])
def test_iterative_solvers_inside_shard_map(solver, check_vma):
    grid = mpijax.Grid("i", periodic=True)

    def solve(t, b):
        def operator(v):
            padded = grid.exchange(jnp.pad(v, [(1, 1), (0, 0)]))
            return (2 + t) * (2 * v - padded[:-2] - padded[2:])

        options = {"tol": 1e-12, "nullspace": "constant", "comm": "i"}
        x, info = getattr(mpijax.linalg, solver)(operator, b, **options)
        return mpijax.sum(x**2), (x, info.converged[None])

    # The two columns are separate systems, on the two shards along "j".
    specs = {"in_specs": (P(), P("i", "j")), "out_specs": (P(), (P("i", "j"), P("j")))}
    mapped = jax.shard_map(solve, mesh=mesh_of(2, 2), check_vma=check_vma, **specs)
    b = random((8, 2), "float64")
    slope, (x, converged) = jax.jit(jax.grad(mapped, has_aux=True))(0.0, b)
    assert converged.all()
    assert_close((x, slope), expected_solution(b), 1e-9)


@extended
@on_ranks(DEVICES, limit=120)
@pytest.mark.parametrize("explicit", [False, True])
def test_an_eager_solve_whose_operator_calls_mpijax(explicit):
    mesh, b = mesh_of(explicit=explicit), random((8,))
    x, _ = mpijax.linalg.gmres(lambda v: v + mpijax.mean(v), put(b, mesh, "i"))
    assert_close(x, b - b.mean() / 2, 1e-4)
    slope = jax.grad(lambda w, b: mpijax.linalg.cg(lambda v: w * v, b)[0].sum())
    with jax.set_mesh(mesh if explicit else None):
        assert_close(slope(*put((np.full(8, 2, "float32"), b), mesh, "i")), -b / 4, 1e-4)
