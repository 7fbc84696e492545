"""With NCCL, calls stay on the stream. XLA's merges really run, here on the CPU back end."""

import contextlib
import runpy

import doubles
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from harness.jobs import fake_gpu, on_ranks
from harness.launch import ROOT
from harness.ranks import (
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    everyones,
    mpijax,
    own,
    random,
    uneven,
)

pytestmark = pytest.mark.extended

NCCL = fake_gpu("nccl")


@contextlib.contextmanager
def on_the_stream(checked_bytes=0):
    """Only the words of a count or an argument that is checked go to the host, unawaited."""
    counters = doubles.knob("waits"), doubles.knob("bytes to the host")
    mpijax.synchronize()
    before = np.array([counter.value for counter in counters])
    yield
    mpijax.synchronize()
    assert ([counter.value for counter in counters] - before).tolist() == [0, checked_bytes]


def natively(function, *args):
    """By the host's kernels."""
    mpijax.config.gpu_transport = "staged"
    try:
        return jax.block_until_ready(jax.jit(function)(*args))
    finally:
        mpijax.config.gpu_transport = "nccl"


@on_ranks(NCCL, limit=240)
def test_statistics_at_any_scale_with_an_empty_rank():
    scales = np.float32([1, 1e-18, 1e18])
    x, z = random((9, 8, 3)) * scales, random((9, 2), "complex64")
    x[4:] += 3 * scales
    log_w = 50 * random((9,), seed=1)

    def statistics(x, z, log_w):
        m = mpijax
        plain = m.mean(x, (0, 1)), m.var(x, (0, 1)), m.max(z), m.min(x), m.logsumexp(z), m.argmax(x)
        return plain, m.stats.chain_stats(x), m.stats.importance_stats(log_w, z), m.cov(z)

    mine = [*map(uneven, (x, z, log_w))]
    with on_the_stream(checked_bytes=64):  # two counts, and ddof twice
        found = jax.jit(statistics)(*mine)
    assert_same_on_all_ranks(found)
    wide = x.astype(float)
    numpys = (
        wide.mean((0, 1)),
        wide.var((0, 1)),
        z.max(),
        x.min(),
        scipy.special.logsumexp(z),
        x.argmax(),
    )
    for ours, theirs in [(found[0], numpys), (found, natively(statistics, *mine))]:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 2e-5), ours, theirs)


@on_ranks(NCCL, x64=True, limit=240)
def test_edge_values_merge_as_on_the_host():
    specials = np.array([0.0, -0.0, 1, -1e300, 1e-300, np.inf, -np.inf, np.nan])
    x = specials[np.random.default_rng(0).integers(0, 8, (3, 300))][mpijax.rank()]
    z = jax.lax.complex(x, x[::-1])

    def merged(x, z):
        exact = [mpijax.allreduce((x, z), op) for op in ("max", "min")]
        return exact, mpijax.logsumexp(x, ()), mpijax.std(x, ()), mpijax.mean(x, ())

    found, expected = jax.jit(merged)(x, z), natively(merged, x, z)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-14), found, expected)
    for ours, theirs in zip(found[0], expected[0], strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert_identical(a[~np.isnan(b)], b[~np.isnan(b)])


@on_ranks(NCCL)
def test_half_precision_gradients_and_large_operands():
    x, w = everyones((4,)), jnp.ones(4)
    with on_the_stream():
        assert_identical(mpijax.allreduce(jnp.bfloat16(own(256, 1, 1))), jnp.bfloat16(258))
        assert_close(mpijax.grad(lambda w: w @ own(*x), replicated=True)(w), x.mean(0))
    for length, bound in [(3 * 2**20, 1.5), (3 * 2**20 + 1, 2.5)]:  # the second is padded
        large = jax.ShapeDtypeStruct((length,), jnp.float32)
        program = jax.jit(lambda x: mpijax.allreduce(x, "max")).lower(large).compile()
        assert program.memory_analysis().temp_size_in_bytes < bound * 4 * length


@on_ranks(NCCL)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_by_other_collectives(dtype):
    x = jnp.full(3, own(256, 1, 1), dtype)

    def calls(x):
        sums = [f(x, op) for f in (mpijax.reduce, mpijax.reduce_scatter) for op in ("sum", "mean")]
        return sums, [
            jax.vjp(f, x[0])[1](y) for f, y in [(mpijax.allgather, x), (mpijax.bcast, x[0])]
        ]

    with on_the_stream():
        sums, slopes = jax.jit(calls)(x)
    at_root = own(1, 0, 0)
    for found, value in zip(
        jax.tree.leaves((sums, slopes)),
        [258 * at_root, 86 * at_root, 258, 86, 258, 258 * at_root],
        strict=True,
    ):
        assert_identical(found, jnp.full(found.shape, value, dtype))


@on_ranks(NCCL)
def test_dtypes_that_travel_alike_are_still_a_mismatch():
    with pytest.raises(RuntimeError, match="(?s)mismatch.*sum of bfloat16.*sum of float16"):
        mpijax.allreduce(jnp.ones(2, own(jnp.bfloat16, jnp.float16, jnp.float16)))
    mpijax.recover()


@on_ranks(NCCL, x64=True)
def test_least_squares_by_the_dual_form():
    a, b = random((7, 20), "float64"), random((7,), "float64")
    solve = jax.jit(lambda a, b: mpijax.linalg.lstsq(a, b, damping=0.1, method="dual"))
    with on_the_stream(checked_bytes=16):  # the damping
        x = solve(uneven(a), uneven(b))
    assert_close(x, a.T @ np.linalg.solve(a @ a.T + 0.1 * np.eye(7), b), 1e-10)


@on_ranks(NCCL)
def test_a_check_on_the_stream_raises_when_python_waits():
    with pytest.raises(RuntimeError, match="var at test_gpu_stream.*different values of ddof"):
        mpijax.var(jnp.ones(3), ddof=own(0, 0, 1))
    assert mpijax.allreduce(1) == 3
    for raises in (mpijax.synchronize, lambda: mpijax.allreduce(1)):
        jax.jit(lambda x: mpijax.var(x, ddof=own(0, 0, 1)))(jnp.ones(3))
        assert [jax.jit(mpijax.allreduce)(1) for _ in range(2)] == [3, 3]  # these only log it
        with pytest.raises(RuntimeError, match="different values of ddof"):
            raises()
        assert mpijax.allreduce(1) == 3


@on_ranks(NCCL)
@pytest.mark.parametrize("shape, periodic", [((3, 1), (False, True)), ((1, 3), True)])
def test_an_exchange_and_its_adjoint(shape, periodic):
    with mpijax.Grid(shape, periodic=periodic) as grid:

        def both(x):
            y, pull_back = jax.vjp(lambda x: grid.exchange(x, (1, 2)), x)
            return y, pull_back(x)

        block = np.zeros((7, 8))[grid.slices((7, 8))]
        x = random((len(block) + 2, block.shape[1] + 4, 2), seed=mpijax.rank())
        with on_the_stream():
            found = jax.jit(both)(x)
        assert_close(found, natively(both, x))


@on_ranks(NCCL)
def test_known_peers_are_not_read_from_the_device():
    ring = {"dest": (mpijax.rank() + 1) % 3, "source": (mpijax.rank() - 1) % 3}
    copied = doubles.knob("bytes to the host")
    before, x = copied.value, jnp.full(5, own(1.0, 2.0, 3.0))
    slope = jax.jit(jax.grad(lambda y: mpijax.sendrecv(y, **ring, tag=4) @ x))(x)
    assert_close(slope, np.full(5, own(2, 3, 1)))
    assert copied.value - before == 2 * x.nbytes


@on_ranks(NCCL, x64=True, limit=240)
def test_a_vmc_step_never_waits_for_the_stream():
    vmc = runpy.run_path(str(ROOT / "examples/vmc_ising.py"))
    state = 0.02 * random((110,), "complex128"), np.ones((vmc["CHAINS"], 10)), jax.random.key(0)
    with on_the_stream(checked_bytes=48):  # the counts in chain_stats and in sr, and the damping
        params, _, energy = vmc["step"](*state, "sr", 4)
    assert_same_on_all_ranks((params, energy))
    assert_close(params, natively(lambda: vmc["step"](*state, "sr", 4)[0]), 1e-10)
