"""Grids, against one process that indexes the whole array."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import fake_gpu, mpi, nodes, on_ranks, shm
from harness.ranks import MPI, assert_close, assert_identical, collectives_in, mpijax, own, random


def padded_blocks(grid, lengths, widths, tail=(), dtype="float64", seed=0):
    """Every rank's block, with random ghost cells too."""
    parts = [
        np.array_split(np.arange(n), count) for n, count in zip(lengths, grid.shape, strict=True)
    ]
    shapes = [
        [len(p) + 2 * w for p, w in zip(own, widths, strict=True)]
        for own in itertools.product(*parts)
    ]
    return [random((*shape, *tail), dtype, seed + i) for i, shape in enumerate(shapes)]


def model(grid, lengths, widths):
    """Gives a function from all ranks' blocks to all their results."""
    parts = [
        np.array_split(np.arange(n), count) for n, count in zip(lengths, grid.shape, strict=True)
    ]
    owns = list(itertools.product(*parts))
    source, numbers, start = np.zeros(lengths, int), [], 0
    for indices in owns:
        shape = [len(p) + 2 * w for p, w in zip(indices, widths, strict=True)]
        numbers.append(start + np.arange(np.prod(shape)).reshape(shape))
        start += numbers[-1].size
        source[np.ix_(*indices)] = numbers[-1][
            tuple(slice(w, n - w) for w, n in zip(widths, shape, strict=True))
        ]
    for axis, (width, wraps) in enumerate(zip(widths, grid.periodic, strict=True)):
        pads = [(width * (i == axis),) * 2 for i in range(len(widths))]
        source = np.pad(source, pads, "wrap") if wraps else np.pad(source, pads, constant_values=-1)
    windows = [
        source[tuple(slice(p[0], p[-1] + 1 + 2 * w) for p, w in zip(o, widths, strict=True))]
        for o in owns
    ]
    picks = [
        np.where(window < 0, number, window)
        for window, number in zip(windows, numbers, strict=True)
    ]

    def exchange(blocks):
        cells = jnp.concatenate([b.reshape(-1, *b.shape[len(widths) :]) for b in blocks])
        return [cells[pick] for pick in picks]

    return exchange


LAYOUTS = {
    "line": (1, True, (13,), (2,)),
    "open plane": (2, False, (9, 7), (1, 1)),
    "torus": (2, True, (9, 5), (2, 1)),
    "box": (3, (False, True, True), (7, 5, 4), (1, 2, 1)),
    "four axes": (4, (True, False, False, True), (5, 4, 2, 3), (1, 1, 0, 1)),
}


@on_ranks(shm(1, 2, 3, 4) + mpi(2, 3) + nodes("0,1,0,1") + fake_gpu("staged"), x64=True)
def test_ghost_cells_and_their_adjoint():
    for ndim, periodic, lengths, widths in LAYOUTS.values():
        with mpijax.Grid(ndim, periodic=periodic) as grid:
            whole = model(grid, lengths, widths)
            u, v, bits = (
                padded_blocks(grid, lengths, widths, *kind)
                for kind in [((), "float64"), ((3,), "complex64"), ((), "int8")]
            )

            @jax.jit
            def ours(u, v, bits, grid=grid, widths=widths):
                transposed = jax.linear_transpose(lambda x: grid.exchange(x, widths), (u, v))
                return grid.exchange((u, v, bits), widths), transposed((u, v))[0]

            @jax.jit
            def theirs(u, v, bits, whole=whole):
                back = [own(*jax.linear_transpose(whole, x)(x)[0]) for x in (u, v)]
                return tuple(own(*whole(x)) for x in (u, v, bits)), tuple(back)

            found, expected = ours(own(*u), own(*v), own(*bits)), theirs(u, v, bits)
            assert_identical(found[0], expected[0])
            assert_close(found[1], expected[1])


@on_ranks(shm(4), x64=True)
def test_an_exchange_under_other_transformations():
    lengths, widths = (5, 7), (1, 1)
    with mpijax.Grid((2, 2), periodic=(False, True)) as grid:
        whole, xs = model(grid, lengths, widths), padded_blocks(grid, lengths, widths, (3,))
        lanes = jax.vmap(grid.exchange, mpijax.rank() % 2, 2)
        assert_close(lanes(np.moveaxis(own(*xs), 2, mpijax.rank() % 2)), own(*whole(xs)))

        def curvature(exchange, x):
            def loss(x):
                step = jax.checkpoint(lambda x, _: (jax.tree.map(jnp.sin, exchange(x)), None))
                return sum(
                    (y**3).sum() for y in jax.tree.leaves(jax.lax.scan(step, x, length=2)[0])
                )

            return jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))(x)

        assert_close(
            curvature(grid.exchange, own(*xs)), tuple(own(*y) for y in curvature(whole, xs))
        )
        assert collectives_in(grid.exchange, xs[:1] * 3) == ["exchange"]


@on_ranks(shm(2) + mpi(2))
def test_large_fields_are_exchanged_in_place():
    with mpijax.Grid(2, periodic=True) as grid:
        fields = [jnp.full((2050, 2050), mpijax.rank() + i, jnp.float32) for i in range(3)]
        program = jax.jit(lambda x: grid.exchange(x, 20), donate_argnums=0).lower(fields).compile()
        assert (
            program.memory_analysis().temp_size_in_bytes < 2**20
            and " copy(" not in program.as_text()
        )
        for i, field in enumerate(map(np.asarray, program(fields))):
            assert (field[[19, -20]] == own(1, 0) + i).all() and (
                field[20:-20] == own(0, 1) + i
            ).all()


@on_ranks(shm(4))
def test_a_rank_waits_for_its_neighbours_only():
    with mpijax.Grid(1) as grid:
        x = grid.exchange(jnp.full(3, mpijax.rank()))
        if mpijax.rank() == 3:  # which comes only when rank 0 is done
            MPI.COMM_WORLD.recv(source=0)
        assert grid.exchange(x).tolist() == own([0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 3])
        if mpijax.rank() == 0:
            MPI.COMM_WORLD.send(None, 3)


@on_ranks(shm(4))
def test_coordinates_lines_and_blocks():
    whole = {"u": random((5, 3)), "v": random((5, 3, 2), "int32")}
    with mpijax.Grid(2) as grid:
        assert (grid.shape, grid.coords) == ((2, 2), divmod(mpijax.rank(), 2))
        lines = [mpijax.allgather(mpijax.rank(), comm=grid.axis(i)).tolist() for i in (0, -1)]
        assert lines == own([[0, 2], [0, 1]], [[1, 3], [0, 1]], [[0, 2], [2, 3]], [[1, 3], [2, 3]])
        block = grid.slices((5, 3))
        assert block == own(*itertools.product(np.s_[0:3, 3:5], np.s_[0:2, 2:3]))
        shapes = jax.eval_shape(lambda: whole)
        parts = grid.scatter(own(shapes, whole, shapes, shapes), root=1)
        assert_identical(parts, {name: x[block] for name, x in whole.items()})
        joined = jax.jit(lambda grid, x: grid.gather(x, (5, 3), 2))(grid, parts)
        assert_close(joined, {name: x * (mpijax.rank() == 2) for name, x in whole.items()})
        slope = jax.grad(lambda x: (grid.gather(grid.scatter(x) ** 2, (5, 3), 1)).sum())(whole["u"])
        assert_close(slope, 2 * whole["u"] * (mpijax.rank() == 0))


@on_ranks(shm(2))
def test_bad_grids_and_blocks_are_named():
    with pytest.raises(ValueError, match=r"shape=\(2, 2\) must multiply to the number of ranks"):
        mpijax.Grid((2, 2))
    with pytest.raises(ValueError, match="periodic=.* one for each of 2 axes"):
        mpijax.Grid(2, periodic=[True])
    with mpijax.world().dup() as comm, pytest.raises(RuntimeError, match="mismatch"):
        mpijax.Grid(own((1, 2), (2, 1)), comm=comm)
    with mpijax.Grid(2) as grid:
        with pytest.raises(ValueError, match=r"shape \(5, 9\), but for width=\(2, 2\)"):
            grid.exchange(jnp.ones((5, 9)), 2)
        with pytest.raises(ValueError, match="Leave the ghost cells out"):
            grid.gather(jnp.ones((4, 6)), (4, 4))
        with pytest.raises(RuntimeError, match="mismatch|out of step"):
            grid.exchange(jnp.ones((3, own(3, 30))))
        mpijax.recover()
        assert grid.exchange(jnp.full((3, 3), mpijax.rank()))[:, 1].tolist() == own(
            [0, 0, 1], [0, 1, 1]
        )
