"""Weights that are zero, dominant or far apart, and tied draws, all in float32.

The references are exact rational arithmetic, one-process JAX, and ArviZ in float64.
"""

import functools
import itertools
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import fake_gpu, on_ranks, shm
from harness.ranks import assert_close, collectives_in, mpijax, on_first_rank, own, random, uneven

from .test_properties import arviz_on, check

on_two = on_ranks(shm(2), limit=240)
X = np.float32([1, 2, 5, 7, 3, 4, 6, 9])


def half(x):
    return own(x[:4], x[4:])


def streamed(x, w):
    start = mpijax.stats.Moments.of(x[:0])
    return start.update(x[:2], w[:2]).update(x[2:], w[2:]).allreduce()


def mean_of(x, w):
    return (w * x).sum() / w.sum()


def variance_of(x, w, ddof=0):
    squares = (w * (x - mean_of(x, w)) ** 2).sum()
    return squares / (w.sum() - ddof * (w * w).sum() / w.sum())


STATISTICS = {
    "Moments.mean": (lambda x, w: streamed(x, w).mean, mean_of),
    "Moments.variance": (lambda x, w: streamed(x, w).variance, variance_of),
    "average": (lambda x, w: mpijax.average(x, weights=w), mean_of),
    "cov": (lambda x, w: mpijax.cov(x, weights=w), functools.partial(variance_of, ddof=1)),
}


def exact_value_and_grad(function, x, w):
    """Differentiates by a tiny step in rational numbers, which neither round nor overflow."""
    step = Fraction(1, 2**600)
    point = np.array([[Fraction(float(each)) for each in row] for row in (x, w)])
    value, slopes = function(*point), np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        moved = point.copy()
        moved[index] += step
        slopes[index] = (function(*moved) - value) / step
    return float(value), slopes


def weight_cases():
    """Yields samples and weights. Rank 0 has the first four, in two batches of two."""
    w = np.float32([1, 2, 1.5, 0.5, 1, 3, 1, 2])
    for zeros in ([2, 3], [0, 1], [0, 1, 2, 3], [0, 1, 6, 7], [5]):
        for offset in (0, 1000):
            yield X + offset, np.where(np.isin(np.arange(8), zeros), 0, w)
    for scales in ([1e15, 1e15, 1e5, 1e5], [1e5, 1e15, 1e5, 1e5]):
        yield X * np.repeat([1, 1, 1e20, 1e20], 2), w * np.repeat(scales, 2)
    for scales in itertools.product([1e-30, 1, 1e30], repeat=3):
        yield X, w * np.repeat([*scales, scales[-1]], 2)


@pytest.mark.extended
@on_two
@pytest.mark.parametrize("name", STATISTICS)
def test_gradients_by_weights_that_are_zero_or_far_apart(name):
    ours, reference = STATISTICS[name]
    both = jax.jit(mpijax.value_and_grad(ours, (0, 1), replicated=False))
    for x, w in weight_cases():
        x, w = np.float32(x), np.float32(w)
        value, slopes = both(half(x), half(w))
        expected, expected_slopes = exact_value_and_grad(reference, x, w)
        check((x, w), value, expected)
        for found, each in zip(slopes, expected_slopes, strict=True):
            check((x, w), found, half(each), abs(each).max(), 1e-3 if x[0] > 1000 else 1e-5)


@pytest.mark.extended
@on_two
def test_second_derivatives_by_the_weights_of_an_empty_batch():
    x, w = random((8,), "complex64"), np.float32([1, 2, 0, 0, 0, 0, 0, 0])
    direction = random((8,), "complex64", 1), random((8,), seed=2)

    def ours(x, w):
        moments = streamed(x, w)
        return moments.mean.imag + moments.variance

    def theirs(x, w):
        centred = x - mean_of(x, w)
        return mean_of(x, w).imag + mean_of((centred * centred.conj()).real, w)

    def second(gradient, point, direction):
        return jax.jit(functools.partial(jax.jvp, gradient))(point, direction)

    expected = on_first_rank(lambda: second(jax.grad(theirs, (0, 1)), (x, w), direction))
    gradient = mpijax.grad(ours, (0, 1), replicated=False)
    found = second(gradient, *jax.tree.map(half, ((x, w), direction)))
    assert_close(found, jax.tree.map(half, expected), 1e-4)


@pytest.mark.extended
@on_two
def test_a_covariance_with_one_dominant_weight():
    ours, reference = STATISTICS["cov"]
    both = jax.jit(mpijax.value_and_grad(ours, (0, 1), replicated=False))
    for top, scale, place in itertools.product([2, 1e3, 1e7, 1e8, 1e30], [1, 1e-25], [0, 6]):
        w = np.float32([0.4, 0.7, 0.3, 0.9, 0.2, 0.6, 0.1, 0]) * np.float32(scale)
        w[place] = top
        value, (by_x, by_w) = both(half(X), half(w))
        expected, slopes = exact_value_and_grad(reference, X, w)
        check(w, value, expected)
        check(w, by_x, half(slopes[0]), abs(slopes[0]).max())
        check(w, by_w * half(w), half(slopes[1] * w), expected)
    assert np.isnan(both(half(X), half(np.float32(X == 5)))[0])
    assert collectives_in(ours, X, X) == ["allreduce"]


@pytest.mark.extended
@on_ranks(fake_gpu("nccl"), limit=240)
def test_a_dominant_weight_in_the_merges_for_nccl():
    ours, reference = STATISTICS["cov"]
    for top, scale in [(2, 1), (1e8, 1), (1e30, 1e-25)]:
        w = np.float32([top, *(scale / X[1:])])
        check(w, ours(uneven(X), uneven(w)), exact_value_and_grad(reference, X, w)[0])


@pytest.mark.extended
@on_two
def test_importance_gradients_for_a_rare_large_value():
    def theirs(log_w, x):
        p = jax.nn.softmax(log_w)
        return jnp.linalg.norm(p * (x - p @ x))

    def ours(log_w, x):
        return mpijax.stats.importance_stats(log_w, x).error_of_mean

    slopes = jax.jit(mpijax.grad(ours, replicated=False))
    for gap, size in [(0, 1), (23, 1e20), (60, 1e29)]:
        log_w, x = (
            np.float32(X / 8 - np.repeat([0, gap], 4)),
            np.float32(X * np.repeat([1, size], 4)),
        )
        with jax.enable_x64(True):
            expected = np.asarray(jax.jit(jax.grad(theirs))(log_w.astype(float), x.astype(float)))
        check(gap, slopes(half(log_w), half(x)), half(expected), abs(expected).max(), 1e-4)


@pytest.mark.extended
@on_two
def test_psis_of_weights_that_span_more_than_float32():
    found = [scale * random((2000,)) for scale in (1, 30, 100, 300)]
    expected = arviz_on(lambda arviz, x: arviz.psislw(x), found)
    for x, (log_w, k_hat) in zip(found, expected, strict=True):
        result = mpijax.stats.psis(uneven(x), max_tail=135)
        check(x.std(), result[0], uneven(log_w), size=x.std(), tolerance=1e-4)
        check(x.std(), result[1], k_hat, size=1, tolerance=1e-4)


@pytest.mark.extended
@on_two
@pytest.mark.parametrize(
    "name, method", [("ess", "median"), ("ess", "tail"), ("rhat", "rank"), ("mcse", "mean")]
)
def test_diagnostics_of_tied_draws(name, method):
    noise = [random((5, 121), seed=seed) for seed in range(4)]
    found = [np.sign(x + shift) for x in noise for shift in np.float32([0, 0.1, 2.5, -2.5])]
    found.append(np.float32(np.resize([1, 1, -1, -1], (5, 121))))
    expected = arviz_on(lambda arviz, x: getattr(arviz, name)(x, method=method), found)
    options = {} if name == "mcse" else {"method": method}
    ours = functools.partial(getattr(mpijax.stats, name), **options)
    for x, value in zip(found, expected, strict=True):
        check(x.mean(), ours(uneven(x)), np.ravel(value)[0], tolerance=1e-4)
    for constant in np.float32([0.1, 1, -7e20]):
        assert ours(uneven(np.full((5, 121), constant))) == {"ess": 600, "rhat": 1, "mcse": 0}[name]
