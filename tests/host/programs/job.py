"""The model and the run that the host programs share."""

import hashlib

import numpy as np

import fastcmv as fc

N = 20_000  # enough for four threads


def build(pull=0.5):
    return fc.Model(
        drift=lambda x, m, p: -p.theta * x + pull * m.mean,
        diffusion=0.6,
        sensor=lambda x: x,
        initial=0.0,
        measure={"mean": fc.Mean()},
        params={"theta": 1.0},
    )


def data(steps=20):
    return fc.Observations.from_increments(np.sin(np.arange(steps)) / 10, dt=0.01)


def digest(result):
    arrays = result.mean, result.var, result.log_mass, result.final.x
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()


def bits(model, seed=0):
    return digest(fc.run_filter(model, data(), N, seed=seed, ess_threshold=1))
