"""Times lstsq and sr beside the floor that BLAS sets.

    mpiexec -n 2 --bind-to core python benchmarks/least_squares.py [--only DTYPE ...]

The floor is SciPy's syrk or herk on one rank's share, plus potrf of the whole matrix. Complex cases
are holomorphic. The small case is compared with NetKet's solve, if NetKet is installed.
"""

import argparse
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import scipy.linalg
from timing import WORLD, compare, from_python
from units import duration

import mpijax

jax.config.update("jax_enable_x64", True)

DTYPES = ["float64", "float32", "complex128", "complex64"]
DAMPING = 1e-3


def samples(rows: int, columns: int, dtype: str) -> tuple[jax.Array, jax.Array]:
    """Returns this rank's share of a Jacobian and of the energies. S has eigenvalues from 100 down.

    The spectrum decays like that of a real model, because it sets the steps of refinement.
    """

    def normal(rng: Any, *shape: int) -> np.ndarray:
        parts = rng.normal(size=(2, *shape))
        return parts[0] + 1j * parts[1] if dtype.startswith("complex") else parts[0]

    own, shared = np.random.default_rng(1 + WORLD.rank), np.random.default_rng(0)
    count, modes = rows // WORLD.size, min(rows, columns)
    amplitudes = normal(own, count, modes) * 10 / np.arange(1, modes + 1)
    jacobian = amplitudes @ normal(shared, modes, columns) / np.sqrt(columns)
    return jax.device_put((jacobian.astype(dtype), normal(own, count).astype(dtype)))


def floor(rows: int, columns: int, dtype: str) -> Callable[[Any], None]:
    order, length = min(rows, columns), max(rows, columns) // WORLD.size
    share = np.asfortranarray(np.random.default_rng(0).normal(size=(order, length)), dtype)
    update = scipy.linalg.get_blas_funcs("herk" if share.dtype.kind == "c" else "syrk", [share])
    factorise = scipy.linalg.get_lapack_funcs("potrf", [share])
    gram = np.zeros((order, order), dtype, "F")

    def run(_: Any) -> None:
        update(1.0, share, c=gram, lower=True, overwrite_c=True)
        gram[np.diag_indices(order)] += order
        assert factorise(gram, lower=True, clean=False, overwrite_a=True)[1] == 0

    return run


def solvers(rows: int, dtype: str) -> dict[str, Callable[..., Any]]:
    options = {"damping": DAMPING, "holomorphic": dtype.startswith("complex")}
    return {
        "lstsq": mpijax.jit(lambda x: mpijax.linalg.lstsq(*x, damping=DAMPING * rows)),
        "sr": mpijax.jit(lambda x: mpijax.linalg.sr(*x, **options)),
    }


def netket_solve(solver: Callable[..., Any], x: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Centres and solves as NetKet's driver does, with the sums that its sharded program needs."""
    count = len(x[0]) * WORLD.size
    means = mpijax.allreduce([part.sum(0) / count for part in x])
    o, excess = ((part - mean) / count**0.5 for part, mean in zip(x, means, strict=True))
    gram, force = mpijax.allreduce((o.conj().T @ o, 2 * o.conj().T @ excess))
    return solver(gram + DAMPING * jax.numpy.eye(len(gram), dtype=gram.dtype), force)[0]


def against_the_floor(rows: int, columns: int, dtype: str, rounds: int) -> str:
    x, ours = samples(rows, columns, dtype), solvers(rows, dtype)
    assert ours["sr"](x)[1].converged
    runners = {name: from_python(solve, x) for name, solve in ours.items()}
    times = compare(runners | {"floor": from_python(floor(rows, columns, dtype), None)}, rounds)
    ratios = " | ".join(f"{times[name] / times['floor']:.2f}" for name in ours)
    return f"| {rows:,} × {columns:,}, `{dtype}` | {duration(times['floor'])} | {ratios} |"


def against_netket(rows: int, columns: int, dtype: str, rounds: int) -> str:
    from netket.optimizer.solver import cholesky_with_fallback

    x, theirs = (
        samples(rows, columns, dtype),
        functools.partial(netket_solve, cholesky_with_fallback),
    )
    each = solvers(rows, dtype) | {"NetKet": mpijax.jit(theirs)}
    update = each["sr"](x)[0]
    assert np.linalg.norm(update - each["NetKet"](x)) < 0.01 * np.linalg.norm(update)
    times = compare({name: from_python(solve, x) for name, solve in each.items()}, rounds)
    ratios = " | ".join(f"{times['NetKet'] / times[name]:.2f}×" for name in ("lstsq", "sr"))
    return f"| {rows:,} × {columns:,}, `{dtype}` | {duration(times['NetKet'])} | {ratios} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    def show(line: str) -> None:
        if WORLD.rank == 0:
            print(line, flush=True)

    show("| N × P | Floor | `lstsq` / floor | `sr` / floor |\n|---|---|---|---|")
    for shape in [(2048, 6740), (4096, 2048)]:
        for dtype in args.only:
            show(against_the_floor(*shape, dtype, args.rounds))
    if importlib.util.find_spec("netket"):
        show("\n| N × P | NetKet's solve | `lstsq` | `sr` |\n|---|---|---|---|")
        for dtype in args.only:
            show(against_netket(1024, 208, dtype, args.rounds))


if __name__ == "__main__":
    main()
