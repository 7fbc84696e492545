"""How calls behave, whatever they compute: pytrees, order, compilation and bad arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import ALL_TRANSPORTS, on_ranks, shm
from harness.ranks import (
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    collectives_in,
    compilations,
    everyones,
    mpijax,
    own,
)


@pytest.mark.extended
@on_ranks(ALL_TRANSPORTS + shm(4))
def test_sizes_around_every_threshold():
    for length in (0, 1, 12, 13, 1365, 1366, 32767, 32768, 32769, 300_001):
        x = everyones((length,))
        total = mpijax.allreduce(own(*x))
        assert_close(total, x.sum(0))
        assert_same_on_all_ranks(total)
        assert_identical(mpijax.bcast(own(*x), mpijax.size() - 1), x[-1])


@on_ranks(x64=True)
def test_a_pytree_is_one_call():
    kinds = [((3,), "int8"), ((), "float64"), ((0, 2), "float32"), ((70_001,), "complex64")]
    kinds += [((7, n), dtype) for n in (1, 333, 2049) for dtype in ("int16", "complex128")]
    data = {str(i): everyones(*kind, seed=i) for i, kind in enumerate(kinds)}
    tree = {name: own(*x) for name, x in data.items()}
    assert_close(mpijax.allreduce(tree), {k: x.sum(0, x.dtype) for k, x in data.items()})
    assert_identical(mpijax.bcast(tree), {name: x[0] for name, x in data.items()})
    assert collectives_in(mpijax.allreduce, tree) == ["allreduce"]
    assert mpijax.allreduce({}) == {}
    many = [*everyones((200, 3)).swapaxes(0, 1), everyones((5000,))]
    assert_close(mpijax.allreduce([own(*x) for x in many]), [x.sum(0) for x in many])


@on_ranks()
def test_bcast_keeps_weak_types_and_keys():
    rank = mpijax.rank()
    for bcast in (mpijax.bcast, jax.jit(mpijax.bcast)):
        scalar = bcast(1.5 + rank)
        assert (scalar, scalar.dtype, scalar.weak_type) == (1.5, jnp.float32, True)
        tree = bcast({"w": jnp.full(2, rank + 1.0), "key": jax.random.key(7 + rank)})
        assert_close(tree["w"], np.ones(2))
        assert jax.random.normal(tree["key"]) == jax.random.normal(jax.random.key(7))


@on_ranks(shm(2))
def test_the_operand_is_not_overwritten_and_any_layout_works():
    x = everyones((5, 3))

    def f(x):
        return x, mpijax.allreduce((x, x)), mpijax.allreduce(x.T)

    mine = jnp.asarray(own(*x))
    assert_close(jax.jit(f)(mine), (own(*x), (x.sum(0), x.sum(0)), x.sum(0).T))
    assert_identical(mine, own(*x))


@on_ranks(shm(2))
def test_independent_calls_run_in_program_order():
    @jax.jit
    def f(matrix):
        delay = 0 * jnp.sin(matrix @ matrix).sum()
        held_up = [delay if (i + mpijax.rank()) % 2 else 0.0 for i in range(12)]
        return [mpijax.allreduce(jnp.full(50_000, i) + d)[0] for i, d in enumerate(held_up)]

    for _ in range(5):
        assert f(jnp.ones((400, 400))) == [2 * i for i in range(12)]


@on_ranks()
def test_a_discarded_result_is_still_sent():
    @jax.jit
    def f(x):
        total = mpijax.allreduce(x)
        return total if mpijax.rank() == 0 else None

    assert f(1.0) == (mpijax.size() if mpijax.rank() == 0 else None)


@on_ranks(shm(2))
def test_an_eager_call_compiles_once_per_shape():
    x, y = jnp.ones(41), jnp.ones(43)
    for function in (mpijax.allreduce, mpijax.bcast, mpijax.var, mpijax.logsumexp):
        with compilations() as seen:
            function(x)
            function(x)
            function(y, comm=mpijax.world())
            function(y)
        assert len(seen) == 2
    with jax.disable_jit():
        assert_close(mpijax.allreduce(x), 2 * x)


@on_ranks(shm(2))
def test_bad_arguments_raise_while_tracing():
    for root in (99, -1):
        with pytest.raises(ValueError, match=f"root={root} is not a rank.*0 to 1"):
            jax.eval_shape(lambda root=root: mpijax.bcast(1.0, root))
    with pytest.raises(TypeError, match="root must be a Python integer"):
        jax.eval_shape(mpijax.bcast, 1.0, 0)
    with pytest.raises(TypeError, match=r"x\['name'\] is of type str"):
        mpijax.bcast({"name": "rbm"})
    with pytest.raises(TypeError, match="comm must be"):
        mpijax.barrier(comm=0)


@on_ranks(shm(1, 3))
def test_random_keys():
    key = jax.random.key(3)
    words = jax.random.key_data
    streams = [mpijax.bcast(mpijax.random.rank_key(key), root) for root in range(mpijax.size())]
    taken = [key, *jax.random.split(key, 64), *streams]
    assert len({tuple(words(k).tolist()) for k in taken}) == len(taken)

    assert mpijax.random.shared_key(jax.random.key(3 + mpijax.rank())) == key
    fresh = mpijax.random.shared_key()
    assert_same_on_all_ranks(words(fresh))
    assert fresh != mpijax.random.shared_key()
    with pytest.raises(ValueError, match="Create the key outside"):
        jax.jit(mpijax.random.shared_key)()


@on_ranks(shm(2))
def test_starting_again_is_harmless_and_choosing_a_gpu_comes_too_late():
    world = mpijax.world()
    mpijax.init()
    assert mpijax.is_initialized() and mpijax.world() is world and mpijax.allreduce(1) == 2
    with pytest.raises(RuntimeError, match="JAX has already started"):
        mpijax.use_local_gpu()
