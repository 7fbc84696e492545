"""Every blocking operation under every transformation, against one-process JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.catalogue import catalogue
from harness.jobs import fake_gpu, mpi, on_ranks, shm
from harness.ranks import assert_close, collectives_in, everyones, mpijax, on_first_rank, own
from jax import lax


def ours(x):
    return {name: entry.call(x) for name, entry in catalogue().items()}


@jax.jit
def model(xs):
    return [{name: e.model(xs, r) for name, e in catalogue().items()} for r in range(len(xs))]


def inputs(seed=0, dtype="float64"):
    return everyones((mpijax.size(), 2), dtype, seed)


def stacked(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def loss_of(f):
    """Gives each result its own weight, so that errors cannot cancel."""

    def loss(x):
        ranks = y if isinstance(y := f(x), list) else [y]
        weighed = [
            (1 + k / 7) * leaf.ravel() for y in ranks for k, leaf in enumerate(jax.tree.leaves(y))
        ]
        return jnp.sin(jnp.concatenate(weighed)).sum()

    return loss


@functools.cache
def model_derivatives():
    """This rank's gradient, and product of the Hessian with a vector."""
    both = jax.jit(lambda xs, vs: jax.jvp(jax.grad(loss_of(model)), (xs,), (vs,)))
    return [own(*each) for each in on_first_rank(lambda: both(inputs(), inputs(1)))]


def eager():
    return ours(own(*inputs())), own(*model(inputs()))


def jit():
    return jax.jit(ours)(own(*inputs())), own(*model(inputs()))


def vmap():
    """Each rank batches along another axis."""
    axis = mpijax.rank() % 3
    lanes = np.stack([own(*inputs(seed)) for seed in (0, 1)], axis)
    batched = jax.jit(jax.vmap(ours, axis))
    assert collectives_in(batched, lanes) == collectives_in(ours, own(*inputs()))
    return batched(lanes), stacked(*(own(*model(inputs(seed))) for seed in (0, 1)))


def jvp():
    def pushed(f):
        return jax.jit(lambda x, v: jax.jvp(f, (x,), (v,))[1])

    return pushed(ours)(own(*inputs()), own(*inputs(1))), own(*pushed(model)(inputs(), inputs(1)))


def vjp():
    return jax.jit(jax.grad(loss_of(ours)))(own(*inputs())), model_derivatives()[0]


def second_order():
    """Reverse over reverse, which transposes the transposes."""
    slope = lambda x: jnp.vdot(jax.grad(loss_of(ours))(x), own(*inputs(1)))  # noqa: E731
    return jax.jit(jax.grad(slope))(own(*inputs())), model_derivatives()[1]


def scan():
    """Differentiated, with operands that are the same in both rounds."""

    def twice(x):
        return lax.scan(lambda total, _: (total + loss_of(ours)(x), None), 0.0, length=2)[0]

    return jax.jit(jax.grad(twice))(own(*inputs())), 2 * model_derivatives()[0]


def while_body():
    def run(x):
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(ours, x))
        return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, ours(c[0] * x)), (0, empty))[
            1
        ]

    return jax.jit(run)(own(*inputs())), own(*model(2 * inputs()))


def while_predicate():
    """Counts until every result on every rank is the model's for three times the input."""

    def unfinished(count):
        pairs = jax.tree.map(jnp.isclose, ours(count * own(*inputs())), own(*model(3 * inputs())))
        reached = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(pairs)]).all()
        return (count < 9) & ~mpijax.allreduce(reached, "land")

    return jax.jit(lambda: lax.while_loop(unfinished, lambda count: count + 1, 0))(), 3


def cond():
    """The branch that is not taken would be a mismatch, since only rank 0 has it."""

    def other(x):
        if mpijax.rank() == 0:
            mpijax.barrier()
        return x.sum()

    choose = jax.grad(lambda x, take: lax.cond(take, loss_of(ours), other, x))
    return jax.jit(choose)(own(*inputs()), True), model_derivatives()[0]


def checkpoint():
    return jax.jit(jax.grad(jax.checkpoint(loss_of(ours))))(own(*inputs())), model_derivatives()[0]


def custom_vjp():
    loss = jax.custom_vjp(loss_of(ours))
    loss.defvjp(
        lambda x: (mpijax.allreduce(x).sum(), x), lambda x, g: (g * jax.grad(loss_of(ours))(x),)
    )
    return jax.jit(jax.grad(loss))(own(*inputs())), model_derivatives()[0]


TRANSFORMS = [
    eager,
    jit,
    vmap,
    jvp,
    vjp,
    second_order,
    scan,
    while_body,
    while_predicate,
    cond,
    checkpoint,
    custom_vjp,
]


@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_matrix(transform):
    assert_close(*transform(), 1e-10)


@pytest.mark.extended
@on_ranks(shm(1, 2, 4), x64=True)
def test_values_and_gradients_on_other_numbers_of_ranks():
    """The other transformations make the same custom calls as these."""
    assert_close(*jit(), 1e-10)
    assert_close(*vjp(), 1e-10)


@pytest.mark.extended
@on_ranks(fake_gpu("staged", "nccl", "mpi"), x64=True)
@pytest.mark.parametrize("transform", [vmap, vjp])
def test_matrix_on_the_cuda_handlers(transform):
    """The other transformations make the same custom calls as these."""
    assert_close(*transform(), 1e-10)


@on_ranks(shm(3) + mpi(2), x64=True)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_each_transpose_is_the_adjoint(dtype):
    """<Ax, y> = <x, Aᵀy>, summed over the ranks."""

    @jax.jit
    def products(x, seeds):
        left, right = {}, {}
        for name, entry in catalogue().items():
            if entry.linear:
                image = entry.call(x)
                y = seeds[: image.size].reshape(image.shape)
                left[name] = (image * y).sum()
                right[name] = (x * jax.linear_transpose(entry.call, x)(y)[0]).sum()
        return mpijax.allreduce((left, right))

    left, right = products(own(*inputs(0, dtype)), own(*everyones((64,), dtype, 1)))
    assert all(value != 0 for value in left.values())
    assert_close(left, right)


@on_ranks(shm(2))
def test_vmap_of_allgather():
    gather = jax.vmap(mpijax.allgather)
    x = jnp.array(own([1, 2], [3, 4]))
    assert gather(x).tolist() == [[1, 3], [2, 4]]
    assert collectives_in(gather, x) == ["allgather"]


@on_ranks(shm(2))
def test_batched_predicates_give_each_lane_its_answer_or_raise():
    def count_to(end):
        return lax.while_loop(lambda i: mpijax.allreduce(i, "max") < end, lambda i: i + 1, 0)

    def count_in_body(end):
        return lax.while_loop(lambda i: i < end, lambda i: mpijax.allreduce(i + 1, "max"), 0)

    def choose(take):
        return lax.cond(take, mpijax.allreduce, lambda x: x, 1.0)

    assert jax.vmap(count_in_body)(jnp.array([1, 3])).tolist() == [1, 3]
    for wrap in (jax.vmap, lambda f: jax.jit(jax.vmap(jax.jit(f)))):
        with pytest.raises(NotImplementedError, match="while_loop predicate that is batched"):
            wrap(count_to)(jnp.array([1, 3]))
        with pytest.raises(NotImplementedError, match="cond whose predicate is batched"):
            wrap(choose)(jnp.array([True, False]))


@on_ranks(shm(2))
def test_lanes_may_have_their_own_peers_and_counts():
    rank, x = mpijax.rank(), jnp.array(own([1.0, 2.0], [3.0, 4.0]))
    swap = jax.vmap(lambda x, peer: mpijax.sendrecv(x, dest=peer, source=peer))
    assert swap(x, jnp.array([rank, 1 - rank])).tolist() == own([1, 4], [3, 2])
    route = jax.vmap(lambda counts: mpijax.alltoallv(x, counts, capacity=2)[0])
    assert route(jnp.array([[1, 1], [0, 1]])).tolist() == own([[1, 3], [0, 0]], [[2, 4], [1, 3]])
