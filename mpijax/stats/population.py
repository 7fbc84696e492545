"""A population of weighted particles that is split over the ranks, for sequential Monte Carlo."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from .._arrays.compensated import add_compensated
from .._arrays.leaves import PyTree, as_arrays, widened
from .._primitive.eager import public
from .._primitive.modes import strict_modes_off
from .._spmd.axes import AxisComm, as_varying, choose, sum_before, varying_axes
from .._spmd.global_arrays import Arguments, local_unless_global
from .._spmd.splits import Rows
from .._summaries.samples import as_array, as_real
from ..collectives import allgather
from ..comm import CommLike
from ._genealogy import Generation, History, next_generation
from ._layout import as_rows, check_method, check_no_keys
from ._particle_weights import batched_with, find_step, without_offset
from .population_stats import PopulationStats, population_stats
from .resampling import METHODS, check_key


def _row_specs(specs: Arguments) -> "Population":
    """Returns the specs of a new population, whose arrays are split like the particles' rows."""
    first = jax.tree.leaves(specs["particles"])[:1]
    rows: Any = PartitionSpec(*(entry for spec in first for entry in tuple(spec)[:1]))
    return Population(specs["particles"], *[rows] * 6)


def _as_option(value: Any, argument: str) -> Any:
    """Returns one real number. A Python number stays one, so that tracing can check its range."""
    return (
        float(value)
        if isinstance(value, numbers.Real)
        else lax.stop_gradient(as_real(value, argument))
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Population:
    """Weighted particles with their genealogy and the running log Z, for sequential Monte Carlo.

    Create it with ``Population.of``. It is immutable, so its methods return new objects. It is a
    pytree, so it can be the carry of a loop. Every leaf has one row for each of this rank's
    particles, so one ``PartitionSpec`` describes a whole population.

    Attributes:
        particles: This rank's particles, a pytree of arrays of shape (particles, ...).
        log_weights: Their log weights, which are not normalised. Resampling sets them to zero.
        ancestors: For each particle, the index of the first particle that it descends from. The
            first particles are numbered through all ranks, in rank order.

    Examples:
        On two ranks, as rank 0 sees it. Only the last particle of rank 1 keeps any weight:

        >>> x = jnp.arange(2.0) + 2 * mpijax.rank()
        >>> population = mpijax.stats.Population.of(x).reweight(jnp.where(x == 3, 0, -jnp.inf))
        >>> population = population.resample(jax.random.key(0))
        >>> population.ancestors.tolist()
        [3, 3]
        >>> population.stats()
        log Z = -1.4 ± 0.9 [ESS=4, ancestors=1] (unreliable)
    """

    particles: PyTree
    log_weights: Array
    ancestors: Array
    # This is the rounding error of `log_weights`; see `Generation`.
    _lost: Array
    # These are the fields of a `History`.
    _log_z: Array
    _gains: Array
    _squares: Array

    @staticmethod
    @public(sharding=Rows(("particles",), like=_row_specs))
    def of(particles: PyTree, *, comm: CommLike = None) -> "Population":
        """Starts a population with equal weights, in which each particle is its own ancestor.

        Args:
            particles: This rank's independent draws from the first distribution, a pytree of arrays
                of shape (particles, ...). A rank may have none.
            comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
                program the arrays' mesh. Pass the same one to the other methods.

        Returns:
            The population, with a log Z of zero. Its weights have JAX's default float dtype.

        Raises:
            ValueError: If the arrays have different numbers of rows, or there is no array.

        Communication:
            Collective: one allgather of each rank's number of particles.
        """
        particles, comm = as_arrays(particles, "particles"), choose(comm)
        shapes = [leaf.shape for leaf in jax.tree.leaves(particles)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise ValueError(
                f"mpijax: particles has arrays of shapes {shapes}, but needs arrays of shape "
                "(particles, ...) with the same number of rows. Pass x[:0] on a rank without any."
            )
        rows = shapes[0][0]
        ancestors = sum_before(allgather(rows, comm=comm), comm) + jnp.arange(rows)
        # Hide the constants from XLA, which would take many seconds to fold their cumulative sums.
        zeros, ancestors = lax.optimization_barrier((jnp.zeros(rows), ancestors))
        population = Population(particles, zeros, ancestors, *[zeros] * 4)
        if not isinstance(comm, AxisComm):
            return population
        # Give all leaves the type that they have after resampling, as the carry of a loop needs.
        axes = set(comm).union(*map(varying_axes, jax.tree.leaves(particles)))
        return jax.tree.map(lambda leaf: as_varying(leaf, axes), population)

    @local_unless_global
    @strict_modes_off()
    def reweight(self, log_increment: Array) -> "Population":
        """Multiplies the weights by ``exp(log_increment)``.

        Args:
            log_increment: Real numbers of shape (particles,). ``-inf`` takes all weight from a
                particle. NaN or ``+inf`` makes all later estimates NaN.

        Returns:
            The population with the new weights.

        Raises:
            TypeError: If ``log_increment`` is complex.
            ValueError: If ``log_increment`` has another shape.

        Communication:
            None.
        """
        log_increment = self._for_each_particle(log_increment, "log_increment")
        log_weights, lost = add_compensated(self.log_weights, self._lost, log_increment)
        return dataclasses.replace(self, log_weights=log_weights, _lost=lost)

    @local_unless_global
    @strict_modes_off()
    def replace(self, particles: PyTree) -> "Population":
        """Replaces the particles by moved ones, which keep their weights and their ancestors.

        Args:
            particles: A pytree of arrays of shape (particles, ...), in the same order as before.

        Returns:
            The population with the new particles.

        Raises:
            ValueError: If ``particles`` lacks a row for each weight.

        Communication:
            None.
        """
        return dataclasses.replace(self, particles=as_rows(particles, self._rows, "particles"))

    @public("method", sharding=Rows(("self",), like="self", constants=("threshold",)))
    def resample(
        self,
        key: Array,
        *,
        threshold: float | Array = 1.0,
        method: str = "systematic",
        comm: CommLike = None,
    ) -> "Population":
        """Draws new particles by their weights over all ranks, if the ESS is below a threshold.

        Each rank keeps its number of particles. The mean weight goes into the running log Z. If the
        weights are NaN or all zero, nothing changes, and ``stats`` reports them.

        Args:
            key: One random key. Rank 0's key is used, and the other ranks' keys are ignored.
            threshold: The share of the particles, from 0 to 1, that the effective sample size must
                be below. It may be traced, and must be the same on all ranks.
            method: ``"systematic"``, ``"stratified"`` or ``"multinomial"``, the same on all ranks.
            comm: A communicator, a mesh, or mesh axes, as for ``of``.

        Returns:
            The new population with equal weights, or else the same population.

        Raises:
            TypeError: If ``key`` is not one random key.
            ValueError: If the method is unknown.
            jax.errors.JaxRuntimeError: On all ranks, if ``threshold`` is out of range.

        Communication:
            Collective: two allreduces (three for ``"multinomial"``) and two allgathers of a few
            numbers, and an alltoallv. Only particles with offspring on another rank travel.
        """
        check_method(method, METHODS)
        check_key(key)
        share = _as_option(threshold, "threshold")
        is_valid, share = (share >= 0) & (share <= 1), jnp.asarray(share, self.log_weights.dtype)
        new = next_generation(key, self._generation, share, is_valid, method, choose(comm))
        return Population(new.particles, new.log_w, new.ancestors, new.lost, *new.history)

    @public(sharding=Rows(("self", "log_likelihood"), constants=("ess_fraction", "most")))
    def next_step(
        self,
        log_likelihood: Array,
        *,
        ess_fraction: float | Array = 0.5,
        most: float | Array = 1.0,
        comm: CommLike = None,
    ) -> Array:
        """Finds the rise in inverse temperature at which the ESS falls to a share of the particles.

        The effective sample size is that after ``reweight(step * log_likelihood)``. If it is no
        higher than that share even for the smallest step, the step keeps that share of it instead.
        So a loop always advances, whether or not it resamples.

        Args:
            log_likelihood: Real numbers of shape (particles,), which may be ``-inf``.
            ess_fraction: The share, above 0 and below 1.
            most: The largest step, usually ``1 - beta``. It and ``ess_fraction`` may be traced, and
                must be the same on all ranks.
            comm: A communicator, a mesh, or mesh axes, as for ``of``.

        Returns:
            The step, the same on all ranks and without a derivative. It is exactly ``most`` if that
            keeps the share. It is NaN if an input is NaN or ``+inf``, or no weight would be left.

        Raises:
            TypeError: If ``log_likelihood`` is complex.
            ValueError: If ``log_likelihood`` has another shape.
            jax.errors.JaxRuntimeError: On all ranks, if ``ess_fraction`` or ``most`` is out of
                range.

        Communication:
            Collective: 33 allreduces of a few numbers, or 65 with ``jax_enable_x64``.
        """
        slopes, comm = self._for_each_particle(log_likelihood, "log_likelihood"), choose(comm)
        sources = self, slopes
        log_w, slopes = batched_with(sources, lax.stop_gradient((self.log_weights, slopes)))
        share, limit = _as_option(ess_fraction, "ess_fraction"), _as_option(most, "most")
        # A NaN in `most` is no error, because it comes from an earlier step that reported NaN.
        is_valid = (share > 0) & (share < 1) & ((limit >= 0) | (limit != limit))
        share, limit = jnp.asarray(share, log_w.dtype), jnp.asarray(limit, log_w.dtype)
        _, log_w = without_offset("Population.next_step", sources, log_w, self._lost, comm)
        return find_step(log_w, slopes, share, limit, is_valid, comm)

    @public(sharding=Rows(("self", "values")))
    def stats(self, values: PyTree = None, *, comm: CommLike = None) -> PopulationStats:
        """Estimates log Z and weighted means, with errors from the genealogy.

        The errors include the correlation between particles that have the same ancestor. ``log_z``
        and the means are differentiable, and the errors count as constants.

        Args:
            values: A pytree of arrays of shape (particles, ...) to average, or None. The values of
                a particle without weight are ignored.
            comm: A communicator, a mesh, or mesh axes, as for ``of``.

        Returns:
            A ``PopulationStats``, whose means and their errors have the shape (...). All ranks get
            the same result. If all weights are zero, ``log_z`` is ``-inf``, and the means and the
            errors are NaN.

        Raises:
            TypeError: If ``values`` holds random keys.
            ValueError: If ``values`` lacks a row for each particle.

        Communication:
            Collective: three allreduces and an allgather, of a few numbers for each observable.
        """
        values = as_rows(values, self._rows, "values")
        check_no_keys(values)
        return population_stats(self._generation, jax.tree.map(widened, values), choose(comm))

    @property
    def _rows(self) -> int:
        if jnp.ndim(self.log_weights) != 1:
            raise ValueError(
                f"mpijax: the population's log_weights have shape {jnp.shape(self.log_weights)}, "
                "but must be (particles,). Use jax.vmap for a batch of populations."
            )
        return len(self.log_weights)

    @property
    def _generation(self) -> Generation:
        history = History(self._log_z, self._gains, self._squares)
        arrays = Generation(self.particles, self.log_weights, self._lost, self.ancestors, history)
        return as_rows(arrays, self._rows, "particles")

    def _for_each_particle(self, value: Any, argument: str) -> Array:
        """Returns an argument that has one real number for each particle, in the weights' dtype."""
        value = as_array(value, argument)
        if value.shape != (self._rows,):
            raise ValueError(
                f"mpijax: {argument} has shape {value.shape}, but must be ({self._rows},), with "
                "one number for each particle. Sum it over any other axes."
            )
        if jnp.iscomplexobj(value):
            raise TypeError(f"mpijax: {argument} must be real; put a phase into the values instead")
        return value.astype(self.log_weights.dtype)

    def __repr__(self) -> str:
        shape = getattr(self.log_weights, "shape", None)
        return "Population(...)" if shape is None else f"Population(log_weights of shape {shape})"
