"""The multistate Bennett acceptance ratio, MBAR (Shirts and Chodera, 2008), and its results."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .._arrays.leaves import PyTree
from .._primitive.modes import strict_modes_off
from .._spmd.axes import MESHES, AxisComm, choose
from .._spmd.global_arrays import local_mesh, local_unless_global
from ..comm import Comm, CommLike, world
from . import _printing
from ._mbar_calls import _expectation, _free_energy, _log_weights, _mbar, as_energies
from ._mbar_fit import Samples, Solution


class MBARStats(NamedTuple):
    """The result of ``MBAR.free_energy`` and of ``MBAR.expectation``.

    Attributes:
        mean: The estimate. For a pytree of values, it is a pytree too.
        error_of_mean: The standard error of ``mean``, which includes that of the free energies.
        ess: Kish's effective sample size of the target's weights, ``1 / sum(p²)``.
        reliable: One boolean. It is False if the samples are too few to trust the errors.
    """

    mean: PyTree
    error_of_mean: PyTree
    ess: Array
    reliable: Array

    def __repr__(self) -> str:
        if not _printing.printable(*jax.tree.leaves(self)):
            return _printing.by_field(self)
        return _printing.with_errors(*self[:2]) + _printing.unless_reliable(self.reliable)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class MBAR:
    """The result of ``mbar``: free energies, and the means to reweight the samples to any state.

    It is a pytree, and can be pickled. The properties are the same on all ranks. It also holds this
    rank's ``u``, without copying it, and three numbers for each of this rank's samples.
    """

    _solution: Solution
    _u: Array
    _samples: Samples
    # This is the fit's `comm` argument, or NotImplemented if pickling has lost it.
    _comm: Any = dataclasses.field(default=None, metadata={"static": True})

    @property
    def free_energies(self) -> Array:
        """The reduced free energy ``-log Z`` of each state, less that of the first state."""
        return self._solution.free_energies

    @property
    def covariance(self) -> Array:
        """The covariance C of ``free_energies``, of shape (states, states).

        The variance of ``f[j] - f[k]`` is ``C[j, j] + C[k, k] - 2 * C[j, k]``. The variance of a
        state that no overlap links to the first state is infinite.
        """
        return self._solution.covariance

    @property
    def overlap(self) -> Array:
        """Entry (j, k) is the mean probability, in state j, that a sample came from state k."""
        return self._solution.overlap

    @property
    def counts(self) -> Array:
        """The number of samples of each state, on all ranks."""
        return self._solution.counts

    @property
    def ess(self) -> Array:
        """Kish's effective sample size of the weights of all samples in each state."""
        return self._solution.ess

    @property
    def iterations(self) -> Array:
        """The number of iterations that the solver took."""
        return self._solution.iterations

    @property
    def converged(self) -> Array:
        """Whether the solver reached ``tol``, or the limit that rounding sets."""
        return self._solution.converged

    @property
    def reliable(self) -> Array:
        """Whether the solver converged, and the overlap and the chains suffice for the errors."""
        return self._solution.reliable

    def _chosen(self, comm: CommLike) -> CommLike:
        """Returns the communicator of a method's call, which by default is that of the fit."""
        if comm is not None:
            return comm
        if self._comm is NotImplemented:
            raise ValueError(
                "mpijax: this fit was made on a communicator that pickle cannot store. Pass a "
                "communicator of the same ranks as comm."
            )
        # A fit that has left its shard_map consists of global arrays.
        has_left = isinstance(self._comm, AxisComm) and local_mesh(self._samples)
        return None if has_left else self._comm

    def log_weights(self, u_target: Array, *, comm: CommLike = None) -> Array:
        """Computes the weights that turn the samples of all states into samples of a target state.

        Args:
            u_target: The reduced energy of each of this rank's samples in the target, with the
                shape of ``u[..., 0]``. It may be ``inf``. For state k of the fit, pass
                ``u[..., k]``.
            comm: A communicator, a mesh, or mesh axes. The default is that of the fit.

        Returns:
            This rank's log weights, with the shape of ``u_target``. The weights of all ranks add up
            to 1.

        Raises:
            ValueError: If ``u_target`` has the wrong shape.

        Communication:
            Collective: one allreduce of three numbers.
        """
        return _log_weights(self._samples, u_target, comm=self._chosen(comm))

    def free_energy(self, u_target: Array, *, comm: CommLike = None) -> MBARStats:
        """Estimates the reduced free energy of a target state, less that of the first state.

        Args:
            u_target: The reduced energy of each of this rank's samples in the target, as for
                ``log_weights``.
            comm: A communicator, a mesh, or mesh axes. The default is that of the fit.

        Returns:
            An ``MBARStats`` of scalars. All ranks get the same result.

        Raises:
            ValueError: If ``u_target`` has the wrong shape.

        Communication:
            Collective: three allreduces, the largest of one number for each state. For chains, it
            has up to 1,024 more, and a fourth follows.
        """
        parts = self._solution, self._u, self._samples
        return MBARStats(*_free_energy(*parts, u_target, comm=self._chosen(comm)))

    def expectation(self, values: PyTree, u_target: Array, *, comm: CommLike = None) -> MBARStats:
        """Estimates the means of observables in a target state.

        Args:
            values: This rank's real or complex values: a pytree of arrays whose shapes begin with
                that of ``u[..., 0]``. The values of a sample with an infinite ``u_target`` are
                ignored.
            u_target: The reduced energy of each of this rank's samples in the target, as for
                ``log_weights``.
            comm: A communicator, a mesh, or mesh axes. The default is that of the fit.

        Returns:
            An ``MBARStats``, whose means and errors are like ``values`` without the samples' axes.
            All ranks get the same result.

        Raises:
            ValueError: If ``values`` or ``u_target`` has the wrong shape.

        Communication:
            Collective: three allreduces, the largest of one number for each state and observable.
            For chains, it has up to 1,024 more for each observable, and a fourth follows.
        """
        parts = self._solution, self._u, self._samples
        return MBARStats(*_expectation(*parts, values, u_target, comm=self._chosen(comm)))

    def __reduce__(self) -> tuple[Any, ...]:
        comm = None if isinstance(self._comm, MESHES) else self._comm
        if isinstance(comm, Comm) and comm is not world():
            comm = NotImplemented
        return MBAR, (self._solution, self._u, self._samples, comm)

    def __repr__(self) -> str:
        if not _printing.printable(self.free_energies, self.covariance, self.reliable):
            return f"MBAR(free_energies={self.free_energies!r}, covariance={self.covariance!r})"
        errors = np.sqrt(np.diagonal(np.asarray(self.covariance), 0, -2, -1))
        text = _printing.with_errors(self.free_energies, errors)
        return f"f = {text}{_printing.unless_reliable(self.reliable)}"


@local_unless_global
def mbar(
    u: Array,
    state: Array,
    *,
    initial: Array | None = None,
    tol: float | Array | None = None,
    maxiter: int | None = None,
    comm: CommLike = None,
) -> MBAR:
    """Estimates the free energies of several states from the samples of all of them, by MBAR.

    State k has the density ``exp(-u_k(x))``, up to its normalising constant. States may differ in
    temperature, in a bias, or in any other way, and need not have samples. No sample leaves its
    rank, and no temporary array is as large as ``u``. Derivatives are implicit.

    If ``u`` has two axes, **the samples must be independent**. If it has three, they are Markov
    chains, and the errors count the correlations in time and between the chains.

    The results are NaN on all ranks, and neither ``converged`` nor ``reliable``, if an energy is
    NaN or ``-inf``, if a sample has an infinite energy in its own state, if an index in ``state``
    is out of range, or if no rank has a sample.

    Args:
        u: The reduced energy of each of this rank's samples in every state, of shape (samples,
            states) or (chains, draws, states). It may be ``inf``. Ranks may have different numbers
            of samples or chains, but the same number of draws.
        state: The index of the state that each sample was drawn from: integers of shape (samples,),
            or for chains (chains,) or (chains, draws).
        initial: A guess of the free energies, of shape (states,), the same on all ranks. By default
            the guess comes from the samples.
        tol: The solver stops once its next step changes no difference of free energies by more than
            this. The default is the square root of the machine epsilon. The result includes that
            step, so its error is far smaller. It must be the same on all ranks, and may be traced.
        maxiter: The largest number of iterations, the same on all ranks. The default is 500.
        comm: A communicator, a mesh, or mesh axes. The default is the world, or in a sharded
            program the arrays' mesh.

    Returns:
        An ``MBAR``, with at least single precision. Check its ``reliable``, because neither poor
        overlap nor a failure to converge raises.

    Raises:
        TypeError: If ``u`` is complex, or ``state`` does not hold integers.
        ValueError: If ``u``, ``state`` or ``initial`` has the wrong shape.

    Communication:
        Collective: one allreduce of about states² numbers in each iteration, and three more in all.
        For chains, one of those has up to 2,048 more numbers for each state, and a fourth follows.

    Examples:
        On two ranks, each of which samples one of two harmonic wells, as rank 0 sees it. The exact
        difference is log 2, or 0.69:

        >>> stiffness, own = jnp.array([1.0, 4.0]), mpijax.rank()
        >>> x = jax.random.normal(jax.random.key(own), (20_000,)) / jnp.sqrt(stiffness[own])
        >>> fit = mpijax.stats.mbar(stiffness * x[:, None] ** 2 / 2, jnp.full(len(x), own))
        >>> round(float(fit.free_energies[1]), 1), bool(fit.reliable)
        (0.7, True)
    """
    with strict_modes_off():
        u = as_energies(u)
    if isinstance(tol, float | int) and not tol >= 0:
        raise ValueError(f"mpijax: tol={tol} must not be negative or NaN; leave it at None")
    solution, samples = _mbar(u, state, initial, tol, maxiter, comm=comm)
    is_as_given = comm is None or isinstance(comm, MESHES)
    return MBAR(solution, u, samples, comm if is_as_given else choose(comm))
