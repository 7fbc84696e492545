"""Gradients as one process holding all the data would get them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ._arrays.leaves import PyTree, is_inexact, label
from ._jax.private import is_eager
from ._ops import reduce as reducing
from ._primitive.modes import lenient
from ._primitive.operation import Operation, plan_for
from .collectives import allreduce
from .comm import CommLike, resolve
from .config import config
from .replicas import check_replicas, comparable

_replicated = Operation.identity(
    "replicated", lambda plan, cts, _: reducing.allreduce.bind(reducing.summing(plan, "mean"), cts)
)


def replicated(x: PyTree, *, comm: CommLike = None) -> PyTree:
    """Marks ``x`` as the same on all ranks: the identity forward, a mean over ranks backward.

    With ``params = replicated(params)`` at the top of a loss, ``jax.grad`` gives every rank the
    whole gradient. Leaves that are not floating-point arrays pass through untouched. With
    ``config.strict`` the others are checked, as by ``assert_replicated``.
    """
    plan = plan_for("replicated", comm)
    with_paths, structure = jax.tree.flatten_with_path(x)
    leaves = [leaf for _, leaf in with_paths]
    arrays = (jax.Array, np.ndarray, np.generic)
    marked = [i for i, leaf in enumerate(leaves) if isinstance(leaf, arrays) and is_inexact(leaf)]
    if config.strict and marked:
        checked = [leaf if i in marked else None for i, leaf in enumerate(leaves)]
        check_replicas(jax.tree.unflatten(structure, checked), "replicated", "x", comm=comm)
    if is_eager() or not marked:
        return x
    plan = plan.replace(labels=tuple(label(with_paths[i][0]) for i in marked))
    for i, leaf in zip(marked, _replicated.bind(plan, [leaves[i] for i in marked]), strict=True):
        leaves[i] = leaf
    return jax.tree.unflatten(structure, leaves)


def _flags(replicated: Any, count: int) -> list[bool]:
    flags = list(replicated) if isinstance(replicated, tuple | list) else [replicated] * count
    if len(flags) != count or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise TypeError(
            f"mpijax: replicated must be one bool, or one for each of the {count} argnums: True "
            f"for what all ranks share, False for a rank's own data. Got {replicated!r}."
        )
    return flags


def value_and_grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    replicated: bool | Sequence[bool],
    has_aux: bool = False,
    comm: CommLike = None,
) -> Callable[..., Any]:
    """Like ``jax.value_and_grad``, for the mean over ranks of ``f``.

    ``replicated`` says for each argnum whether all ranks share the argument (every rank then gets
    the whole gradient) or it is this rank's own slice of the data. Auxiliary results stay local.
    """
    several = isinstance(argnums, Sequence)
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    flags = _flags(replicated, len(numbers))
    local = jax.value_and_grad(f, numbers, has_aux=has_aux)

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        size = resolve(comm).size
        value, grads = local(*args, **kwargs)
        for number in itertools.compress(numbers, flags) if config.strict else ():
            check_replicas(comparable(args[number]), "grad", f"argument {number}", comm=comm)
        value, aux = value if has_aux else (value, None)
        shared = {i: grad for i, grad in enumerate(grads) if flags[i]}
        value, shared = allreduce((value, shared), "mean", comm=comm)
        with lenient():
            grads = tuple(
                shared[i] if flags[i] else jax.tree.map(lambda leaf: leaf / size, grad)
                for i, grad in enumerate(grads)
            )
        return (value, aux) if has_aux else value, grads if several else grads[0]

    return differentiated


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    replicated: bool | Sequence[bool],
    has_aux: bool = False,
    comm: CommLike = None,
) -> Callable[..., Any]:
    """Like ``jax.grad``, for the mean over ranks of ``f``. See ``value_and_grad``."""
    both = value_and_grad(f, argnums, replicated=replicated, has_aux=has_aux, comm=comm)

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated
