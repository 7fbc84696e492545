"""Lists the public functions and classes. Call it on a rank, because it imports mpijax."""

import importlib
import inspect

NAMESPACES = ["mpijax", "mpijax.stats", "mpijax.linalg", "mpijax.random"]


def public_objects(namespace):
    """Yields (name, object) for each function and class, and for the public members of a class."""
    module = importlib.import_module(namespace)
    for name in module.__all__:
        if not callable(value := getattr(module, name)):
            continue
        yield f"{namespace}.{name}", value
        for member in vars(value) if inspect.isclass(value) else ():
            child = getattr(value, member)
            if member[0] != "_" and (inspect.isroutine(child) or isinstance(child, property)):
                yield f"{namespace}.{name}.{member}", child
