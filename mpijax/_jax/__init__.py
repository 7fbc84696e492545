"""Everything that mpijax needs from JAX's private modules, and its patches to JAX."""
