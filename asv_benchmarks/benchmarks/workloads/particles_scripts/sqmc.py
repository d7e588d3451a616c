"""The quasi-Monte Carlo filter of `particles` on the volatility model, for several seeds."""

import json
import statistics
import sys
import time

import numpy as np
import particles
from particles import state_space_models as ssm

y, n, p, runs = json.load(sys.stdin)
model = ssm.StochVol(mu=2 * np.log(p["beta"]), rho=p["phi"], sigma=p["sigma"])
answers = []
seconds = []
for _ in range(runs):
    began = time.perf_counter()
    run = particles.SMC(fk=ssm.Bootstrap(ssm=model, data=np.array(y)), N=n, qmc=True)
    run.run()
    seconds.append(time.perf_counter() - began)
    answers.append(run.logLt)
print(json.dumps([answers, statistics.median(seconds)]))
