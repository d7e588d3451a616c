"""The bootstrap filter of `particles` on the volatility model."""

import json
import sys
import time

import numpy as np
import particles
from particles import state_space_models as ssm

y, n, p = json.load(sys.stdin)
model = ssm.StochVol(mu=2 * np.log(p["beta"]), rho=p["phi"], sigma=p["sigma"])
for size in (100, n):  # the first run compiles its resampler
    began = time.perf_counter()
    run = particles.SMC(fk=ssm.Bootstrap(ssm=model, data=np.array(y)), N=size)
    run.run()
print(json.dumps([run.logLt, time.perf_counter() - began]))
