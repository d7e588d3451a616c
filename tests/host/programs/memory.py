"""Each job's measured peak, and whether it is refused with a little less room, or with more."""

import json
from pathlib import Path

import fastcmv as fc
from fastcmv._kernels import memory

drawn = []


class Counted:
    """A law that counts its draws."""

    def __init__(self, *shape):
        self.shape = shape

    def __deepcopy__(self, _):
        return self

    def rvs(self, size, random_state):
        drawn.append(size[0])
        return random_state.normal(size=size + self.shape)


PARTS = {"drift": lambda x, m: m.mean - x, "diffusion": 1.0, "measure": {"mean": fc.Mean()}}
SCALAR = fc.Model(**PARTS, sensor=lambda x: x, initial=Counted())
VECTOR = fc.Model(diffusion=(1.0, 1.0, 1.0), sensor=lambda x: x[0], initial=Counted(3))
DATA = fc.Observations.from_increments([0.1, 0.2, 0.0], dt=0.1)
OPTIONS = {"seed": 1, "ess_threshold": 1}


def stream(model, n):
    live = fc.Filter(model, n, **OPTIONS)
    live.update(DATA)
    live.update(DATA)


JOBS = {
    "run_filter": lambda n: fc.run_filter(SCALAR, DATA, n, **OPTIONS),
    "vector": lambda n: fc.run_filter(VECTOR, DATA, n, **OPTIONS),
    "Filter": lambda n: stream(VECTOR, n),
    "term": lambda n: fc.run_filter(SCALAR, DATA, n, record={"q": fc.Quantile(0.5)}, **OPTIONS),
    "run_many": lambda n: fc.run_many([(VECTOR, DATA, n // 20, OPTIONS)] * 20),
    "simulate": lambda n: fc.simulate(SCALAR, 0.2, 0.1, n_particles=n, **OPTIONS),
    "smooth": lambda n: fc.smooth(SCALAR, DATA, n, lag=2, **OPTIONS),
    "study": lambda n: fc.studies.convergence_in_particles(
        SCALAR, DATA, [n // 100, n // 50], reference=n // 40, n_times=1, seed=1
    ),
}
N = 2**21


def peak_of(job):
    job(2000)  # compiles
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory._bytes_in("status", "VmRSS")
    job(N)
    return memory._bytes_in("status", "VmHWM") - before


def outcome(job, room):
    capacity = memory._bytes_in("status", "VmRSS") + room
    real = memory._capacity
    memory._capacity = lambda: capacity
    drawn.clear()
    try:
        job(N)
    except ValueError as error:
        assert "more memory" in str(error)
        return "refused" if sum(drawn) < N / 8 else "refused after drawing"
    finally:
        memory._capacity = real
    return "accepted"


found = {}
for name, job in JOBS.items():
    peak = peak_of(job)
    # An order statistic claims the room that its worst cloud would need.
    ample = 2.5 if name == "term" else 1.6
    found[name] = [outcome(job, 0.85 * peak), outcome(job, ample * peak)]
print(json.dumps(found))
