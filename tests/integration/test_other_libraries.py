"""The manual's examples for other JAX libraries work, and the mistakes it warns of are real."""

from importlib.metadata import version

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.manual import run_section, section_titles
from harness.ranks import assert_close, assert_same_on_all_ranks, everyones, mpijax, own
from packaging.version import Version

pytestmark = pytest.mark.extended

PAGE, PART = "integrations.md", "JAX libraries"
on_two_ranks = on_ranks(shm(2), limit=300)
needs_nnx = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12, 2) and Version(version("flax")) <= Version("0.12.12"),
    reason="this flax.nnx imports a private name that this JAX has removed",
)


def check_gradient(grad, model):
    """Compares two ways to take a gradient over all ranks with the gradient of one process."""
    x = everyones((5, 3))

    def spread(model):
        return mpijax.mean(jax.vmap(mpijax.replicated(model))(own(*x)) ** 2)

    whole = grad(lambda model: jnp.mean(jax.vmap(model)(x.reshape(-1, 3)) ** 2))(model)
    local = grad(lambda model: jnp.mean(jax.vmap(model)(own(*x)) ** 2))(model)
    assert_close(grad(spread)(model), whole)
    assert_close(mpijax.allreduce(local, "mean"), whole)


@needs_nnx
@on_ranks(shm(2))
def test_flax_nnx():
    from flax import nnx

    def make(seed):
        return nnx.Linear(3, 2, rngs=nnx.Rngs(seed))

    model, rngs = make(mpijax.rank()), nnx.Rngs(mpijax.rank())
    for module in (model, rngs):
        nnx.update(module, mpijax.bcast(nnx.state(module)))
    assert_close(nnx.state(model), nnx.state(make(0)))
    assert rngs() == nnx.Rngs(0)()
    check_gradient(nnx.grad, model)


@on_ranks(shm(2))
def test_equinox():
    import equinox as eqx

    def make(seed):
        return eqx.partition(eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed)), eqx.is_array)

    arrays, rest = make(mpijax.rank())
    assert_close(arrays := mpijax.bcast(arrays), make(0)[0])
    check_gradient(eqx.filter_grad, eqx.combine(arrays, rest))


def drifted(page, tree):
    """Returns whether the two ranks hold finite values that differ by more than rounding."""
    leaves = mpijax.allgather(jax.tree.leaves(tree))
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    return not page.close([leaf[0] for leaf in leaves], [leaf[1] for leaf in leaves])


def test_every_section_has_a_test():
    tested = {name for name in globals() if name.endswith("_section")} - {"run_section"}
    assert tested == {f"test_{title.lower()}_section" for title in section_titles(PAGE, PART)}


@on_two_ranks
def test_optax_section():
    page = run_section(PAGE, "Optax")
    assert drifted(page, page.train(jax.grad(page.loss)))
    local, _ = page.optax.clip_by_global_norm(1.0).update(page.y, page.optax.EmptyState())
    assert not page.close(local, page.clipped)


@needs_nnx
@on_two_ranks
def test_flax_section():
    page = run_section(PAGE, "Flax")
    nnx, x = page.nnx, page.x
    without_replicated = nnx.grad(lambda model: mpijax.mean((model(x)[:, 0] - page.y) ** 2))
    assert drifted(page, nnx.jit(without_replicated)(page.model))
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    assert not page.close(norm(x), jax.jit(page.normalise)(x))
    assert drifted(page, norm.mean[...])

    def mask(key):
        return nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=key))(jnp.ones(32))

    assert_same_on_all_ranks(mask(jax.random.key(0)))
    assert drifted(page, mask(mpijax.random.rank_key(jax.random.key(0))))


@on_two_ranks
def test_equinox_section():
    page = run_section(PAGE, "Equinox")
    without_replicated = page.gradient(
        lambda model: mpijax.mean((jax.vmap(model)(page.x) - page.y) ** 2)
    )
    assert drifted(page, without_replicated)


@on_two_ranks
def test_diffrax_section():
    page = run_section(PAGE, "Diffrax")
    # Both ranks stop at max_steps before they finish, so they make the same number of calls.
    controller = page.diffrax.PIDController(rtol=1e-5, atol=1e-6)
    assert drifted(page, page.solve(1.0, controller, max_steps=8, throw=False).ts)


@on_two_ranks
def test_lineax_section():
    page = run_section(PAGE, "Lineax")
    lx, x, b = page.lx, page.x, page.b
    assert page.close(page.slopes(x, b, lx.GMRES(1e-5, 1e-5)), (page.by_x[page.own], page.by_b))
    operator = lx.FunctionLinearOperator(
        lambda v: v + mpijax.allreduce(x.T @ (x @ v)), b, lx.positive_semidefinite_tag
    )
    with pytest.raises(KeyError, match="(?m)^MPI$"):
        lx.linear_solve(operator, b, lx.CG(1e-5, 1e-5))
    expected = np.linalg.solve(np.eye(3) + page.all_x.T @ page.all_x, b)
    assert page.close(lx.linear_solve(operator, b, lx.LU()).value, expected)


@on_two_ranks
def test_optimistix_section():
    page = run_section(PAGE, "Optimistix")
    page.y = page.all_y.reshape(2, 4)[page.rank]  # Unequal parts would be a mismatch.

    def energy(gain):
        return page.energy(gain, page.optx.ImplicitAdjoint())

    value, slope = jax.jit(mpijax.value_and_grad(energy, replicated=True))(0.2)
    assert page.close(value, page.found[0])
    assert np.isfinite(slope) and not page.close(slope, page.found[1])


@on_two_ranks
def test_blackjax_section():
    page = run_section(PAGE, "BlackJAX")
    assert_same_on_all_ranks(page.draws)
    assert len(np.unique(page.draws[:, 0])) > 10

    def without_replicated(w):
        return -(w @ w + mpijax.sum((page.x @ w - page.y) ** 2)) / 2

    assert drifted(
        page, page.sample(page.blackjax.hmc(without_replicated, 0.05, jnp.ones(3), 3), page.key)
    )


@on_two_ranks
def test_numpyro_section():
    page = run_section(PAGE, "NumPyro")
    draws = page.sample(page.model)
    assert_same_on_all_ranks(draws)
    assert len(np.unique(draws[:, 0])) > 5
