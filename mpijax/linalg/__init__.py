"""Linear algebra for vectors and matrices that are split over the ranks.

A vector is any pytree of arrays. Each rank holds its own part of the vector, which may be empty.
"""

from .grams import gram
from .jacobians import PartialDerivatives, log_jacobian
from .krylov import cg, gmres
from .least_squares import lstsq
from .reconfiguration import SRInfo, sr
from .solving import SolveInfo
from .vectors import norm, vdot

__all__ = [
    "PartialDerivatives",
    "SRInfo",
    "SolveInfo",
    "cg",
    "gmres",
    "gram",
    "log_jacobian",
    "lstsq",
    "norm",
    "sr",
    "vdot",
]
