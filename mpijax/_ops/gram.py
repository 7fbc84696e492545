"""The Gram matrix of a local array, by BLAS's ``syrk`` or ``herk`` on a CPU.

XLA's own product computes both triangles, and takes more than twice as long.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._platform import blas


def _product(a: Array, b: Array, of_rows: bool) -> Array:
    """Returns ``a @ bᴴ`` if ``of_rows``, and otherwise ``aᴴ @ b``."""
    left, right = (a, b.conj().T) if of_rows else (a.conj().T, b)
    return jnp.matmul(left, right, precision="highest")


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def local_gram(a: Array, of_rows: bool) -> Array:
    """Returns the inner products of a matrix's columns, AᴴA, or with ``of_rows`` AAᴴ."""
    blas.load()

    def by_xla(a: Array) -> Array:
        return _product(a, a, of_rows)

    result = jax.eval_shape(by_xla, a)
    kernel = jax.ffi.ffi_call("local_gram_of_mpijax", result, vmap_method="expand_dims")
    return lax.platform_dependent(a, cpu=lambda a: kernel(a, of_rows=of_rows), default=by_xla)


@local_gram.defjvp
def _jvp(of_rows: bool, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    half = _product(primals[0], tangents[0], of_rows)
    return local_gram(primals[0], of_rows), half + half.conj().T
