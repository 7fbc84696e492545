"""mpijax under JAX's transformations, modes and versions."""
