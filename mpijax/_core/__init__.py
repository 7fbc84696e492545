"""The paths by which pickles written with mpijax 0.1.0 name their classes."""
