"""Backward sampling by one Metropolis step, which `particles` recommends, with N paths."""

import json
import sys
import time

import numpy as np
import particles
from particles import state_space_models as ssm

y, n, p = json.load(sys.stdin)
level = 2 * np.log(p["beta"])
model = ssm.StochVol(mu=level, rho=p["phi"], sigma=p["sigma"])
for size in (100, n):  # the first run compiles its resampler
    began = time.perf_counter()
    run = particles.SMC(fk=ssm.Bootstrap(ssm=model, data=np.array(y)), N=size, store_history=True)
    run.run()
    mean = [x.mean() - level for x in run.hist.backward_sampling_mcmc(size)]
print(json.dumps([mean, time.perf_counter() - began]))
