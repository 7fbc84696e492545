"""Gradients as mpijax.grad reports them, and the programs in which a rank could be left out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import assert_close, collectives_in, mpijax, own
from jax import lax
from jax.experimental.ode import odeint

on_two = on_ranks(shm(2), x64=True)


def own_gradient(f, x):
    grad = mpijax.grad(f, replicated=False)
    assert_close(jax.jit(grad)(x), eager := grad(x))
    return eager


@on_two
def test_a_shared_parameter():
    x = jnp.array(own([1.0, 2.0], [3.0, 4.0]))

    def loss(theta):
        return mpijax.mean(theta * x)

    assert mpijax.grad(loss, replicated=True)(1.0) == 2.5
    assert mpijax.grad(lambda theta: jnp.mean(theta * x), replicated=True)(1.0) == 2.5
    assert jax.grad(lambda theta: loss(mpijax.replicated(theta)))(1.0) == 2.5
    twice = lambda theta: loss(mpijax.replicated(mpijax.replicated(theta)))  # noqa: E731
    assert jax.jit(mpijax.grad(twice, replicated=True))(1.0) == 2.5
    assert collectives_in(mpijax.replicated, x) == []


@on_two
def test_value_aux_and_several_arguments():
    def loss(params, x):
        return params["w"] * x**2, x

    x = own(1.0, 3.0)
    both = mpijax.value_and_grad(loss, (0, 1), replicated=(True, False), has_aux=True)
    assert both({"w": 2.0}, x) == ((10, x), ({"w": 5}, 2 * x))
    assert mpijax.grad(loss, 1, replicated=False, has_aux=True)({"w": 2.0}, x) == (2 * x, x)
    with pytest.raises(TypeError, match="replicated must be one bool, or one for each of the 2"):
        mpijax.grad(loss, (0, 1), replicated=(True,))


@on_two
def test_nested_sums_drop_no_term():
    x, total = own(1.0, 2.0), mpijax.allreduce
    assert_close(own_gradient(lambda x: total((x / total(x)) ** 2), x), own(-4 / 27, 2 / 27))
    assert_close(own_gradient(lambda x: total(x / total(x)), x), 0.0)
    assert own_gradient(lambda x: jnp.sum(mpijax.allgather(x) ** 2), x) == own(2, 4)


@on_two
def test_operators_that_are_not_linear():
    def slope(op, *values):
        return own_gradient(lambda x: mpijax.allreduce(x, op), own(*values))

    assert slope("max", 1.0, 5.0) == own(0, 1)
    assert slope("min", 1.0, 5.0) == own(1, 0)
    assert slope("max", 5.0, 5.0) == 0.5
    assert slope("prod", 0.0, 5.0) == own(5, 0)
    assert slope("prod", 0.0, 0.0) == 0
    assert slope("logaddexp", -np.inf, -np.inf) == 0
    assert_close(slope("logaddexp", 0.0, np.log(3)), own(0.25, 0.75))


@on_two
def test_bcast_sends_the_gradient_to_the_root():
    assert own_gradient(lambda x: own(1, 3) * mpijax.bcast(x, 1), 1.0) == own(0, 2)


@on_two
@pytest.mark.parametrize("solver", ["cg", "gmres", "bicgstab"])
def test_iterative_solvers(solver):
    diagonals, b = np.array([[1.0, 2.0], [3.0, 6.0]]), jnp.array([4.0, 16.0])

    def solve(d, b):
        operator = lambda v: mpijax.allreduce(d * mpijax.replicated(v))  # noqa: E731
        return mpijax.replicated(
            getattr(jax.scipy.sparse.linalg, solver)(operator, b, tol=1e-12)[0]
        )

    def dense(diagonals, b):
        return jnp.sum(jnp.linalg.solve(jnp.diag(diagonals.sum(0)), b) ** 3)

    def loss(d, b):
        return jnp.sum((solution := solve(d, b)) ** 3), solution

    grad = mpijax.grad(loss, (0, 1), replicated=(False, True), has_aux=True)
    by_d, by_b = jax.grad(dense, (0, 1))(diagonals, b)
    expected = (own(*by_d), by_b), np.array([1.0, 2.0])
    assert_close(jax.jit(grad)(own(*diagonals), b), expected, 1e-9)


@on_two
def test_odeint():
    def final(total, rates):
        decay = lambda y, t, rates: -total(rates) * y  # noqa: E731
        return odeint(decay, jnp.ones(()), jnp.array([0.0, 1.0]), rates)[-1]

    rates = jnp.array([0.25, 0.25])
    gradient = jax.jit(mpijax.grad(lambda r: final(mpijax.allreduce, r), replicated=False))
    assert_close(gradient(own(*rates)), own(*jax.grad(lambda r: final(jnp.sum, r))(rates)), 1e-6)


@on_two
def test_a_rank_that_ignores_a_result_still_takes_part():
    def loss(x):
        def step(carry, _):
            total = mpijax.allreduce(x * carry)
            return carry + 1, own(total, 0.0)

        return lax.scan(step, 1.0, length=3)[1].sum()

    assert own_gradient(loss, 1.0) == 3
    assert own_gradient(lambda x: own(mpijax.allreduce(x), 0.0), 1.0) == 0.5
    assert jax.grad(lambda x: own(mpijax.replicated(x), 0.0))(1.0) == 0.5


@on_two
def test_higher_derivatives_where_one_rank_has_constants():
    """The loss is (x₀ + x₁)³ + x₀⁴, and rank 0's cotangents are all zero."""

    def loss(x):
        total = mpijax.allreduce(x)
        square = mpijax.sendrecv(x**2, dest=own(1, None), source=own(None, 0))
        return own(0.0, total**3 + square**2)

    x = own(1.0, 2.0)
    assert jax.jit(jax.grad(jax.grad(loss)))(x) == own(48, 36)
    assert jax.jit(jax.jacfwd(jax.grad(loss)))(x) == own(48, 36)
    assert jax.jit(jax.vmap(jax.grad(loss)))(jnp.array([x, x])).tolist() == 2 * [own(31, 27)]
    assert jax.jit(jax.grad(lambda x: jax.jvp(loss, (x,), (1.0,))[1]))(x) == own(48, 36)
    assert jax.jit(jax.grad(jax.grad(jax.grad(loss))))(x) == own(48, 24)


@on_ranks(shm(2))
def test_every_mode_finds_the_whole_hessian_of_a_replicated_argument():
    x = jnp.array(own([1.0, 2.0], [3.0, 4.0]))

    def hessians(t):
        slope = mpijax.grad(lambda t: mpijax.mean(x * t**2), replicated=True)
        outer = [jax.jacrev, jax.jacfwd, jax.grad, lambda f: mpijax.grad(f, replicated=True)]
        return [derivative(slope)(t) for derivative in outer]

    assert jax.jit(hessians)(1.0) == [5, 5, 5, 5]
    local = mpijax.grad(lambda x, t: jnp.mean(x * t**2), -1, replicated=True)
    assert jax.jacrev(local, 1)(x, 1.0) == 5
