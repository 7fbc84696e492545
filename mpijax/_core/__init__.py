"""Keeps old pickles loading: mpijax 0.1.0 wrote class names under ``mpijax._core``."""
