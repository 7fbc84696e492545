"""Every reduction and statistic in float32, against NumPy, SciPy and ArviZ in float64.

All ranks draw the same seeded cases. Compiling is what takes the time, so each function meets many
values in a few layouts. Errors are relative to the size of the result, never to 1.
"""

import functools
import itertools
import logging
import warnings

import numpy as np
import pytest
import scipy.special
from harness.jobs import on_ranks, shm
from harness.ranks import assert_same_on_all_ranks, mpijax, on_first_rank, uneven

on_three = on_ranks(shm(3), limit=180)  # one has no samples, and the others unequal shares
SCALES = [1e-30, 1e-20, 1e-10, 1, 1e10, 1e20, 1e30]
KINDS = ["plain", "offset", "ties", "mixed", "inf", "-inf", "both", "nan"]
FLOAT32 = np.finfo(np.float32)


def draw(rng, shape, scale, kind):
    x = rng.normal(size=shape)
    if kind == "offset":
        x += 100
    elif kind == "ties":
        x = np.round(x)
    elif kind == "mixed":  # each row has its own scale
        x *= rng.choice(SCALES, (shape[0], *[1] * (len(shape) - 1))) / scale
    specials = {"inf": [np.inf], "-inf": [-np.inf], "both": [np.inf, -np.inf], "nan": [np.nan]}
    for special in specials.get(kind, []):
        x.flat[rng.integers(x.size, size=2)] = special
    return (x * scale).astype(np.float32)


def cases(shape, kinds=KINDS, scales=SCALES):
    for seed, (scale, kind) in enumerate(itertools.product(scales, kinds)):
        rng = np.random.default_rng(seed)
        yield f"{kind} at {scale:g}", rng, draw(rng, shape, scale, kind)


def draw_weights(rng, shape):
    weights = abs(draw(rng, shape, rng.choice(SCALES), rng.choice(["plain", "ties", "mixed"])))
    weights.flat[-1] = weights.max() or 1  # NumPy refuses weights that are all zero
    return weights


def exactly(function, *args, **options):
    def wide(x):
        return x.astype(float) if getattr(x, "dtype", None) == np.float32 else x

    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return function(*map(wide, args), **{name: wide(x) for name, x in options.items()})


def check(case, actual, expected, size=0, tolerance=1e-5):
    """``size`` is that of the terms, for a result in which they may cancel."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape, case
    with np.errstate(all="ignore"):
        rounded = expected.astype(np.float32)
        size = np.maximum(abs(expected), np.nan_to_num(size, nan=0, posinf=0))
        near = abs(actual - expected) <= tolerance * size + FLOAT32.tiny
    same = (actual == rounded) | (np.isnan(actual) & np.isnan(expected))
    assert np.all(same | (near & np.isfinite(expected))), (case, actual, expected)


def own_rows(x, rows):
    """A mask or weights may broadcast along the ranks' axis."""
    return uneven(x) if x.ndim == 3 and len(x) == rows else x


SHAPE = (7, 3, 4)
# Each function takes the next of these, so that they meet all between them.
AXES = [(2, 0), None, (-2, 0), 0, (1, -1, 0)]
MASKS = [SHAPE, (7, 1, 4), (4,), (), (3, 1)]
PLAIN = ["sum", "mean", "var", "std", "prod", "max", "min", "any", "all"]


@on_three
@pytest.mark.parametrize("name", PLAIN)
def test_reductions(name):
    i = PLAIN.index(name)
    for axis, mask in [
        (AXES[i % 5], MASKS[i % 4]),
        (AXES[(i + 2) % 5], MASKS[4] if i == 0 else None),
    ]:
        # A product of several float32 leaves the range on its way, in NumPy too.
        data = cases(SHAPE, KINDS[:1] + KINDS[4:], [0.5, 2]) if name == "prod" else cases(SHAPE)
        for case, rng, x in data:
            ours = {"ddof": rng.choice([0, 1, 0.5])} if name in ("var", "std") else {}
            theirs = {"max": {"initial": -np.inf}, "min": {"initial": np.inf}}.get(name, dict(ours))
            if mask is not None:
                theirs["where"] = np.asarray(rng.random(mask) < 0.7)
                ours["where"] = own_rows(theirs["where"], 7)
            result = getattr(mpijax, name)(uneven(x), axis, **ours)
            oracle = functools.partial(exactly, getattr(np, name), axis=axis, **theirs)
            check(case, result, oracle(x), oracle(abs(x)) if name in ("sum", "mean") else 0)
        assert_same_on_all_ranks(result)


@on_three
def test_indices():
    for case, _, x in cases(SHAPE):
        check(case, mpijax.argmax(uneven(x)), x.argmax(), tolerance=0)
        check(case, mpijax.argmin(uneven(x), 0), x.argmin(0), tolerance=0)


@on_three
@pytest.mark.parametrize("axis, shape", [((2, 0), (4, 7)), (0, (7,)), ((1, 0), SHAPE)])
def test_average(axis, shape):
    rows = shape.index(7)
    for case, rng, x in cases(SHAPE):
        w = draw_weights(rng, shape)
        mine = np.moveaxis(uneven(np.moveaxis(w, rows, 0)), 0, rows)
        oracle = functools.partial(exactly, np.average, axis=axis, weights=w)
        check(case, mpijax.average(uneven(x), axis, weights=mine), oracle(x), oracle(abs(x)))


def covariance(x, weights, ddof):
    """np.cov, and the size of its terms."""
    matrix = np.cov(x.T, aweights=weights, ddof=ddof)
    return matrix, np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))


@on_three
@pytest.mark.parametrize("weighted", [False, True])
def test_cov(weighted):
    for case, rng, x in cases((30, 3)):
        w, ddof = draw_weights(rng, (30,)) if weighted else None, rng.integers(2)
        if case == "plain at 1":
            x *= np.float32([1, 1e25, 1e-5])  # each variable has its own scale
        result = mpijax.cov(uneven(x), weights=uneven(w) if weighted else None, ddof=ddof)
        check(case, result, *exactly(covariance, x, w, ddof))


@on_three
def test_moments():
    Moments = mpijax.stats.Moments
    for case, rng, x in cases((18, 2)):
        w = draw_weights(rng, (18,))
        parts = [Moments.of(uneven(x[i::3]), uneven(w[i::3])) for i in range(3)]
        moments = functools.reduce(Moments.merge, parts).allreduce()
        average = functools.partial(exactly, np.average, axis=0, weights=w)
        check(case, moments.mean, average(x), average(abs(x)))
        check(case, moments.variance, average(exactly(lambda x: (x - average(x)) ** 2, x)))  # noqa: B023


def in_log_space(name, x, axis, where):
    x = np.where(where, x, -np.inf)
    if name == "logmeanexp":
        count = np.sum(np.broadcast_to(where, x.shape), axis)
        return scipy.special.logsumexp(x, axis) - np.log(count)
    result = getattr(scipy.special, name)(x, axis=axis)
    return np.where(where, result, {"softmax": 0, "log_softmax": -np.inf}[name])


@on_three
@pytest.mark.parametrize("name", ["logmeanexp", "softmax", "log_softmax"])
def test_log_space(name):
    axis, mask = {"logmeanexp": ((2, 0), (3, 4)), "softmax": (0, SHAPE)}.get(
        name, ((1, 0), (7, 1, 1))
    )
    for case, rng, x in cases(SHAPE):
        where = rng.random(mask) < 0.8
        expected = exactly(in_log_space, name, x, axis, where)
        result = getattr(mpijax, name)(uneven(x), axis, where=own_rows(where, 7))
        expected = expected if name == "logmeanexp" else uneven(expected)
        check(case, result, expected, size=name != "softmax")


@on_three
def test_logsumexp():
    def expected(a, b):  # beside an infinity, SciPy lets a zero factor make NaN
        return scipy.special.logsumexp(np.where(b == 0, -np.inf, a + np.log(b)), (2, 0))

    for case, rng, x in cases(SHAPE, scales=[*SCALES, 30, 50, 100]):
        b = draw_weights(rng, SHAPE)
        result = mpijax.logsumexp(uneven(x), (2, 0), uneven(b))
        check(case, result, exactly(expected, x, b), size=10)


def quantiles(x, q):
    """np.quantile, which makes NaN beside an infinity where the limit is infinite."""
    low, high = (np.quantile(x, q, (2, 0), method=side) for side in ("lower", "higher"))
    limit = np.where(low == high, low, low + high)
    result = np.where(
        np.isinf(low) | np.isinf(high) | (low == high), limit, np.quantile(x, q, (2, 0))
    )
    return result, np.maximum(abs(low), abs(high))


@on_three
def test_quantile():
    for case, rng, x in cases(SHAPE):
        q = np.float32([0, 1, *rng.integers(64, size=4) / 64])
        check(case, mpijax.stats.quantile(uneven(x), q, (2, 0)), *exactly(quantiles, x, q))


def importance(log_w, values):
    w = np.exp(log_w - log_w.max())
    p = w / w.sum()
    mean = p @ values
    log_z, error = log_w.max() + np.log(w.mean()), w.std() / w.mean() / np.sqrt(len(w))
    fields = log_z, error, 1 / (p @ p), mean, np.sqrt(p**2 @ (values - mean) ** 2)
    return zip(fields, (1, 0, 0, p @ abs(values), 0), strict=True)


@on_three
def test_importance_stats():
    for case, rng, x in cases((30, 2)):
        log_w = (rng.normal(size=30) + np.log(rng.choice(SCALES))).astype(np.float32)
        if case == "ties at 1":  # a rare event: only samples with tiny weights have a value
            x, log_w = abs(x) * (np.arange(30) % 2)[:, None], log_w - 60 * (np.arange(30) % 2)
            x, log_w = x.astype(np.float32), log_w.astype(np.float32)
        where = rng.random(30) < 0.8
        stats = mpijax.stats.importance_stats(uneven(log_w), uneven(x), where=uneven(where))
        expected = exactly(lambda *data: list(importance(*data)), log_w[where], x[where])
        for field, each in zip(stats, expected, strict=True):
            check(case, field, *each)


def arviz_on(compute, inputs):
    def run():
        with warnings.catch_warnings(action="ignore"):
            import arviz
        assert arviz.__version__.startswith("0.23")
        logging.disable(logging.WARNING)
        try:
            return [exactly(functools.partial(compute, arviz), x) for x in inputs]
        finally:
            logging.disable(logging.NOTSET)

    return on_first_rank(run)


def chain_cases(kinds=KINDS):
    found = {case: x for case, _, x in cases((4, 51), kinds)}
    stuck = np.random.default_rng(0).normal(size=(4, 51)) + 10 * np.arange(4)[:, None]
    found |= {f"never mix at {scale:g}": (stuck * scale).astype(np.float32) for scale in SCALES}
    for count, infinity in itertools.product((10, 11, 12, 30), (np.inf, -np.inf)):
        x = np.random.default_rng(count).normal(size=(4, 51)).astype(np.float32)
        x.flat[20 : 20 + count] = infinity  # the 5 % quantile lies between draws 11 and 12
        found[f"{count} times {infinity}"] = x
    return found


@on_three
def test_chain_stats():
    def expected(arviz, x):
        # ArviZ takes samples within 1e-15 of each other for constant, so it gets them near 1.
        unit = 2.0 ** np.frexp(abs(x).max())[1]
        ess, r_hat = arviz.ess(x / unit, method="mean"), arviz.rhat(x / unit, method="split")
        error = np.ravel(arviz.mcse(x / unit))[0] * unit
        return x.mean(), x.var(), error, x.size / ess, ess, r_hat

    found = chain_cases()
    for (case, x), fields in zip(found.items(), arviz_on(expected, found.values()), strict=True):
        stats = mpijax.stats.chain_stats(uneven(x))
        check(case, stats.mean, fields[0], exactly(np.mean, abs(x)))
        check(case, stats[1:6], fields[1:], tolerance=1e-4)
    assert_same_on_all_ranks(stats)


@pytest.mark.extended
@on_three
@pytest.mark.parametrize("name, method", [("rhat", "rank"), ("ess", "bulk"), ("ess", "tail")])
def test_diagnostics(name, method):
    found = chain_cases()
    expected = arviz_on(lambda az, x: getattr(az, name)(x, method=method), found.values())
    for (case, x), value in zip(found.items(), expected, strict=True):
        check(case, getattr(mpijax.stats, name)(uneven(x), method), value, tolerance=1e-4)


@on_three
def test_psis():
    found = {case: x for case, _, x in cases((200,), ["plain", "offset", "-inf"], [0.1, 1, 3])}
    expected = arviz_on(lambda arviz, x: arviz.psislw(x), found.values())
    for (case, x), (log_w, k_hat) in zip(found.items(), expected, strict=True):
        result = mpijax.stats.psis(uneven(x), max_tail=40)
        check(case, result[0], uneven(log_w), size=1)
        check(case, result[1], k_hat, size=1, tolerance=1e-4)
