"""Monte Carlo statistics. Each gives the answer of one process holding all ranks' samples."""

from .chains import ChainStats, chain_stats
from .derivation import DerivedStats, derived
from .diagnostics import ess, mcse, rhat
from .importance import ImportanceStats, importance_stats
from .moments import Moments
from .pareto import psis
from .quantiles import quantile
from .resampling import resample
from .running import RunningChains

__all__ = [
    "ChainStats",
    "DerivedStats",
    "ImportanceStats",
    "Moments",
    "RunningChains",
    "chain_stats",
    "derived",
    "ess",
    "importance_stats",
    "mcse",
    "psis",
    "quantile",
    "resample",
    "rhat",
]
