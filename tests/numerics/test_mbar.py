"""MBAR gives pymbar's results and the harmonic wells' exact ones, on any split of the samples."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import (
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    mpijax,
    random,
    uneven,
)
from jax.scipy.special import logsumexp

from . import wells

extended, slow = pytest.mark.extended, pytest.mark.slow
# The first rank has no samples, and the others have several blocks of rows. The tests in this job
# share their shapes, so that each function is compiled once.
on_three = on_ranks(shm(3), x64=True, limit=180)
X, STATE = wells.draw()
U, TARGET = wells.energies(X), wells.target(X)


def fit_of(u=U, state=STATE, **options):
    return mpijax.stats.mbar(uneven(u), uneven(state), **options)


def errors_of_differences(covariance):
    variances = np.diagonal(covariance)
    return np.sqrt(np.maximum(variances + variances[:, None] - 2 * np.asarray(covariance), 0))


@on_ranks(shm(2), limit=120)
def test_harmonic_wells_have_their_exact_answers():
    x, state = uneven(X[::8]).astype("float32"), uneven(STATE[::8])
    fit = mpijax.stats.mbar(wells.energies(x), state)
    deviations = abs(fit.free_energies - wells.exact_free_energies())
    assert (deviations <= 3 * np.sqrt(np.diagonal(fit.covariance))).all() and deviations.max() < 0.1
    assert fit.converged and fit.reliable and fit.iterations < 8
    assert fit.counts.tolist() == (wells.COUNTS // 8).tolist() and (fit.ess > fit.counts).all()
    assert_close(np.sum(fit.overlap, 1), np.ones(5))
    assert re.fullmatch(r"f = \[0 ± 0, -0\.5\d ± 0\.0\d, .*\]", repr(fit), re.S)

    def reweighted(fit, u_target):
        total = mpijax.sum(jnp.exp(fit.log_weights(u_target)))
        return total, fit.free_energy(u_target), fit.expectation(x, u_target)

    total, free, mean = jax.jit(reweighted)(pickle.loads(pickle.dumps(fit)), wells.target(x))
    assert_close(total, 1.0)
    for result, exact in (free, np.log(2 / 3) / 2), (mean, 1.2):
        assert abs(result.mean - exact) < 3 * result.error_of_mean < 0.1 and result.reliable
    assert_same_on_all_ranks((fit.free_energies, fit.covariance, free, mean))


def with_walls(u):
    """Makes energies infinite, or huge, in states that the samples were not drawn from."""
    is_far = (u > 2) & (STATE[:, None] != np.arange(5))
    return np.where(is_far, np.where(X[:, None] > 1, np.inf, 1e30), u)


CASES = [(U, STATE, X, TARGET), (with_walls(U), STATE, X, np.where(X > 2, np.inf, TARGET))]


@pytest.fixture(scope="module")
def by_pymbar(tmp_path_factory):
    inputs, outputs = (tmp_path_factory.mktemp("pymbar") / name for name in ("in", "out"))
    inputs.write_bytes(pickle.dumps(CASES))
    script = [sys.executable, Path(__file__).with_name("mbar_by_pymbar.py"), inputs, outputs]
    subprocess.run(script, check=True, timeout=120, env=os.environ | {"PYMBAR_DISABLE_JAX": "1"})
    return pickle.loads(outputs.read_bytes())


@extended
@on_three
def test_results_are_pymbars(by_pymbar):
    for (u, state, values, u_target), expected in zip(CASES, by_pymbar, strict=True):
        fit = fit_of(u, state)
        # A value counts for nothing where the target's energy is infinite.
        values = np.where(u_target == np.inf, np.nan, values)
        found = {
            "free energies": fit.free_energies,
            "errors of differences": errors_of_differences(fit.covariance),
            "overlap": fit.overlap,
            "ess": fit.ess,
            "weights": np.exp(fit.log_weights(uneven(u[:, 3]))),
            "target": fit.free_energy(uneven(u_target))[:2],
            "expectation": fit.expectation(uneven(values), uneven(u_target))[:2],
        }
        assert_close(found, expected | {"weights": uneven(expected["weights"])}, 1e-10)
        assert fit.converged and fit.reliable


@extended
@on_three
def test_offsets_and_the_order_of_the_samples_do_not_matter():
    plain, of_states, of_samples = fit_of(), 1e6 * random((5,), float), 1e6 * random(X.shape, float)
    order = np.random.default_rng(0).permutation(len(X))
    fit = fit_of((U + of_states + of_samples[:, None])[order], STATE[order])
    assert fit.reliable and fit.iterations <= plain.iterations + 1
    assert_close(fit.free_energies - (of_states - of_states[0]), plain.free_energies, 1e-8)
    assert_close(1e4 * fit.covariance, 1e4 * plain.covariance, 1e-8)
    mean = fit.expectation(uneven(X[order]), uneven((TARGET + of_samples + 1e6)[order]))
    assert_close(mean, plain.expectation(uneven(X), uneven(TARGET)), 1e-8)
    # The estimate depends only on the counts. The solver's first guess is then a poor one.
    assert_close(fit_of(U, STATE[order]).free_energies, plain.free_energies, 1e-10)


@extended
@on_three
def test_errors_of_values_scale_with_them():
    fit = fit_of()
    plain = fit.expectation(uneven(X), uneven(TARGET))
    for scale in 1e-200, 1e200:
        found = fit.expectation(uneven(scale * X), uneven(TARGET))
        assert_close(found.error_of_mean / scale, plain.error_of_mean)
    constant = fit.expectation(uneven(0 * X + 3), uneven(TARGET))
    assert_close(constant[:2], (3.0, 0.0))


@extended
@on_three
def test_poor_overlap_is_reported():
    for distance, is_unbounded in (9, False), (60, True):
        centres = np.array([0.5, 0, 1, distance, distance])
        fit = fit_of(wells.energies(wells.draw(centres=centres)[0], centres))
        assert fit.converged and not fit.reliable and repr(fit).endswith("] (unreliable)")
        assert fit.covariance[4, 4] > 1 and np.isinf(fit.covariance[4, 4]) == is_unbounded
        assert fit.covariance[2, 2] < 1e-3 and not fit.free_energy(uneven(TARGET)).reliable

    # A state or a target that no sample is near spoils only its own estimate.
    for far in (X - 9) ** 2, X + np.inf:
        fit = fit_of(np.column_stack([U[:, :3], far, U[:, 4]]))
        assert not fit.reliable and fit.free_energy(uneven(TARGET)).reliable
        assert_close(fit.free_energies[4], fit_of().free_energies[4])
        for result in fit.free_energy(uneven(far)), fit.expectation(uneven(X), uneven(far)):
            assert repr(result).endswith(" (unreliable)")
    assert fit.free_energies[3] == fit.covariance[3, 3] == np.inf


@extended
@on_three
def test_bad_input_on_one_rank_gives_nan_and_a_flag_on_all():
    def with_last(array, value, *column):
        array = array.copy()
        array[-1, *column] = value
        return array

    energies = [(np.nan, 0), (np.nan, 1), (-np.inf, 2), (np.inf, STATE[-1])]
    fits = [fit_of(with_last(U, *each)) for each in energies]
    assert np.isnan(fit_of(U[:0], STATE[:0]).covariance).all()
    for fit in fits + [fit_of(U, with_last(STATE, index)) for index in (-1, 5)]:
        assert not fit.converged and not fit.reliable
        mean = fit.expectation(uneven(X), uneven(TARGET))
        results = fit.free_energies, fit.covariance, fit.overlap, *mean[:2]
        assert all(np.isnan(result).all() for result in results) and not mean.reliable
    fit = fit_of()
    for result in (
        fit.free_energy(uneven(with_last(TARGET, np.nan))),
        fit.free_energy(uneven(with_last(TARGET, -np.inf))),
        fit.expectation(uneven(with_last(X, np.nan)), uneven(TARGET)),
    ):
        assert np.isnan(result.mean) and np.isnan(result.error_of_mean) and not result.reliable


@extended
@on_three
def test_wrong_arguments_are_named():
    fit, mbar, x = fit_of(), mpijax.stats.mbar, uneven(X)
    for message, call in {
        r"u has shape \(21000,\), but must be \(samples, states\)": lambda: mbar(X, STATE),
        r"state has shape \(21000,\), but must be \(5,\).*u_kn.T": lambda: mbar(U.T, STATE),
        r"must be \(2,\) or \(2, 3\)": lambda: mbar(np.ones((2, 3, 5)), STATE[:3]),
        "state must hold integers": lambda: mbar(U, X),
        "u must be real": lambda: mbar(1j * U, STATE),
        r"initial has shape \(4,\)": lambda: mbar(U, STATE, initial=X[:4]),
        "maxiter=0": lambda: mbar(U, STATE, maxiter=0),
        "tol=-1 must not be negative": lambda: mbar(U, STATE, tol=-1),
        "tol must be one real number": lambda: mbar(U, STATE, tol=X),
        "u_target has shape .* use jax.vmap": lambda: fit.log_weights(uneven(U)),
        r"values has shape \(3,\)": lambda: fit.expectation(X[:3], x),
        "values holds random keys": lambda: fit.expectation(jax.random.key(0), x),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
        mpijax.barrier()


def one_process(u, state, values, u_target):
    """Returns estimates in plain JAX, by Newton steps that JAX differentiates one by one."""
    counts = np.bincount(state)
    sampled = np.flatnonzero(counts)

    def log_density(f):
        return logsumexp(jnp.append(0, f) - u[:, sampled], 1, b=counts[sampled])

    def objective(f):
        return log_density(f).sum() - counts[sampled[1:]] @ f

    def newton(f, _):
        return f - jnp.linalg.solve(jax.hessian(objective)(f), jax.grad(objective)(f)), None

    density = log_density(jax.lax.scan(newton, jnp.zeros(len(sampled) - 1), length=8)[0])
    f = -logsumexp(-jnp.column_stack([u, u_target]) - density[:, None], 0)
    return jnp.append(f - f[0], jax.nn.softmax(-u_target - density) @ values)


def on_all_ranks(u, state, values, u_target):
    fit = mpijax.stats.mbar(u, state)
    means = fit.free_energy(u_target).mean, fit.expectation(values, u_target).mean
    return jnp.append(fit.free_energies, jnp.stack(means))


def scaled_problem(estimates, rows):
    """Returns the estimates as a function of a scale for each state's finite energies."""
    u, state, x = (rows(each[::50]) for each in (with_walls(U), STATE, X))
    is_wall = u > 1e20

    def function(scales):
        scaled = scales * np.where(is_wall, 0, u) + np.where(is_wall, u, 0)
        return estimates(scaled, state, scales[0] * x, scales[1] * wells.target(x))

    return function


@extended
@on_three
def test_gradients_are_those_of_one_process():
    ours, theirs = scaled_problem(on_all_ranks, uneven), scaled_problem(one_process, np.asarray)
    scales, mix = np.ones(5), random((7,), float)
    found = jax.jit(mpijax.value_and_grad(lambda s: ours(s) @ mix, replicated=True))(scales)
    assert_close(found, jax.jit(jax.value_and_grad(lambda s: theirs(s) @ mix))(scales), 1e-9)


@slow
@on_three
def test_an_empty_bin_does_not_reach_the_gradients_of_the_other_bins():
    def bin_of(x, edge):
        return wells.target(x) - jnp.log(x > edge)

    def ours(scale):
        x = uneven(X[::50])
        fit = mpijax.stats.mbar(scale * wells.energies(x), uneven(STATE[::50]))

        def estimates(edge):
            return fit.free_energy(bin_of(x, edge)), fit.expectation(x, bin_of(x, edge))

        free, mean = jax.vmap(estimates)(jnp.array([0.0, 1e3]))
        return free.mean[0] + mean.mean[0], (free, mean)

    def theirs(scale):
        return one_process(scale * U[::50], STATE[::50], X[::50], bin_of(X[::50], 0))[-2:].sum()

    slope, (free, mean) = jax.jit(mpijax.grad(ours, replicated=True, has_aux=True))(1.0)
    assert_close(slope, jax.grad(theirs)(1.0), 1e-9)
    assert [each[1] for each in free] == [np.inf, np.inf, 0, False]
    assert np.isnan(mean.mean[1]) and not mean.reliable[1]


@slow
@on_three
def test_methods_can_be_mapped_and_differentiated_in_one_argument():
    """The rank without samples must batch and differentiate the same collectives as the others."""
    x = uneven(X.reshape(21, 1000))
    fit, u_target = mpijax.stats.mbar(wells.energies(x), uneven(STATE[::1000])), wells.target(x)

    def of_target(scale):
        return fit.free_energy(scale * u_target).mean

    def of_values(scale):
        return fit.expectation(scale * (1 + 1j) * u_target, u_target).mean.imag

    mean = fit.expectation(u_target, u_target).mean
    for function in of_target, of_values:
        slopes = jax.jit(jax.vmap(mpijax.grad(function, replicated=True)))(jnp.array([1.0, 2.0]))
        assert_close(slopes[0], mean, 1e-10)


@slow
@on_three
def test_second_derivatives_and_vmap():
    ours, theirs = scaled_problem(on_all_ranks, uneven), scaled_problem(one_process, np.asarray)
    scales = np.array([np.ones(5), np.linspace(0.8, 1.2, 5)])
    found = jax.jit(jax.vmap(jax.hessian(lambda s: ours(mpijax.replicated(s)))))(scales)
    assert_close(found, jax.jit(jax.vmap(jax.hessian(theirs)))(scales), 1e-8)


@slow
@on_three
@pytest.mark.parametrize("layout", [(-1,), (21, 1000)])
def test_derivatives_of_the_errors_are_their_difference_quotients(layout):
    x, state = (uneven(each.reshape(layout)) for each in (X, STATE))

    def errors(scale):
        fit = mpijax.stats.mbar(scale * wells.energies(x), state)
        results = fit.free_energy(wells.target(x)), fit.expectation(x, scale * wells.target(x))
        return jnp.append(fit.covariance, jnp.array([each.error_of_mean for each in results]))

    both = jax.jit(lambda scale: jax.jvp(errors, (scale,), (1.0,)))
    quotient = (both(1 + 1e-6)[0] - both(1 - 1e-6)[0]) / 2e-6
    assert_close(both(1.0)[1], quotient, 1e-9)
    backward = mpijax.grad(lambda scale: errors(scale).sum(), replicated=True)
    assert_close(jax.jit(backward)(1.0), quotient.sum(), 1e-8)


@extended
@on_three
def test_chains_give_the_one_process_answer_on_their_own_communicator():
    """The chains' states change with time, and the last time bin is not full."""
    x, state = (each[:20_996].reshape(-1, 4).T for each in (X, STATE))
    order = np.random.default_rng(0).permutation(x.shape[1])
    x, state = x[:, order], state[:, order]
    # Rank 1 computes the answer alone. Rank 0 has no chains, and shares the work with rank 2.
    with mpijax.world().split(mpijax.rank() % 2) as comm:
        x, state = (each[: 4 * bool(mpijax.rank())] for each in (x, state))
        fit = mpijax.stats.mbar(wells.energies(x), state, comm=comm)
        found = fit.free_energies, 1e4 * fit.covariance, fit.free_energy(wells.energies(x)[..., 3])
        loaded = pickle.loads(pickle.dumps(fit))
        assert_identical(loaded.log_weights(x, comm=comm), fit.log_weights(x))
    assert_close(found, mpijax.bcast(found, root=1), 1e-10)
    assert fit.reliable and fit.counts.sum() == 20_996
    assert_close(found[2][:2], (fit.free_energies[3], np.sqrt(fit.covariance[3, 3])), 1e-10)
    with pytest.raises(ValueError, match="Pass a communicator of the same ranks"):
        loaded.log_weights(x)
    mpijax.barrier()


@slow
@on_three
def test_chains_that_are_stuck_in_parts_of_their_state_are_not_reliable():
    x, state = X.reshape(21, 1000), uneven(STATE[::1000])
    offsets = random((21, 1), float)
    mixed, stuck = (mpijax.stats.mbar(wells.energies(uneven(y)), state) for y in (x, x + offsets))
    assert mixed.reliable and not stuck.reliable
    u_target = wells.target(uneven(x))
    assert mixed.expectation(uneven(x), u_target).reliable
    assert mixed.expectation(uneven(0 * x + 0.1), u_target).reliable
    assert not mixed.expectation(uneven(x + offsets), u_target).reliable


@slow
@on_three
def test_the_solvers_options():
    plain = fit_of()
    warm = fit_of(initial=plain.free_energies)
    lost = fit_of(initial=jnp.array([0, 1e6, -1e6, np.nan, 50]))
    assert warm.iterations == 1 and lost.converged
    assert_close([warm.free_energies, lost.free_energies], [plain.free_energies] * 2, 1e-12)
    loose, stopped = fit_of(tol=0.1), fit_of(maxiter=1)
    assert loose.converged and loose.iterations < plain.iterations
    assert_close(loose.free_energies, plain.free_energies, 0.01)
    assert stopped.iterations == 1 and not stopped.converged and not stopped.reliable
    nothing = mpijax.stats.mbar(U[:0], STATE[:0])
    assert np.isnan(nothing.free_energies).all() and not nothing.converged
    alone = mpijax.stats.mbar(uneven(U[:, 1:2]), uneven(0 * STATE))
    assert alone.free_energies == alone.covariance == 0 and alone.reliable


@slow
@on_three
def test_single_precision_loses_nothing_to_offsets():
    u = (U + np.array([1e6, 1e6, 2e6, 1e6, -1e6])).astype("float32")
    single, double = fit_of(u), fit_of(u.astype("float64"))
    assert single.reliable and single.free_energies.dtype == np.float32
    assert_close(single.free_energies, double.free_energies, 1e-5)
    assert_close(1e4 * single.covariance, 1e4 * double.covariance, 1e-4)


@extended
@on_ranks(shm(2), limit=180)
@pytest.mark.parametrize("layout", [pytest.param((10**6,), marks=slow), (4, 250_000)])
def test_memory_and_messages_do_not_grow_with_the_energies(layout):
    def estimates(u, state):
        fit = mpijax.stats.mbar(u, state)
        return fit.free_energies, fit.covariance, fit.free_energy(u[..., 1])

    u, state = (
        jax.ShapeDtypeStruct((*layout, 300), "float32"),
        jax.ShapeDtypeStruct(layout, "int32"),
    )
    compiled = jax.jit(estimates).lower(u, state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * u.size / 10
    calls = re.findall(r'^.*custom_call_target="mpijax_allreduce.*$', compiled.as_text(), re.M)
    assert (
        len(calls) == 7 + 2 * (len(layout) == 2)
        and sum("while/body" in call for call in calls) == 1
    )
    shapes = re.findall(r"f32\[([\d,]+)\]", "".join(calls))
    sizes = [np.prod([int(length) for length in shape.split(",")]) for shape in shapes]
    assert 300**2 <= max(sizes) <= 300 * 1024
