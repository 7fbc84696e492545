"""Everything that mpijax needs from JAX's private modules, and its patches to JAX."""

from . import nan_checks, probes  # noqa: F401  These imports register probes with features.py.
