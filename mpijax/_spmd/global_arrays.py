"""Runs a public function on global arrays, which are arrays that lie on several devices.

Each public function declares a ``ShardingRule``, which says how to split its arguments into shards.
The rule calls the function's ordinary code inside a ``shard_map``, with an ``AxisComm``. This
module does what all rules share: it finds the mesh, makes explicit mesh axes automatic during the
call, and places the results.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import (
    NamedSharding,
    PartitionSpec,
    auto_axes,
    explicit_axes,
    get_abstract_mesh,
    use_abstract_mesh,
)

from .._arrays.leaves import PyTree, check_arrays, check_integers_fit, is_inexact
from .._arrays.scale_hints import scale_hint
from .._jax.private import is_eager
from .._runtime.communicator import CommLike
from .axes import MESHES, ONE_RANK, check_devices_cover_job

Arguments: TypeAlias = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])
UNKNOWN = PartitionSpec.UNCONSTRAINED


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of a public function on global arrays.

    Attributes:
        function: The function's ordinary code.
        static: Its static arguments.
        arguments: Its other arguments, which are pytrees of arrays.
        specs: The ``PartitionSpec`` of each array in ``arguments``. Inside ``jit``, JAX hides how
            automatic mesh axes split an array, and those entries are ``UNKNOWN``.
    """

    function: Callable[..., Any]
    static: Arguments
    arguments: Arguments
    specs: Arguments

    def run(self, comm: CommLike, shards: Arguments) -> Any:
        """Calls the function, with ``shards`` in place of the arguments that have their names."""
        return self.function(**(self.static | self.arguments | shards), comm=comm)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardingRule:
    """Says how to split a function's arguments. This base class leaves the splitting to XLA.

    Attributes:
        like: The name of the argument that the result is sharded like, or None for a replicated
            result. For a tuple of results it is a tuple. It may also be a function that maps the
            arguments' specs to the result's specs.
        constants: Arguments that stay static if they are Python numbers, so that the function can
            check them while it is traced.
    """

    like: Any = None
    constants: tuple[str, ...] = ()

    def apply(self, call: Call) -> Any:
        """Returns the result of the call. All mesh axes are automatic here."""
        return call.run(ONE_RANK, {})

    def result_specs(self, specs: Arguments) -> PyTree:
        """Returns the specs of the result, as a prefix of its pytree."""
        if callable(self.like):
            return self.like(specs)
        each = [specs[name] if name else PartitionSpec() for name in _as_tuple(self.like)]
        return tuple(each) if isinstance(self.like, tuple) else each[0]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def axes_in(entry: Any) -> tuple[Any, ...]:
    """Returns the mesh axes that one entry of a ``PartitionSpec`` is known to have."""
    return () if entry is None or entry is UNKNOWN else _as_tuple(entry)


def is_global(leaf: Any) -> bool:
    """Returns whether the leaf is an array whose type shows a mesh of several devices."""
    try:
        return leaf.aval.sharding.mesh.size > 1  # Every eager call asks, so this must be quick.
    except AttributeError:
        return False


def _mesh_of(leaves: Iterable[Any]) -> Any:
    """Returns the mesh of the first global array, or None."""
    return next((leaf.aval.sharding.mesh for leaf in leaves if is_global(leaf)), None)


def global_mesh(comm: CommLike, arguments: PyTree) -> Any:
    """Returns the mesh if a call with these arguments is a call on global arrays, or else None."""
    if (comm is not None and not isinstance(comm, MESHES)) or get_abstract_mesh().manual_axes:
        return None
    if comm is not None:
        return comm
    if mesh := _mesh_of(jax.tree.leaves(arguments)):
        check_devices_cover_job("comm=mesh")
    return mesh


def local_mesh(arguments: PyTree) -> Any:
    """Like ``global_mesh``, for a function that has no ``comm`` and never involves other ranks."""
    return None if get_abstract_mesh().manual_axes else _mesh_of(jax.tree.leaves(arguments))


def _typed_spec(leaf: Any) -> PartitionSpec:
    """Returns the spec in the type of an array, which has only explicit mesh axes."""
    return jax.typeof(leaf).sharding.spec


def _known_spec(leaf: Any, mesh: Any) -> PartitionSpec:
    """Returns what is known of the array's sharding, with one entry for each of its axes."""
    is_concrete = isinstance(leaf, Array) and not isinstance(leaf, jax.core.Tracer)
    is_known = is_concrete and isinstance(leaf.sharding, NamedSharding)
    spec = leaf.sharding.spec if is_known else _typed_spec(leaf)
    unsplit = None if is_known or not mesh.auto_axes else UNKNOWN
    entries = [*spec, *[None] * (jax.typeof(leaf).ndim - len(spec))]
    return PartitionSpec(*(unsplit if entry is None else entry for entry in entries))


def _placed_on(mesh: Any, leaf: Any) -> Array:
    """Puts an array that shows no mesh on ``mesh``, so that the program runs on those devices."""
    if isinstance(leaf, jax.core.Tracer) and not mesh.explicit_axes:
        # The enclosing jit may have split the array by `in_shardings`, so do not replicate it.
        spec = PartitionSpec(*[UNKNOWN] * leaf.ndim)
        return lax.with_sharding_constraint(leaf, NamedSharding(mesh, spec))
    return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))


def _with_automatic_axes(
    function: Callable[[Arguments], Any], rule: ShardingRule, arguments: Arguments, specs: Arguments
) -> Any:
    """Returns ``function(arguments)``, traced with automatic axes and placed as ``rule`` says."""

    def constrain(spec: PartitionSpec, part: PyTree) -> PyTree:
        is_known = all(entry is not UNKNOWN for entry in spec)
        return lax.with_sharding_constraint(part, spec) if is_known else part

    def placed(arguments: Arguments) -> Any:
        return jax.tree.map(constrain, rule.result_specs(specs), function(arguments))

    if not get_abstract_mesh().explicit_axes:
        return placed(arguments)
    typed = rule.result_specs(jax.tree.map(_typed_spec, arguments))
    return auto_axes(placed, out_sharding=typed)(arguments)


def _on_mesh(mesh: Any, arguments: Arguments) -> tuple[Arguments, Arguments]:
    """Checks the arrays of a call on ``mesh``, and returns them on that mesh, with their specs."""
    for name, value in arguments.items():
        check_arrays(value, name)
        check_integers_fit(value, name)
    if isinstance(mesh, jax.sharding.Mesh) and not _mesh_of(jax.tree.leaves(arguments)):
        arguments = jax.tree.map(functools.partial(_placed_on, mesh), arguments)
    return arguments, jax.tree.map(lambda leaf: _known_spec(leaf, mesh), arguments)


def _tied_to_devices(results: PyTree, arguments: Arguments) -> PyTree:
    """Returns the same results, whose backward pass now needs a value from the global arguments.

    JAX finds a program's devices from the arrays that it uses. The backward pass of a linear
    function would use only the cotangent, which may lie on one device. XLA removes the selection.
    """
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, Array)]
    empties = [leaf[None][:0] for leaf in arrays if is_inexact(leaf)]
    zero = jnp.asarray(sum(jnp.sum(lax.stop_gradient(empty).real) for empty in empties))
    either = scale_hint(zero != 0)  # As a hint, it keeps a linear function transposable.
    return jax.tree.map(lambda y: lax.select(either, y, y) if is_inexact(y) else y, results)


@functools.lru_cache(512)
def _program(
    function: Callable[..., Any], rule: ShardingRule, static: Any, specs: Any, _types: Any
) -> Callable[[Arguments], Any]:
    """Returns the jitted call. The types are part of the key because 1, 1.0 and True are equal."""
    specs = jax.tree.unflatten(*specs)

    def apply(arguments: Arguments) -> Any:
        call = Call(function, dict(static), arguments, specs)
        try:
            return _tied_to_devices(rule.apply(call), arguments)
        except (TypeError, ValueError):
            # If an argument is invalid, raise the error that quotes global shapes, not a shard's.
            call.run(ONE_RANK, {})
            raise

    def program(arguments: Arguments) -> Any:
        return _with_automatic_axes(apply, rule, arguments, specs)

    program.__name__ = function.__name__
    return jax.jit(program)


def call_globally(
    function: Callable[..., Any],
    rule: ShardingRule,
    mesh: Any,
    static: Arguments,
    arguments: Arguments,
) -> Any:
    """Returns ``function(**static, **arguments)`` for whole arrays that lie on ``mesh``."""
    constants = [name for name in rule.constants if isinstance(arguments.get(name), numbers.Real)]
    static = static | {name: arguments[name] for name in constants}
    arguments, specs = _on_mesh(mesh, {k: v for k, v in arguments.items() if k not in constants})
    leaves, structure = jax.tree.flatten(specs)
    key = tuple(static.items()), (structure, tuple(leaves)), tuple(map(type, static.values()))
    try:
        program = _program(function, rule, *key)
    except TypeError:  # A static argument, such as a list of axes, cannot be hashed.
        program = _program.__wrapped__(function, rule, *key)
    with use_abstract_mesh(mesh.abstract_mesh):
        return program(arguments)


def call_with_operators(
    function: Callable[..., Any],
    like: tuple[Any, ...],
    mesh: Any,
    operators: Arguments,
    **arrays: Any,
) -> Any:
    """Returns ``function(**operators, **arrays)`` for a solver, and lets XLA split the work.

    The user's ``operators`` map global arrays like the first result to such arrays, so the solver
    cannot run inside a ``shard_map``. Nor is it jitted here, because an operator may close over
    arrays of other processes, which ``jit`` rejects. ``like`` is that of a ``ShardingRule``.
    """
    arrays, specs = _on_mesh(mesh, arrays)
    if explicit := mesh.explicit_axes:  # The operators expect the types that the user has.
        typed = (jax.tree.map(_typed_spec, arrays[like[0]]),)
        operators = {
            name: explicit_axes(f, axes=explicit, in_sharding=typed) if callable(f) else f
            for name, f in operators.items()
        }

    def apply(arrays: Arguments) -> Any:
        return function(**operators, **arrays, comm=ONE_RANK)

    # Operations that run one by one need the devices, and not just the mesh's shape.
    concrete = [x.sharding.mesh for x in jax.tree.leaves(arrays) if is_eager() and is_global(x)]
    if not concrete:  # Under plain `grad`, a constraint could meet a cotangent on one device.
        specs = jax.tree.map(lambda _: PartitionSpec(UNKNOWN), specs)
    with jax.set_mesh(concrete[0]) if concrete else use_abstract_mesh(mesh.abstract_mesh):
        return _with_automatic_axes(apply, ShardingRule(like=like), arrays, specs)


def call_on_shards(
    function: Callable[..., Any], rule: ShardingRule, static: Arguments, arguments: Arguments
) -> Any:
    """Calls the function in a ``shard_map`` that has left some explicit mesh axes to JAX."""
    typed = rule.result_specs(jax.tree.map(_typed_spec, arguments))
    call = functools.partial(function, **static)
    axes = get_abstract_mesh().explicit_axes
    return auto_axes(lambda arguments: call(**arguments), axes=axes, out_sharding=typed)(arguments)


def local_unless_global(function: Function) -> Function:
    """Decorates a function that computes with JAX, so that an eager call keeps local arrays local.

    After ``jax.set_mesh``, JAX would label each process's own results as replicated on that mesh.
    A later call would take those results for global arrays, and silently leave out the other ranks.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_under_mesh = get_abstract_mesh().size > 1 and is_eager()
        if (
            not is_under_mesh
            or isinstance(kwargs.get("comm"), MESHES)
            or local_mesh((args, kwargs))
        ):
            return function(*args, **kwargs)
        with jax.set_mesh(None):
            return function(*args, **kwargs)

    return cast(Function, call)
