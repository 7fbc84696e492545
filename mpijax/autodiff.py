"""Gradients as one process holding all the data would get them."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import valid_jaxtype

from ._arrays.float0 import is_float0
from ._arrays.leaves import PyTree, is_inexact, label
from ._arrays.static_leaves import StaticLeaves
from ._jax.private import is_eager
from ._ops import reduce as reducing
from ._primitive.modes import strict_modes_off
from ._primitive.operation import Operation, plan_for
from .collectives import allreduce
from .comm import CommLike, resolve
from .config import config
from .replicas import check_replicas, comparable

_ARRAYS = (jax.Array, np.ndarray, np.generic)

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
    others = StaticLeaves(x, lambda leaf: not (isinstance(leaf, _ARRAYS) and is_inexact(leaf)))
    with_paths, structure = jax.tree.flatten_with_path(others.rest)
    if config.strict and with_paths:
        check_replicas(others.rest, "replicated", "x", comm=comm)
    if is_eager() or not with_paths:
        return x
    plan = plan.replace(labels=tuple(label(path) for path, _ in with_paths))
    marked = _replicated.bind(plan, [leaf for _, leaf in with_paths])
    return others.rejoin(jax.tree.unflatten(structure, marked))


def _constants_in(argument: PyTree, allow_int: bool) -> StaticLeaves:
    """An argument that is one leaf stays, so that JAX says what is wrong with it."""

    def is_constant(leaf: Any) -> bool:
        if isinstance(leaf, int):
            return not allow_int
        return not isinstance(leaf, _ARRAYS) and not valid_jaxtype(leaf)

    return StaticLeaves(argument, lambda leaf: leaf is not argument and is_constant(leaf))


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
    holomorphic: bool = False,
    allow_int: bool = False,
    comm: CommLike = None,
) -> Callable[..., Any]:
    """Like ``jax.value_and_grad``, for the mean over ranks of ``f``.

    ``replicated`` says for each argnum whether all ranks share the argument (every rank then gets
    the whole gradient) or it is this rank's own slice of the data. Auxiliary results stay local.
    Leaves that are neither arrays nor floats, such as a model's functions, get the gradient None.
    """
    several = isinstance(argnums, Sequence)
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    flags = _flags(replicated, len(numbers))
    options = {"has_aux": has_aux, "holomorphic": holomorphic, "allow_int": allow_int}

    def local(*args: Any, **kwargs: Any) -> Any:
        places = {number % len(args) for number in numbers if -len(args) <= number < len(args)}
        constants = {i: _constants_in(args[i], allow_int) for i in places}

        @functools.wraps(f)
        def whole(*args: Any) -> Any:
            return f(
                *[constants[i].rejoin(a) if i in places else a for i, a in enumerate(args)],
                **kwargs,
            )

        moving = [constants[i].rest if i in places else a for i, a in enumerate(args)]
        return jax.value_and_grad(whole, numbers, **options)(*moving)  # type: ignore[arg-type]

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        size = resolve(comm).size
        value, grads = local(*args, **kwargs)
        for number in itertools.compress(numbers, flags) if config.strict else ():
            check_replicas(comparable(args[number]), "grad", f"argument {number}", comm=comm)
        value, aux = value if has_aux else (value, None)
        shared = {i: grad for i, grad in enumerate(grads) if flags[i]}
        value, shared = allreduce((value, shared), "mean", comm=comm)
        with strict_modes_off():
            grads = tuple(
                shared[i]
                if flags[i]
                else jax.tree.map(lambda g: g if is_float0(g) else g / size, grad)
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
    holomorphic: bool = False,
    allow_int: bool = False,
    comm: CommLike = None,
) -> Callable[..., Any]:
    """Like ``jax.grad``, for the mean over ranks of ``f``. See ``value_and_grad``."""
    both = value_and_grad(
        f,
        argnums,
        replicated=replicated,
        has_aux=has_aux,
        holomorphic=holomorphic,
        allow_int=allow_int,
        comm=comm,
    )

    @functools.wraps(f)
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return differentiated
