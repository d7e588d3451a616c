"""Particle marginal Metropolis-Hastings of `particles` on the volatility model."""

import json
import sys
import time

import numpy as np
from particles import distributions, mcmc
from particles.state_space_models import StochVol

y, n, p, iterations = json.load(sys.stdin)
# Its mu is 2 log beta.
laws = {
    "mu": distributions.Normal(0.0, 2.0),
    "rho": distributions.Uniform(0.0, 1.0),
    "sigma": distributions.LogNormal(-2.0, 1.0),
}
prior = distributions.StructDist(laws)
start = np.array([(2 * np.log(p["beta"]), p["phi"], p["sigma"])], dtype=prior.dtype)
steps = np.diag([0.3, 0.004, 0.025]) ** 2
for count in (1, iterations + 1):  # the first run compiles its resampler
    began = time.perf_counter()
    run = mcmc.PMMH(
        count, ssm_cls=StochVol, prior=prior, data=np.array(y), Nx=n, theta0=start, rw_cov=steps
    )
    run.run()
seconds = time.perf_counter() - began
print(json.dumps([np.mean(run.chain.lpost - prior.logpdf(run.chain.theta)), seconds]))
