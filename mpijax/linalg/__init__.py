"""Linear algebra for vectors and matrices that are split over the ranks.

A vector is any pytree of arrays. Each rank holds its own part of the vector, which may be empty.
"""

from .krylov import cg, gmres
from .least_squares import lstsq
from .solving import SolveInfo
from .vectors import norm, vdot

__all__ = ["SolveInfo", "cg", "gmres", "lstsq", "norm", "vdot"]
