"""The state that ``Moments`` keeps for one leaf, how it is merged, and its derivatives.

The tangents of a state's mean and variance are divided by the state's weight. That is no way to
pass on the derivative of a batch whose weight is zero, or so small that its share of the total
underflows. So a state also carries tangents that are not divided, those of the two sums

    sum(w * (x - mean))    and    sum(w * (|x - mean|² - variance))

in which the mean and the variance are held fixed. They travel as the tangents of the rounding
errors, ``mean.lost`` and ``variance.lost``, which have no derivatives of their own. A merge uses
them for a state whose share is negligible, and uses the ordinary tangents otherwise.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._arrays.compensated import two_sum
from .._arrays.scaling import (
    exponent_of,
    lowest_exponent,
    scaled,
    scaled_far,
    split_exponent,
    weighted,
    with_common_exponent,
)
from .._primitive.modes import strict_modes_off
from .._summaries.moment_tangents import Perturbation
from .._summaries.records import ScaledResult, Summary, unless_zero
from .._summaries.spread import Spread, SpreadResult


class _Compensated(NamedTuple):
    """A compensated sum: its rounded ``value``, and the rounding error ``lost`` so far.

    Without compensation, a float32 sum stops growing after enough updates.
    """

    value: Array
    lost: Array

    def plus(self, term: Array) -> "_Compensated":
        return _Compensated(*two_sum(self.value, term + self.lost))

    def minus(self, other: "_Compensated") -> Array:
        return (self.value - other.value) + (self.lost - other.lost)


def _stored_variance(value: Array, exponent: Array) -> _Compensated:
    """Returns the variance ``value * 2**exponent`` in the form that ``_Running`` describes."""
    plain = scaled_far(value, exponent)
    reduced = scaled_far(value, exponent - jnp.finfo(value.dtype).maxexp)
    return _Compensated(plain, jnp.where(jnp.isinf(plain) & jnp.isfinite(reduced), reduced, 0))


class _Running(NamedTuple):
    """The total weight, mean and variance (with ddof 0) of one leaf's samples so far.

    A variance that overflows may fit again after a merge with heavier samples. Its ``value`` is
    then infinite, and its ``lost`` holds the variance divided by ``2**maxexp`` of the dtype.
    """

    weight: _Compensated
    mean: _Compensated
    variance: _Compensated

    @staticmethod
    def of(spread: SpreadResult) -> "_Running":
        weight, mean = (_Compensated(x, jnp.zeros_like(x)) for x in (spread.weight, spread.mean))
        return _Running(weight, mean, _stored_variance(spread.deviation, spread.exponent))

    def scaled_variance(self) -> ScaledResult:
        """Returns the variance, with an even exponent that is zero unless it overflows."""
        value, lost = self.variance
        overflows, top = jnp.isinf(value) & (lost != 0), jnp.finfo(value.dtype).maxexp
        return ScaledResult(
            jnp.where(overflows, jnp.int32(top), 0),
            jnp.where(overflows, lax.stop_gradient(lost), value),
        )

    @jax.jit
    def merge(self, other: "_Running") -> "_Running":
        """Returns the moments of both sets of samples together."""
        if self.mean.value.shape != other.mean.value.shape:
            raise ValueError(
                f"mpijax: these moments are of samples of shape {self.mean.value.shape}, not "
                f"{other.mean.value.shape}. The layout is (samples, ...); pass a single sample "
                "as x[None]."
            )
        return _merge_pair(jax.tree.map(lambda *pair: jnp.stack(pair), self, other))

    @strict_modes_off()
    def nan_if_empty(self, field: _Compensated) -> Array:
        return jnp.where(self.weight.value == 0, jnp.nan, field.value)

    def summary(self) -> "_States":
        return _States(jax.tree.map(lambda field: field[None], self))


def _tangent_of_merge(divided: Perturbation, undivided: Perturbation, result: _Running) -> _Running:
    """Returns the tangent of ``result``.

    ``divided`` yields the ordinary tangents, and ``undivided`` the tangents of the two sums.
    """
    weight, mean, variance = result.weight.value, result.mean.value, result.scaled_variance()
    mantissa, exponent = split_exponent(jnp.where(weight == 0, 1, weight))
    total, one = ScaledResult(exponent, mantissa), ScaledResult(0, jnp.ones_like(weight))
    fixed_mean, fixed_variance = lax.stop_gradient((mean, variance))
    return _Running(
        _Compensated(divided.of_weight(), jnp.zeros_like(weight)),
        _Compensated(divided.of_mean(mean, total), undivided.of_mean(fixed_mean, one)),
        _Compensated(
            divided.of_variance(mean, variance, total),
            undivided.of_variance(fixed_mean, fixed_variance, one),
        ),
    )


class _RunningSummary(Summary):
    """A ``Spread`` whose result is a ``_Running``."""

    op = Spread.op

    def spread(self) -> Spread:
        raise NotImplementedError

    def record(self) -> Array:
        return self.spread().record()

    def unpack(self, record: Array) -> _Running:
        return _Running.of(self.spread().unpack(record))


class Batch(_RunningSummary):
    """The moments of the rows of ``x``. The weights broadcast against ``x``, and None means 1."""

    x: Array
    weights: Array | None

    def spread(self) -> Spread:
        return Spread(self.x, (0,), self.weights)

    def tangent(self, dots: "Batch", result: _Running) -> _Running:
        weights = () if self.weights is None else (self.weights,)
        change = Perturbation((0,), self.x, unless_zero(dots.x), weights, unless_zero(dots.weights))
        return _tangent_of_merge(change, change, result)


class _States(_RunningSummary):
    """The moments of the samples behind several states, which are stacked along the first axis."""

    states: _Running

    def spread(self) -> Spread:
        """Treats each state as one sample with a variance of its own."""
        weight, mean, _ = self.states
        return Spread(mean.value, (0,), weight.value, within=self.states.scaled_variance())

    def tangent(self, dots: "_States", result: _Running) -> _Running:
        w, x, v = self.states.weight.value, self.states.mean.value, self.states.scaled_variance()
        dw, dx, dv = dots.states.weight.value, dots.states.mean, dots.states.variance
        fixed_x, fixed_v = lax.stop_gradient((x, v))
        undivided = Perturbation(
            (0,),
            fixed_x,
            unless_zero(dx.lost),
            (),
            unless_zero(dw),
            (),
            fixed_v,
            unless_zero(dv.lost),
        )
        share = exponent_of(w) - exponent_of(result.weight.value)
        is_negligible = (w == 0) | (share < lowest_exponent(w.dtype) // 4)

        def choose(if_negligible: Any, otherwise: Any) -> Array:
            return jnp.where(is_negligible, if_negligible, otherwise)

        def chosen(dot: Any) -> Array | None:
            value, lost = map(unless_zero, dot)
            if value is None and lost is None:
                return None
            return choose(0 if lost is None else lost, 0 if value is None else value)

        divided = undivided._replace(
            x=choose(fixed_x, x),
            dx=chosen(dx),
            weights=(choose(1, w),),
            within=ScaledResult(v.exponent, choose(fixed_v.value, v.value)),
            dv=chosen(dv),
        )
        return _tangent_of_merge(divided, undivided, result)


@jax.custom_jvp
def _merge_pair(pair: _Running) -> _Running:
    """Merges two states that are stacked along the first axis, with compensated sums."""
    # Update the mean that has more weight. Starting from the lighter mean, which may be far larger,
    # could round the heavier mean away. If neither state has weight, prefer the second mean to the
    # zero of a state without samples.
    weights = abs(pair.weight.value)
    swap = (weights[1] > weights[0]) | ((weights[0] == 0) & (pair.mean.value[0] == 0))
    heavy, light = (
        jax.tree.map(lambda both, i=i: jnp.where(swap, both[1 - i], both[i]), pair) for i in (0, 1)
    )
    weight = heavy.weight.plus(light.weight.value).plus(light.weight.lost)
    total = jnp.where(weight.value == 0, 1, weight.value)
    exponent = exponent_of(total)
    divisor = scaled(total, -exponent)

    def share(part: _Running, of: Array) -> Array:
        """Returns ``of`` times the fraction of the total weight that ``part`` holds."""
        return weighted(of, part.weight.value, exponent) / divisor.astype(of.dtype)

    gap = light.mean.minus(heavy.mean)
    mean = heavy.mean.plus(share(light, gap))
    between = share(light, gap), share(heavy, gap).conj()
    step = share(light, light.variance.minus(heavy.variance)) + (between[0] * between[1]).real
    variance = heavy.variance.plus(step)

    # The differences above are not finite for infinite or huge values. Use plain weighted means
    # then, and for the variance keep an exponent beside each term.
    plain_mean = share(heavy, heavy.mean.value) + share(light, light.mean.value)
    mean = mean._replace(value=jnp.where(jnp.isfinite(mean.value), mean.value, plain_mean))

    def term(a: Array, b: Array, more: Any) -> tuple[Array, Array]:
        (a, a_exponent), (b, b_exponent) = split_exponent(a), split_exponent(b)
        return (a * b).real, a_exponent + b_exponent + more

    terms = [term(*between, 0)]
    for part in (heavy, light):
        size, value = part.scaled_variance()
        terms.append(term(part.weight.value, value / (2 * divisor), size + 1 - exponent))
    values, unit = with_common_exponent(*terms)
    plain_variance = _stored_variance(values[0] + values[1] + values[2], unit)
    is_finite = jnp.isfinite(variance.value)
    variance = jax.tree.map(functools.partial(jnp.where, is_finite), variance, plain_variance)
    return _Running(weight, mean, variance)


def _merge_pair_jvp(primals: Any, tangents: Any) -> tuple[_Running, _Running]:
    result = _merge_pair(*primals)
    with strict_modes_off():
        return result, _States(*primals).tangent(_States(*tangents), result)


_merge_pair.defjvp(_merge_pair_jvp, symbolic_zeros=True)
