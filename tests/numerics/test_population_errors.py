"""The error bars of sequential Monte Carlo cover the truth, or the result says that they may not.

The particles are tempered from N(0, 1) to N(shift, 1) by the log likelihood ``shift * x``, so that
log Z is ``shift² / 2``. A move keeps the share ``memory`` of a particle's distance from the mean.
To print the table of docs/smc.md, run this in the folder tests:

    mpiexec -n 2 python -m numerics.test_population_errors
"""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.launch import ROOT
from harness.ranks import mpijax, uneven

pytestmark = pytest.mark.extended
slow = pytest.mark.slow
STAGES = 6


def tempering(particles, method, is_adaptive=False):
    """Returns a function that repeats the run for each of its keys."""
    shape = uneven(np.zeros(particles)).shape

    def run(key, shift, memory, threshold):
        def stage(state, key):
            (population, beta), (resample_key, move_key) = state, jax.random.split(key)
            log_l, step = shift * population.particles, 1 / STAGES
            if is_adaptive:
                step = population.next_step(log_l, ess_fraction=0.7, most=1 - beta)
            population = population.reweight(step * log_l)
            population = population.resample(resample_key, threshold=threshold, method=method)
            mean = shift * (beta + step)
            noise = jax.random.normal(mpijax.random.rank_key(move_key), shape)
            moved = mean + memory * (population.particles - mean) + jnp.sqrt(1 - memory**2) * noise
            return (population.replace(particles=moved), beta + step), None

        keys = jax.random.split(key, STAGES)
        x = jax.random.normal(mpijax.random.rank_key(keys[0]), shape)
        first = mpijax.stats.Population.of(x), jnp.zeros(())
        (population, beta), _ = jax.lax.scan(stage, first, keys[1:])
        x = population.particles
        return population.reweight((1 - beta) * shift * x).stats([x, jnp.exp(1j * x)])

    return jax.jit(jax.vmap(run, (0, None, None, None)))


def repeated(run, repeats, *arguments):
    """Runs in batches of 200, to bound the memory."""
    keys = jax.random.split(jax.random.key(0), (repeats // 200, 200))
    batches = [jax.device_get(run(batch, *arguments)) for batch in keys]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches)


def calibration(case, stats, truths):
    """Returns the coverage of two errors, and the error over the scatter, of each estimate."""
    estimates, errors = [stats.log_z, *stats.mean], [stats.log_z_error, *stats.error_of_mean]
    misses, errors = abs(np.array(estimates) - np.array(truths)[:, None]), np.array(errors)
    coverage = (misses < 2 * errors).mean(1)
    ratio = np.sqrt((errors**2).mean(1)) / np.std(estimates, 1)
    if mpijax.rank() == 0:
        cells = [f"{100 * c:.1f} %, {r:.2f}" for c, r in zip(coverage, ratio, strict=True)]
        effective, reliable = np.median(stats.effective_ancestors), stats.reliable.mean()
        print("|", case, f"| {effective:.0f} | {100 * reliable:.0f} % |", " | ".join(cells), "|")
    return coverage, ratio


def exact(shift):
    return shift**2 / 2, shift, np.exp(1j * shift - 0.5)


def check_calibrated(case, stats, truths):
    coverage, ratio = calibration(case, stats, truths)
    assert (coverage >= 0.92).all() and (ratio <= 1.3).all(), (case, coverage, ratio)
    assert stats.reliable.mean() > 0.95, case


@on_ranks(shm(2), limit=120)
def test_the_errors_of_a_small_population():
    run = tempering(500, "systematic")
    for case in [(3.0, 0.0, 1.0), (1.5, 0.7, 0.8)]:
        check_calibrated(case, repeated(run, 600, *case), exact(case[0]))
    assert not repeated(run, 200, 4.0, 1.0, 1.0).reliable.any()


@slow
@on_ranks(shm(2), limit=300)
@pytest.mark.parametrize("method", ["systematic", "stratified", "multinomial"])
def test_good_and_poor_moves_and_collapsed_genealogies(method):
    run = tempering(1000, method)
    for case in [(3.0, 0.0, 1.0), (1.5, 0.7, 1.0), (1.5, 0.7, 0.8)]:
        check_calibrated((method, case), repeated(run, 1000, *case), exact(case[0]))
    # Without moves, or with moves that cannot follow the target, the errors are far too small.
    for case in [(4.0, 1.0, 1.0), (2.5, 0.9, 1.0)]:
        stats = repeated(run, 400, *case)
        assert calibration((method, case), stats, exact(case[0]))[0].min() < 0.85
        assert stats.reliable.mean() < 0.01, case


@slow
@on_ranks(shm(2), limit=300)
def test_nearly_equal_weights_no_resampling_and_adaptive_steps():
    run = tempering(1000, "multinomial")
    for case in [(0.1, 0.0, 1.0), (1.0, 0.7, 0.0)]:
        check_calibrated(("multinomial", case), repeated(run, 1000, *case), exact(case[0]))
    stats = repeated(tempering(1000, "systematic", is_adaptive=True), 1000, 3.0, 0.3, 0.6)
    check_calibrated("adaptive", stats, exact(3.0))


@slow
@on_ranks(shm(2), limit=600)
def test_the_example_with_one_metropolis_step_a_stage():
    example = runpy.run_path(str(ROOT / "examples/smc_tempering.py"))
    move, log_likelihood, data = (example[name] for name in ("move", "log_likelihood", "DATA"))
    move.__globals__["MOVES"] = 1
    betas = np.linspace(0, 1, 21) ** 3

    def run(key):
        def stage(population, inputs):
            step, beta, (resample_key, move_key) = *inputs[:2], jax.random.split(inputs[2])
            population = population.reweight(step * log_likelihood(population.particles))
            population = population.resample(resample_key)
            moved = move(population.particles, beta, mpijax.random.rank_key(move_key))
            return population.replace(particles=moved), None

        keys = jax.random.split(key, 21)
        first = mpijax.stats.Population.of(
            jax.random.normal(mpijax.random.rank_key(keys[0]), (4000, 4))
        )
        last, _ = jax.lax.scan(stage, first, (np.diff(betas), betas[1:], keys[1:]))
        x = last.particles
        return last.stats([x @ data > 0, jnp.exp(1j * x[:, 0])])

    variance = 1 / (1 + example["NOISE"] ** -2)
    phase = np.cos(data[0] * (1 - variance)) * np.exp(-variance / 2)
    stats = repeated(jax.jit(jax.vmap(run)), 400)
    check_calibrated("example", stats, (example["EXACT"], 0.5, phase))


if __name__ == "__main__":
    for name in ("systematic", "stratified", "multinomial"):
        test_good_and_poor_moves_and_collapsed_genealogies(name)
    test_nearly_equal_weights_no_resampling_and_adaptive_steps()
    test_the_example_with_one_metropolis_step_a_stage()
