"""Facts about this process and its machine. Importing this package does not import JAX."""
