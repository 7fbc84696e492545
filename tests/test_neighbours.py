"""The state of Flax NNX and Equinox models passes through mpijax as it is."""

import jax
import jax.numpy as jnp
from harness.jobs import on_ranks, shm
from harness.ranks import assert_close, everyones, mpijax, own


def check_gradient(grad, model):
    x = everyones((5, 3))

    def spread(model):
        return mpijax.mean(jax.vmap(mpijax.replicated(model))(own(*x)) ** 2)

    whole = grad(lambda model: jnp.mean(jax.vmap(model)(x.reshape(-1, 3)) ** 2))(model)
    local = grad(lambda model: jnp.mean(jax.vmap(model)(own(*x)) ** 2))(model)
    assert_close(grad(spread)(model), whole)
    assert_close(mpijax.allreduce(local, "mean"), whole)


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
