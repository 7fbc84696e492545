"""A reduction of a global array gives NumPy's answer for the whole array, however it is sharded."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from harness.jobs import DEVICES, on_ranks, sharded
from harness.launch import run, write_script
from harness.meshes import mesh_of, put, whole
from harness.ranks import assert_close, assert_identical, mpijax, random
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

NUMPY = ["sum", "mean", "var", "std", "prod", "max", "min", "argmax", "argmin"]
SCIPY = ["logsumexp", "softmax", "log_softmax"]
extended = pytest.mark.extended


def ours(x, axis):
    results = {name: getattr(mpijax, name)(x, axis) for name in NUMPY + SCIPY}
    return results | {
        "any": mpijax.any(x > 1, axis),
        "all": mpijax.all(x > -1, axis),
        "logmeanexp": mpijax.logmeanexp(x, axis),
        "average": mpijax.average(x, axis, weights=x**2),
        "quantile": mpijax.stats.quantile(x, np.array([0.3, 1.0]), axis),
    }


def theirs(x, axis, xp=np, special=scipy.special):
    results = {name: getattr(xp, name)(x, axis) for name in NUMPY}
    results |= {name: getattr(special, name)(x, axis=axis) for name in SCIPY}
    return results | {
        "any": xp.any(x > 1, axis),
        "all": xp.all(x > -1, axis),
        "logmeanexp": xp.log(xp.exp(x).mean(axis)),
        "average": xp.average(x, axis, weights=x**2),
        "quantile": xp.quantile(x, np.array([0.3, 1.0]), axis),
    }


@on_ranks(DEVICES, x64=True, limit=120)
@pytest.mark.parametrize(
    ("shape", "explicit", "spec", "axis", "rows"),
    [
        ((4,), False, ("i",), None, 8),
        ((2, 2), True, ("j", "i"), 0, 8),
        pytest.param((4,), False, ("i",), None, 7, marks=extended),  # The mesh does not divide 7.
        pytest.param((2, 2), True, ("j", "i"), None, 8, marks=extended),
        pytest.param((2,), True, (), 0, 8, marks=extended),
        pytest.param((2,), False, (None, "i"), 0, 7, marks=extended),
        pytest.param((1,), False, ("i",), 1, 8, marks=extended),
    ],
)
def test_every_reduction_inside_jit(shape, explicit, spec, axis, rows):
    mesh, x = mesh_of(*shape, explicit=explicit), random((8, 6), "float64")
    found = jax.jit(lambda x: ours(x[:rows], axis))(put(x, mesh, *spec))
    assert_close(found, theirs(x[:rows], axis))
    for name, y in found.items():
        assert y.sharding.mesh == mesh, name
        if "softmax" not in name:
            assert y.sharding.is_fully_replicated, name
        elif rows == 8 and axis != 1:
            assert y.sharding.is_equivalent_to(NamedSharding(mesh, P(*spec)), 2), name


@on_ranks(DEVICES + sharded(2), limit=120)
@pytest.mark.parametrize("explicit", [False, pytest.param(True, marks=extended)])
def test_plain_grad_is_the_true_gradient(explicit):
    def derivatives(reductions):
        def loss(w, x):
            leaves = jax.tree.leaves(reductions(w * x))
            return sum(jnp.sin(y + i).sum() for i, y in enumerate(leaves))

        return jax.jit(jax.grad(loss, (0, 1)))

    mesh, x = mesh_of(explicit=explicit), random((8, 3))
    with jax.set_mesh(mesh if explicit else None):
        found = derivatives(lambda x: ours(x, 0))(0.9, put(x, mesh, "i"))
    assert_close(whole(found), derivatives(lambda x: theirs(x, 0, jnp, jax.nn))(0.9, x), 1e-4)


@on_ranks(DEVICES + sharded(2))
@pytest.mark.parametrize("explicit", [False, True])
def test_eager_calls_keep_nan_and_order_complex_numbers(explicit):
    mesh, z = mesh_of(explicit=explicit), random((8, 4), "complex64")
    x = z.real.copy()
    x[0, 1] = x[-1, 2] = np.nan
    assert_close(mpijax.max(put(z, mesh, "i")), z.max())
    assert_close(mpijax.min(put(x, mesh, "i"), 0, keepdims=True), x.min(0, keepdims=True))
    shares = mpijax.softmax(put(z.imag, mesh, None, "i"), 0)
    assert shares.sharding.spec == P(None, "i")
    assert_close(whole(shares), scipy.special.softmax(z.imag, 0))
    slope = jax.grad(mpijax.logsumexp)
    with jax.set_mesh(mesh if explicit else None):
        assert_close(whole(slope(put(z.imag, mesh, "i"))), scipy.special.softmax(z.imag))
        for linear in (jax.grad(mpijax.sum), jax.jit(jax.vmap(jax.grad(mpijax.sum), 1, 1))):
            assert_close(whole(linear(put(z.imag, mesh, "i"))), np.ones((8, 4)))


@on_ranks(DEVICES)
def test_pytrees_and_replicated_companions():
    mesh, x = mesh_of(2, 2), random((4, 6))
    mask, factors, weights = x[0] > -0.5, random((4, 1), seed=1), abs(x[:, 0])
    tree = {"rows": put(x, mesh, "i"), "both": put(x, mesh, "i", "j"), "host": x[0, :5], "one": 2.0}
    assert_close(
        mpijax.sum(tree), {"rows": x.sum(), "both": x.sum(), "host": x[0, :5].sum(), "one": 2}
    )
    found = mpijax.logsumexp([tree["rows"], tree["both"]], 1, factors, True, True, mask)
    logs, signs = scipy.special.logsumexp(x, 1, factors * mask, True, True)
    assert_close(found, ([logs, logs], [signs, signs]))
    assert_close(mpijax.average(tree["both"], 0, weights=weights), np.average(x, 0, weights))
    assert_close(mpijax.var(tree["both"], [1, 0], ddof=1, where=mask), x.var(ddof=1, where=mask))
    covariances = jax.jit(lambda x: (mpijax.cov(x[:3]), mpijax.cov(x, weights=weights)))
    assert_close(covariances(tree["both"]), (np.cov(x[:3].T), np.cov(x.T, aweights=weights)), 1e-4)


@on_ranks(DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_sums_are_correctly_rounded(dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    x = np.ldexp(rng.normal(size=(8, 60)), rng.integers(-20, 20, (8, 60))).astype(dtype)
    x[:, 20:40] *= info.smallest_subnormal * 2**20
    x[:, :7] = 0
    x[:4, 0] = 1, info.eps / 2, info.max, -info.max  # A tie rounds down to an even number.
    x[:3, 1] = 1, info.eps / 2, info.smallest_subnormal
    x[:2, 2] = -1 - info.eps, -info.eps / 2
    x[:2, 3], x[:2, 4], x[:2, 5] = info.max, (np.inf, -np.inf), (1, -np.inf)
    with jax.enable_x64(dtype == "float64"):
        found = mpijax.sum(put(x, mesh_of(), "i"), 0, exact=True)
        mean = mpijax.mean(put(x[:, 40:], mesh_of(), "i"), exact=True)
        assert_identical(
            (found, mean), (mpijax.sum(x, 0, exact=True), mpijax.mean(x[:, 40:], exact=True))
        )
        slope = jax.grad(lambda x: mpijax.mean(x, exact=True))(put(x[:, 40:], mesh_of(), "i"))
    assert_close(found[:7], np.array([1, 1, -1, np.inf, np.nan, -np.inf, 0]))
    assert np.asarray(found)[7:20].tolist() == [np.array(math.fsum(c), dtype) for c in x.T[7:20]]
    assert_close(slope, np.full((8, 20), 1 / 160))


@on_ranks(DEVICES)
def test_a_mesh_as_comm_where_tracing_cannot_see_it():
    mesh, x = mesh_of(), random((8,))
    split = {"in_shardings": NamedSharding(mesh, P("i"))}
    assert_close(jax.jit(lambda x: mpijax.var(x, comm=mesh), **split)(x), x.var())
    for each in (mesh, mesh_of(2, explicit=True), mesh_of(1)):
        for call in (mpijax.var, jax.jit(mpijax.var, static_argnames="comm")):
            found = call(x, comm=each)
            assert_close(found, x.var())
            assert found.sharding.device_set == set(each.devices.flat)
    assert_close(mpijax.jit(mpijax.var)(put(x, mesh, "i")), x.var())


@on_ranks(DEVICES)
def test_errors_name_global_shapes_and_point_to_shard_map():
    mesh = mesh_of()
    x = put(np.ones((8, 2), "float32"), mesh, "i")
    for call, message in [
        (lambda: mpijax.allreduce(x), "allreduce has no meaning for a global.*jax.shard_map"),
        (lambda: jax.jit(mpijax.bcast)(x), "bcast has no meaning for a global"),
        (lambda: mpijax.scatter(x, comm=mesh), "scatter has no meaning for a global"),
        (lambda: mpijax.sum(x, comm=mpijax.world()), "pass comm=mesh"),
        (lambda: mpijax.grad(mpijax.sum, replicated=True)(x), "plain jax.grad"),
        (lambda: mpijax.sum(x, where=np.ones(3, bool)), r"samples' shape \(8, 2\)"),
        (lambda: mpijax.sum((x, "text")), r"x\[1\] is of type str"),
        (lambda: mpijax.stats.importance_stats(x[..., None]), r"log_w has shape \(8, 2, 1\)"),
        (lambda: mpijax.stats.psis(x.ravel(), max_tail=9, r_eff=0), "r_eff must be positive"),
        (lambda: mpijax.linalg.vdot(x), "'y'"),
    ]:
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
            call()
    assert mpijax.allreduce(jax.device_put(2.0, jax.devices()[1])) == 2


MESH = """
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        mesh = Mesh(jax.devices(), "i")
        x = jax.device_put(np.arange(8.0) * 1j, NamedSharding(mesh, P("i")))
"""


@extended
def test_ranks_with_devices_of_their_own_must_say_which_they_mean(tmp_path):
    source = """
        import pytest
        with pytest.raises(ValueError, match="comm=None is ambiguous.*comm=mesh"):
            mpijax.max(x)
        with pytest.raises(ValueError, match=r"comm=None is ambiguous.*comm=\\('i',\\)"):
            jax.shard_map(mpijax.max, mesh=mesh, out_specs=P(), in_specs=P("i"))(x)
        assert mpijax.max(x * (1 + rank), comm=mesh) == 7j * (1 + rank)
        assert mpijax.stats.Moments.of(x).count == 8 and mpijax.allreduce(1) == 2
    """
    run(2, [write_script(tmp_path, MESH + source)], JAX_NUM_CPU_DEVICES=2).succeeded()


@extended
def test_plain_jax_distributed_with_two_devices_in_each_process(tmp_path):
    source = """
        import socket
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = MPI.COMM_WORLD.bcast("127.0.0.1:%d" % probe.getsockname()[1])
        MPI.COMM_WORLD.Barrier()
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    """
    check = """
        assert mesh.size == 4 and mpijax.max(x) == 7j and mpijax.var(x) == 5.25
        solution, info = mpijax.linalg.cg(lambda v: (1 + x.imag) * v, x.imag)
        assert info.converged and abs(mpijax.max(solution) - 7 / 8) < 1e-4
    """
    run(2, [write_script(tmp_path, source + MESH + check)], JAX_NUM_CPU_DEVICES=2).succeeded()
