"""Monte Carlo statistics. Each gives the answer of one process holding all ranks' samples."""

from .chains import ChainStats, chain_stats
from .diagnostics import ess, mcse, rhat
from .importance import ImportanceStats, importance_stats
from .moments import Moments
from .pareto import psis
from .quantiles import quantile
from .resampling import resample

__all__ = [
    "ChainStats",
    "ImportanceStats",
    "Moments",
    "chain_stats",
    "ess",
    "importance_stats",
    "mcse",
    "psis",
    "quantile",
    "resample",
    "rhat",
]
