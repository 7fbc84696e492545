"""Monte Carlo statistics of samples that are split over the ranks.

Each function returns what one process would compute from the samples of all ranks, but no rank ever
holds all the samples. Ranks may hold different numbers of samples, or none.
"""

from .chains import ChainStats, chain_stats, mcse
from .derivation import DerivedStats, derived
from .diagnostics import ess, rhat
from .importance import ImportanceStats, importance_stats
from .moments import Moments
from .multistate import MBAR, MBARStats, mbar
from .pareto import psis
from .population import Population
from .population_stats import PopulationStats
from .quantiles import quantile
from .resampling import resample
from .running import RunningChains

__all__ = [
    "MBAR",
    "ChainStats",
    "DerivedStats",
    "ImportanceStats",
    "MBARStats",
    "Moments",
    "Population",
    "PopulationStats",
    "RunningChains",
    "chain_stats",
    "derived",
    "ess",
    "importance_stats",
    "mbar",
    "mcse",
    "psis",
    "quantile",
    "resample",
    "rhat",
]
