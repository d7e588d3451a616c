import numpy as np

import fastcmv as fc
from tests import oracles

PARAMS = {"kappa": 1.3, "sigma": 0.8, "c": 0.9, "x0": 0.3}
MODEL = fc.models.Benes(**PARAMS)
DY = np.random.default_rng(1).normal(0.03, 0.4, 12)
DATA = fc.Observations.from_increments(DY, dt=0.2, t0=5)


def test_the_closed_form_agrees_with_the_oracle():
    np.testing.assert_allclose(MODEL.exact(DATA)[:3], oracles.benes(DY, 0.2, **PARAMS), atol=1e-12)


def test_the_filter_matches_the_closed_form():
    runs = [fc.run_filter(MODEL, DATA, 20_000, seed=seed) for seed in range(20)]
    for name, exact in MODEL.exact(DATA)._asdict().items():
        oracles.assert_within_error([getattr(run, name) for run in runs], exact)
