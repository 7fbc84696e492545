"""Every public function under JAX's strict modes, and with its other tools."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from harness import launch
from harness.catalogue import catalogue
from harness.jobs import on_ranks, shm
from harness.ranks import assert_close, everyones, mpijax, own
from jax.experimental import checkify, serialize_executable

on_two = on_ranks(shm(2), limit=300)


def functions():
    """Each takes ``x`` of shape (2, 2), and does no arithmetic that a strict mode refuses."""
    m, stats, peer = mpijax, mpijax.stats, own(1, 0)
    mask, weights = jnp.array([[True, False], [own(True, False), False]]), jnp.ones(2)
    chains, key = jnp.asarray(own(*everyones((2, 8)))), jax.random.key(0)
    counts, q, halves = jnp.array([1, 1]), jnp.array([0.0, 0.3]), jnp.ones((2, 2), jnp.bfloat16)
    with_arithmetic = {"alltoallv", "sendrecv", "scatterv", "function"}
    operations = {n: entry.call for n, entry in catalogue().items() if n not in with_arithmetic}
    reductions = "sum prod mean var std max min any all logsumexp logmeanexp softmax log_softmax"

    grid = m.Grid(1)

    def series(x):
        return jax.lax.concatenate([x, chains], 1)

    return {
        **operations,
        "alltoallv": lambda x: m.alltoallv(x, counts, capacity=3)[0],
        "sendrecv": lambda x: m.sendrecv(x, dest=peer, source=peer),
        "scatterv": lambda x: m.scatterv(x, (2, 0)),
        "function": lambda x: m.scan(x, jnp.maximum, exclusive=True, identity=weights),
        "half precision": lambda x: (m.mean(halves), m.scan(halves, "mean"), m.var(counts), x)[3],
        "requests": lambda x: m.wait_all([m.isend(x, peer), m.irecv(x, peer), m.iallreduce(x)]),
        "assert_replicated": lambda x: m.assert_replicated(weights),
        "replicated": m.replicated,
        "grad": jax.jit(m.grad(m.var, replicated=False)),
        "keys": lambda x: jax.random.key_data(m.random.rank_key(m.random.shared_key(key))),
        **{f"{n} of all": getattr(m, n) for n in ["argmax", "argmin", "cov"]},
        **{f"masked {n}": lambda x, n=n: getattr(m, n)(x, where=mask) for n in reductions.split()},
        "exact": lambda x: [f(x, where=mask, exact=True) for f in (m.sum, m.mean)],
        "repartition": lambda x: m.repartition(x, (2, 2), (1, 3)),
        "item_keys": lambda x: jax.random.key_data(m.random.item_keys(key, m.partition(3))),
        "norm": m.linalg.norm,
        "cg": lambda x: m.linalg.cg(lambda v: v + v, x)[0],
        "gmres": lambda x: m.linalg.gmres(lambda v: v + v, x, restart=2)[0],
        "lstsq": lambda x: m.linalg.lstsq(x, weights, damping=1),
        "gram": m.linalg.gram,
        "sr": lambda x: m.linalg.sr(x, weights, damping=1, log_weights=weights)[0],
        "overlap": lambda x: m.iallreduce(weights).overlap(jnp.sin, x),
        "exchange": lambda x: grid.exchange(jax.lax.concatenate([x, x], 0)),
        "average": lambda x: m.average(x, 0, weights=weights),
        "weighted cov": lambda x: m.cov(x, weights=weights),
        "quantile": lambda x: stats.quantile(x, q, 0),
        "a median's gradient": jax.jit(jax.grad(lambda x: stats.quantile(x, 0.5))),
        "chain_stats": lambda x: stats.chain_stats(series(x)),
        **{n: lambda x, n=n: getattr(stats, n)(series(x)) for n in ["rhat", "ess", "mcse"]},
        "derived": lambda x: stats.derived(jnp.exp, series(x)),
        "weighted derived": lambda x: stats.derived(jnp.exp, series(x), series(x)),
        "weighted RunningChains": lambda x: (
            stats.RunningChains.of(series(x), series(x), max_lag=2).stats().reliable
        ),
        "importance_stats of chains": lambda x: (
            stats.importance_stats(series(x), series(x)).reliable
        ),
        "RunningChains": lambda x: stats.RunningChains.of(series(x), max_lag=2).stats(),
        "importance_stats": lambda x: stats.importance_stats(weights, x),
        "mbar": lambda x: stats.mbar(x, counts).expectation(x, weights),
        "psis": lambda x: stats.psis(series(x).ravel(), max_tail=9),
        "resample": lambda x: stats.resample(key, weights, x),
        "Population": lambda x: (
            (population := stats.Population.of(x).reweight(x.sum(1))).next_step(x.sum(1)),
            population.replace(x).resample(key).stats(x),
        ),
        "Moments": lambda x: stats.Moments.of(x).update(x, weights).allreduce().variance,
    }


@contextlib.contextmanager
def strict_modes():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        yield


@contextlib.contextmanager
def looking_for_nans():
    with jax.debug_nans(), jax.disable_jit():
        yield


def check_all(run):
    """Compares ``run(function, x)`` with the plain call, for all functions before it complains."""
    x, failures = jnp.asarray(own(*everyones((2, 2)))), {}
    for name, function in functions().items():
        expected = function(x)
        try:
            assert_close(run(function, x), expected)
        except Exception as error:
            failures[name] = repr(error)[:200]
    assert not failures, repr(failures)


@pytest.mark.extended
@on_two
@pytest.mark.parametrize("mode", [strict_modes, looking_for_nans])
def test_values(mode):
    def run(function, x):
        with mode():
            return function(x)

    check_all(run)


@pytest.mark.extended
@on_two
def test_derivatives_can_be_traced_in_strict_modes():
    x, failures = jnp.ones((2, 2)), {}

    def backward(function, x):
        def floats(x):
            return [y for y in jax.tree.leaves(function(x)) if y.dtype == jnp.float32]

        results, transposed = jax.vjp(floats, x)
        return transposed(results)

    for name, function in functions().items():
        try:
            with strict_modes():
                if name != "requests":
                    jax.eval_shape(
                        jax.vmap(lambda x, f=function: backward(f, x)),
                        jax.ShapeDtypeStruct((3, *x.shape), x.dtype),
                    )
        except Exception as error:
            failures[name] = repr(error)[:200]
    assert failures == {}


@pytest.mark.extended
def test_the_users_own_code_is_still_checked(tmp_path):
    source = """
        import pytest
        x, root = jnp.ones(2), jax.jit(jnp.sqrt)
        mpijax.allreduce(x)
        jax.config.update("jax_debug_nans", True)
        root(x), mpijax.bcast(x)
        with pytest.raises(FloatingPointError):
            root(-x)
        with jax.transfer_guard("disallow"):
            jax.jit(mpijax.allreduce)(x)
            with pytest.raises(RuntimeError, match="Disallowed"):
                root(np.ones(2))
    """
    launch.run(None, [launch.write_script(tmp_path, source)]).succeeded()


@pytest.mark.extended
@on_two
def test_checkify():
    def run(function, x):
        error, result = jax.jit(checkify.checkify(function, checkify.all_checks))(x)
        error.throw()
        return result

    check_all(run)


@on_two
def test_a_serialised_executable_runs_more_than_once():
    compiled = jax.jit(mpijax.allreduce).lower(1.0).compile()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    assert [loaded(x) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]
