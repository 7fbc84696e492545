"""Reads inputs from one pickle, and writes the results of pymbar to another.

It is a script, because pymbar changes JAX's settings in the process that imports it.
"""

import pickle
import sys

import numpy as np
import pymbar


def reference(u, state, values, u_target):
    fit = pymbar.MBAR(u.T, np.bincount(state, minlength=u.shape[1]), relative_tolerance=1e-13)
    differences = fit.compute_free_energy_differences()
    perturbed = fit.compute_perturbed_free_energies(np.stack([u[:, 0], u_target]))
    means = fit.compute_expectations(values, u_target)
    return {
        "free energies": differences["Delta_f"][0],
        "errors of differences": differences["dDelta_f"],
        "overlap": fit.compute_overlap()["matrix"],
        "ess": fit.compute_effective_sample_number(),
        "weights": fit.weights()[:, 3],
        "target": (perturbed["Delta_f"][0, 1], perturbed["dDelta_f"][0, 1]),
        "expectation": (means["mu"][0], means["sigma"][0]),
    }


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as inputs, open(sys.argv[2], "wb") as outputs:
        pickle.dump([reference(*case) for case in pickle.load(inputs)], outputs)
