"""``sr`` and ``log_jacobian``, against dense NumPy solves and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import fake_gpu, mpi, on_ranks, shm
from harness.ranks import (
    assert_close,
    assert_same_on_all_ranks,
    mpijax,
    on_first_rank,
    own,
    random,
    uneven,
)

extended = pytest.mark.extended


def dense_sr(j, e, damping, log_w=None, holomorphic=False, prior=0.0, xp=np):
    """Returns the update, the force, the energy, its variance and the ESS, by their definitions."""
    p = xp.ones(len(e)) if log_w is None else xp.exp(log_w - log_w.max())
    p = p / p.sum()
    o, excess = xp.sqrt(p)[:, None] * (j - p @ j), xp.sqrt(p) * (e - p @ e)
    s, force = o.conj().T @ o, 2 * o.conj().T @ excess
    if not holomorphic:
        s, force = s.real, force.real
    update = xp.linalg.solve(s + damping * xp.eye(len(s)), force + damping * prior)
    return update, force, p @ e, xp.vdot(excess, excess).real, 1 / (p @ p)


KINDS = {
    "real": ("float64", False),
    "complex amplitude": ("complex128", False),
    "holomorphic": ("complex128", True),
}


@on_ranks(shm(3) + fake_gpu("nccl"), x64=True, limit=120)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("method", ["auto", pytest.param("normal", marks=extended)])
def test_weights_momentum_and_a_damping_for_each_parameter(kind, method):
    dtype, holomorphic = KINDS[kind]
    j, e = 5 + random((12, 31), dtype), 100 + random((12,), "complex128", 1)
    log_w, damping = 700 + random((12,), "float64", 2), np.exp(random((31,), "float64", 3)) / 50
    previous = random((31,), "complex128" if holomorphic else "float64", 4)
    expected = dense_sr(j[:-1], e[:-1], damping, log_w[:-1], holomorphic, 0.9 * previous)
    j[-1], e[-1], log_w[-1] = np.nan, np.inf, -np.inf  # This sample must be ignored.

    def tree(x):
        return {"bias": x[..., 30], "w": x[..., :30].reshape(*x.shape[:-1], 5, 6)}

    update, info = mpijax.linalg.sr(
        tree(uneven(j)),
        uneven(e),
        damping=tree(damping),
        log_weights=uneven(log_w),
        holomorphic=holomorphic,
        momentum=0.9,
        previous=tree(previous),
        method=method,
    )
    found = update, info.force, info.energy, info.variance, info.ess
    assert_close(found, (tree(expected[0]), tree(expected[1]), *expected[2:]), 1e-9)
    assert update["w"].dtype == previous.dtype and info.converged and info.residual < 1e-10
    assert_same_on_all_ranks((update, info))


@extended
@on_ranks(shm(3) + mpi(2), x64=True, limit=120)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1030, 1100), (1100, 1030)])
def test_matrices_that_are_factorised_in_panels_and_in_single_precision(kind, shape):
    """The larger damping lets the refinement converge, and the smaller damping does not."""
    dtype, holomorphic = KINDS[kind]
    decay = np.geomspace(1, 1e-5, shape[1])
    j = on_first_rank(
        lambda: (random(shape, dtype) * decay) @ random((shape[1],) * 2, dtype, 1) / 30
    )
    e = random(shape[:1], dtype, 2)
    for damping, tolerance in [(1e-2, 1e-11), (1e-7, 1e-6)]:
        expected = on_first_rank(lambda d=damping: dense_sr(j, e, d, None, holomorphic)[0])
        update, info = mpijax.linalg.sr(
            uneven(j), uneven(e), damping=damping, holomorphic=holomorphic
        )
        assert np.linalg.norm(update - expected) < tolerance * np.linalg.norm(expected)
        assert info.converged
        assert_same_on_all_ranks(update)


def amplitude(params, x):
    """A log amplitude that is complex, and not holomorphic in its complex parameter."""
    return jnp.sin(x @ params["z"]) * params["z"][0].conj() + 1j * jnp.tanh(params["r"] * x[1])


def by_finite_differences(function, params, x):
    """Returns the derivatives by Re z, Im z and r, side by side."""
    steps = [{"z": step, "r": 0.0} for step in [*np.eye(3), *1j * np.eye(3)]]
    steps.append({"z": np.zeros(3), "r": 1.0})

    def at(step, size):
        moved = jax.tree.map(lambda p, s: p + size * s, params, step)
        return jax.vmap(function, (None, 0))(moved, x)

    return np.stack([(at(step, 1e-6) - at(step, -1e-6)) / 2e-6 for step in steps], 1)


@on_ranks(shm(3), x64=True, limit=120)
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=extended)])
def test_trees_that_mix_real_and_complex_parameters(is_real):
    def log_psi(params, x):
        return amplitude(params, x).real + params["r"] * x[0] if is_real else amplitude(params, x)

    params = {"z": random((3,), "complex128") / 3, "r": np.float64(0.3)}
    x, e = random((20, 3), "float64", 1), random((20,), "complex128", 2)
    previous = {"z": np.array([1, 2j, 3 + 1j]), "r": 4.0}

    @jax.jit
    def step(x, e):
        jacobian = mpijax.linalg.log_jacobian(log_psi, params, x, chunk_size=3)
        damping = {"z": 0.1, "r": 0.2}
        return mpijax.linalg.sr(jacobian, e, damping=damping, momentum=0.5, previous=previous)[0]

    prior, damping = 0.5 * np.array([1, 0, 3, 0, 2, 1, 4]), np.array([0.1] * 6 + [0.2])
    j = on_first_rank(lambda: by_finite_differences(log_psi, params, x))
    u = dense_sr(j, e, damping, prior=prior)[0]
    assert_close(step(uneven(x), uneven(e)), {"z": u[:3] + 1j * u[3:6], "r": u[6]}, 1e-7)


@on_ranks(shm(2), x64=True)
def test_a_holomorphic_function_has_the_same_update_by_either_route_and_keeps_its_dtype():
    w, x, e = random((4,), "complex64") / 3, random((9, 4), seed=1), random((9,), "complex128", 2)

    def update(holomorphic):
        j = mpijax.linalg.log_jacobian(
            lambda w, x: jnp.sin(x @ w), w, uneven(x), holomorphic=holomorphic
        )
        return mpijax.linalg.sr(j, uneven(e), damping=0.1, holomorphic=holomorphic)[0]

    for found in jax.jit(lambda: (update(True), update(False)))():
        assert found.dtype == w.dtype
        assert_close(found, dense_sr(np.cos(x @ w)[:, None] * x, e, 0.1, None, True)[0], 1e-4)


@extended
@on_ranks(shm(3), x64=True, limit=180)
@pytest.mark.parametrize("kind, method", [("complex amplitude", "dual"), ("holomorphic", "normal")])
def test_derivatives_and_batches(kind, method):
    dtype, holomorphic = KINDS[kind]
    j, e, log_w = random((9, 4), dtype), random((9, 2), dtype, 1), random((9,), "float64", 2)

    def ours(j, e, log_w):
        options = {"log_weights": log_w, "holomorphic": holomorphic, "method": method}
        update, info = mpijax.linalg.sr(j, e, damping=0.3, **options)
        return jnp.sum(update**3 + info.force).real + info.variance

    def theirs(j, e, log_w):
        update, force, _, variance, _ = dense_sr(j, e, 0.3, log_w, holomorphic, xp=jnp)
        return jnp.sum(update**3 + force).real + variance

    def batched(function, *arguments):
        return jax.jit(jax.vmap(function, (None, 1, None), -1))(*arguments)

    expected = on_first_rank(lambda: batched(jax.value_and_grad(theirs, (0, 1, 2)), j, e, log_w))
    arguments = uneven(j), uneven(e), uneven(log_w)
    assert_close(batched(ours, *arguments), expected[0], 1e-10)
    slopes = batched(mpijax.grad(ours, (0, 1, 2), replicated=False), *arguments)
    assert_close(slopes, jax.tree.map(uneven, expected[1]), 1e-10)


@on_ranks(shm(2), x64=True, limit=120)
@pytest.mark.parametrize("shape", [(6, 9), pytest.param((9, 6), marks=extended)])
def test_too_little_damping_gives_the_least_norm_and_nan_is_reported_on_all_ranks(shape):
    j, e = (
        random((shape[0], 3), "float64") @ random((3, shape[1]), "float64", 1),
        random(shape[:1], "float64"),
    )
    update, info = mpijax.linalg.sr(uneven(j), uneven(e), damping=0.0)
    assert_close(update, 2 * np.linalg.pinv(j - j.mean(0), 1e-10) @ (e - e.mean()), 1e-9)
    assert info.converged
    assert not mpijax.linalg.sr(uneven(j), uneven(e), damping=-0.1)[1].converged
    for spoilt in (j, e):
        spoilt[0], original = np.nan, spoilt[0].copy()
        update, info = mpijax.linalg.sr(uneven(j), uneven(e), damping=0.1)
        assert np.isnan(update).all() and not info.converged
        spoilt[0] = original


@extended
@on_ranks(shm(2))
def test_an_eigenstate_has_no_update_and_no_samples_are_a_failure():
    for energy in (0, 0.5, -10.1, 1.3, -25.49):
        e = np.full(40, energy, "float32")
        update, info = mpijax.linalg.sr(uneven(random((40, 3))), uneven(e), damping=0.1)
        assert not update.any() and info.converged and info.variance < 1e-15
    update, info = mpijax.linalg.sr(np.zeros((0, 3)), np.zeros(0), damping=0.1)
    assert np.isnan(update).all() and not info.converged


@extended
@on_ranks(shm(3) + fake_gpu("nccl"), x64=True, limit=120)
def test_a_parameter_that_only_normalises_has_no_update_without_damping():
    j, e = random((40, 3), "float64"), random((40,), "float64", 1)
    padded = np.hstack([j, np.full((40, 1), 1000.1)])
    update, info = mpijax.linalg.sr(uneven(padded), uneven(e), damping=0.0, method="normal")
    assert_close(update, np.append(dense_sr(j, e, 0.0)[0], 0), 1e-9)
    assert info.converged


@extended
@on_ranks(shm(3) + fake_gpu("nccl"), limit=120)
def test_one_tiny_damping_costs_no_accuracy():
    j, e, damping = random((12, 30)), random((12,), seed=1), np.float32([1e-10] + [0.01] * 29)
    expected = dense_sr(j.astype(float), e, damping)[0]
    assert_close(mpijax.linalg.sr(uneven(j), uneven(e), damping=damping)[0], expected, 1e-3)


@on_ranks(shm(2))
def test_bad_arguments_are_named():
    sr, log_jacobian = mpijax.linalg.sr, mpijax.linalg.log_jacobian
    j, e, z = random((4, 3)), random((4,)), random((3,), "complex64")
    pairs = mpijax.linalg.PartialDerivatives(j, j)
    for call, message in [
        (lambda: sr(j, e.reshape(2, 2), damping=1), "local_energies has shape .* Flatten it"),
        (lambda: sr(j, e, damping=1, log_weights=1j * e), "log_weights must be real"),
        (lambda: sr([j, j[1:]], e, damping=1), "jacobian has arrays of shapes"),
        (lambda: sr(j, e, damping=e), "damping must be one real number, or a pytree"),
        (lambda: sr(j, e, damping=None), "damping must be one real number"),
        (lambda: sr(j, e, damping=1, previous=[z]), "previous must be a pytree like"),
        (lambda: sr(1j * j, e, damping=1, previous=z), "previous is complex"),
        (lambda: sr(pairs, e, damping=1, holomorphic=True), "computed without it"),
        (lambda: log_jacobian(jnp.dot, z.real, j, holomorphic=True), "params is float32"),
        (lambda: log_jacobian(jnp.dot, {"n": 1}, j), r"params\['n'\] is int32"),
        (lambda: log_jacobian(jnp.multiply, z, j), "must return one real or complex number"),
        (lambda: log_jacobian(jnp.dot, z, j, chunk_size=0), "chunk_size"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jax.eval_shape(call)
    with pytest.raises(RuntimeError, match="different values of damping or momentum"):
        sr(j, e, damping=1.0, momentum=own(0.1, 0.2), previous=z.real)
