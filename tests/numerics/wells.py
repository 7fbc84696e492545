"""Harmonic wells with known answers, as inputs for MBAR."""

import numpy as np

CENTRES = np.array([0.5, 0.0, 1.0, 1.8, 2.5])
STIFFNESS = np.array([3.0, 1.0, 2.0, 4.0, 1.5])
# The first state and one other have no samples.
COUNTS = np.array([0, 7000, 5000, 0, 9000])


def energies(x, centres=CENTRES, stiffness=STIFFNESS):
    return stiffness * (x[..., None] - centres) ** 2 / 2


def exact_free_energies(stiffness=STIFFNESS):
    return np.log(stiffness / STIFFNESS[0]) / 2


def draw(counts=COUNTS, centres=CENTRES, stiffness=STIFFNESS):
    """Returns independent samples, sorted by state, and the state of each."""
    state = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(0).normal(size=len(state))
    return centres[state] + noise / np.sqrt(stiffness[state]), state


def target(x):
    """The energy in a well at 1.2 with the stiffness 2, which is not among the states."""
    return (x - 1.2) ** 2
