"""The guided filter of `particles`, with the optimal proposal of a linear model."""

import json
import sys
import time

import numpy as np
import particles
from particles import kalman, state_space_models

y, n, kept, noise = json.load(sys.stdin)
eye = np.eye(len(y[0]))
model = kalman.MVLinearGauss(F=kept * eye, G=eye, covX=eye, covY=noise**2 * eye, cov0=eye)
for rows in (5, len(y)):  # the first run compiles its resampler
    guided = state_space_models.GuidedPF(ssm=model, data=np.array(y[:rows]))
    began = time.perf_counter()
    run = particles.SMC(fk=guided, N=n, ESSrmin=0.5 if rows > 5 else 1.0)
    run.run()
print(json.dumps([run.logLt, time.perf_counter() - began]))
