"""Linear algebra of vectors that are split over the ranks. A vector is any pytree of arrays."""

from .krylov import cg, gmres
from .least_squares import lstsq
from .solving import SolveInfo
from .vectors import norm, vdot

__all__ = ["SolveInfo", "cg", "gmres", "lstsq", "norm", "vdot"]
