"""Creates the zeros that a gather returns on ranks other than the root.

Such a result is as large as the root's, and is rarely read. In an eager call on the CPU, a large
result is therefore backed by fresh pages from ``mmap``, which take no memory until they are used.
"""

import functools
import math
import mmap
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from .._arrays.leaves import is_key
from .._arrays.placeholders import Placeholder, is_placeholder
from .._jax.private import is_eager
from . import anchors
from .eager import Function, in_eager_call

_MIN_MAPPED_BYTES = 1 << 20


def zeros_from(empty: Array, shape: tuple[int, ...]) -> Array | Placeholder:
    """Returns zeros of this shape, in place of the ``empty`` result that this rank has received.

    The result may be a placeholder, so the calling function must be decorated ``with_lazy_zeros``.
    """
    size = math.prod(shape)
    mappable = in_eager_call() and jax.default_backend() == "cpu" and not is_key(empty)
    if mappable and size * empty.dtype.itemsize >= _MIN_MAPPED_BYTES:
        return Placeholder(shape, empty.dtype)
    return anchors.zeros_tied_to(empty, shape)


def _untouched_zeros(leaf: Any) -> Any:
    """Turns a placeholder into zeros on untouched pages, and returns other leaves unchanged."""
    if not isinstance(leaf, Placeholder):
        return leaf
    pages = mmap.mmap(-1, math.prod(leaf.shape) * leaf.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return jax.device_put(np.frombuffer(pages, leaf.dtype).reshape(leaf.shape), may_alias=True)


def with_lazy_zeros(function: Function) -> Function:
    """Decorates a function so that the placeholders from ``zeros_from`` become arrays of zeros."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return (
            jax.tree.map(_untouched_zeros, result, is_leaf=is_placeholder) if is_eager() else result
        )

    return cast(Function, call)
