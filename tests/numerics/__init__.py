"""Reductions, statistics and solvers, against independent answers."""
