"""Pytrees and arrays, as they are before and after they travel."""
