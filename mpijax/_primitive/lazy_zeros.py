"""The zeros that ranks other than the root get, at no cost unless they are used."""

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

_WORTH_MAPPING = 1 << 20  # bytes


def zeros_from(empty: Array, shape: tuple[int, ...]) -> Array | Placeholder:
    """Zeros in place of the rows that did not come here, for a function ``with_lazy_zeros``."""
    size = math.prod(shape)
    mappable = in_eager_call() and jax.default_backend() == "cpu" and not is_key(empty)
    if mappable and size * empty.dtype.itemsize >= _WORTH_MAPPING:
        return Placeholder(shape, empty.dtype)
    return anchors.zeros_tied_to(empty, shape)


def _untouched_zeros(leaf: Any) -> Any:
    if not isinstance(leaf, Placeholder):
        return leaf
    pages = mmap.mmap(-1, math.prod(leaf.shape) * leaf.dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return jax.device_put(np.frombuffer(pages, leaf.dtype).reshape(leaf.shape), may_alias=True)


def with_lazy_zeros(function: Function) -> Function:
    """Gives the large zeros of an eager call as pages that cost nothing until they are used."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return (
            jax.tree.map(_untouched_zeros, result, is_leaf=is_placeholder) if is_eager() else result
        )

    return cast(Function, call)
