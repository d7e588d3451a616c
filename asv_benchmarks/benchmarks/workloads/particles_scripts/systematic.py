"""Systematic resampling by `particles`."""

import json
import sys
import timeit

import numpy as np
from particles.resampling import systematic

(n,) = json.load(sys.stdin)
weights = np.random.default_rng(0).random(n)
weights /= weights.sum()
answer = systematic(weights)[:: n // 10].tolist()
print(json.dumps([answer, min(timeit.repeat(lambda: systematic(weights), number=1, repeat=7))]))
