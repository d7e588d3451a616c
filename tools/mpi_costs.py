"""Measure what a step exchanges, and project its cost to a cluster. Prints Markdown.

NUMBA_NUM_THREADS=1 mpiexec -n 2 python tools/mpi_costs.py
"""

import argparse
import math
import time
from typing import NamedTuple

import numpy as np
from mpi4py import MPI

import fastcmv as fc

STEPS = 40
DATA = fc.Observations.from_increments(0.1 * np.random.default_rng(1).normal(size=STEPS), dt=0.01)


class Counting(MPI.Intracomm):
    """Notes the bytes that this rank puts into each collective call."""

    def Allreduce(self, own, summed):
        self.calls.append(("sum", summed.nbytes))
        super().Allreduce(own, summed)

    def Allgather(self, own, rows):
        self.calls.append(("stack", own.nbytes))
        super().Allgather(own, rows)

    def Alltoall(self, sent, due):
        self.calls.append(("stack", sent.itemsize))
        super().Alltoall(sent, due)

    def Alltoallv(self, outgoing, incoming):
        self.calls.append(("particles", outgoing[0].nbytes))
        super().Alltoallv(outgoing, incoming)


class Cost(NamedTuple):
    """Of one step."""

    calls: float
    summed: float  # bytes
    stacked: float  # bytes from each rank
    moved: float  # bytes, for each particle of the cloud
    fixed: float  # seconds, with so few particles that they cost nothing
    per_particle: float  # seconds on one thread


def cases():
    def model(drift, **measure):
        return fc.Model(
            drift=drift, diffusion=0.6, sensor=lambda x: x, initial=1.0, measure=measure
        )

    mean = model(lambda x, m: 0.5 * m.mean - x, mean=fc.Mean())
    binned = model(lambda x, m: m.pull - x, pull=fc.Convolution(lambda r: np.exp(-r * r), 4096))
    return {
        "Mean": (mean, {"resample": None}),
        "Mean, resampled at every step": (mean, {"ess_threshold": 1.0}),
        "Mean and a Quantile": (mean, {"resample": None, "record": {"q": fc.Quantile(0.5)}}),
        "Convolution, 4096 bins": (binned, {"resample": None}),
    }


def seconds_a_step(comm, model, n, options):
    """The best of three updates. ``comm.calls`` then has the last one's calls."""
    comm.calls, best = [], math.inf
    live = fc.Filter(model, n, seed=1, comm=comm, progress=False, **options)
    for _ in range(3):
        comm.calls, began = [], time.perf_counter()
        live.update(DATA)
        best = min(best, time.perf_counter() - began)
    return comm.bcast(best / STEPS)


def measure(comm, model, n, options):
    fixed = seconds_a_step(comm, model, 512 * comm.size, options)
    whole = seconds_a_step(comm, model, n, options)
    calls = comm.calls
    summed, stacked, moved = (
        sum(size for kind, size in calls if kind == wanted) / STEPS
        for wanted in ("sum", "stack", "particles")
    )
    moved, per_particle = comm.allreduce(moved) / n, (whole - fixed) * comm.size / n
    return Cost(len(calls) / STEPS, summed, stacked, moved, fixed, per_particle)


def latency(comm, size, repeats=1000):
    array, began = np.zeros(size // 8), time.perf_counter()
    for _ in range(repeats):
        comm.Allreduce(MPI.IN_PLACE, array)
    return (time.perf_counter() - began) / repeats


def project(cost, given):
    """Seconds a step of computing, and of exchanging, with a rank on each node."""
    ranks, rounds = given.nodes, math.ceil(math.log2(given.nodes))
    computing = cost.per_particle * given.particles / (ranks * given.cores)
    size = 2 * cost.summed + ranks * cost.stacked + cost.moved * given.particles / ranks
    return computing, cost.fixed + cost.calls * rounds * given.latency + size / given.bandwidth


def report(costs, latencies, given, ranks):
    print(f"Measured on {ranks} ranks, N = {given.n:,}. For one step:\n")
    print("| Model | Calls | Summed, B | Gathered, B a rank | Moved, B a particle ", end="")
    print("| Fixed cost, µs | A particle, ns |\n" + "|---" * 7 + "|")
    for name, c in costs.items():
        print(f"| {name} | {c.calls:.0f} | {c.summed:.0f} | {c.stacked:.0f} ", end="")
        print(f"| {c.moved:.2g} | {c.fixed * 1e6:.0f} | {c.per_particle * 1e9:.2f} |")
    times = (f"{seconds * 1e6:.1f} µs for {size} B" for size, seconds in latencies.items())
    print(f"\nAn Allreduce takes {', '.join(times)}.\n")
    print(
        f"A projection, not a measurement: {given.particles:.0e} particles on {given.nodes} nodes. "
        f"It assumes {given.cores} cores a node that each keep the speed above, a latency of "
        f"{given.latency * 1e6:g} µs and {given.bandwidth / 1e9:g} GB/s a node.\n"
    )
    print("| Model | Computing, ms a step | Exchanging, ms a step |\n|---|---|---|")
    for name, cost in costs.items():
        print("| {} | {:.1f} | {:.2f} |".format(name, *(1e3 * t for t in project(cost, given))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=2**22, help="particles to measure with")
    parser.add_argument("--particles", type=float, default=1e10, help="particles to project to")
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--cores", type=int, default=64, help="of a node")
    parser.add_argument("--latency", type=float, default=2e-6, help="of the network, in seconds")
    parser.add_argument("--bandwidth", type=float, default=12.5e9, help="in bytes a second")
    given, comm = parser.parse_args(), Counting(MPI.COMM_WORLD)
    costs = {name: measure(comm, model, given.n, rest) for name, (model, rest) in cases().items()}
    latencies = {size: latency(MPI.COMM_WORLD, size) for size in (8, 2**14, 2**18)}
    if comm.rank == 0:
        report(costs, latencies, given, comm.size)


if __name__ == "__main__":
    main()
