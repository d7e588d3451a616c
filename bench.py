"""Time fastcmv beside its peers on the same work, and print the ratios.

    python bench.py                 the headline workloads
    python bench.py --all           every workload
    python bench.py linear w1       those whose names contain these words

A peer is timed only if its answer agrees with fastcmv's. Install the peers with
``pip install ".[bench]"``.
"""

import argparse
import os
import time
import warnings
from typing import Any

import numpy as np

from asv_benchmarks.benchmarks.workloads import Comparison, Job, Timed, Unavailable, comparisons

OPTIONS = {
    "baselines": "the folder that holds filter.c, the hand-written C",
    "data": "the folder of real data sets",
    "particles": "a Python that has the package particles",
}
HEADLINE = (
    "N = 2^20",
    "W1, different",
    "quantiles",
    "systematic",
    "volatility, N = 1000",
    "Filter.",
)
ROUNDS, SECONDS = 7, 1.0  # a job runs at most so often, and not again after so long in all


def once(job: Job) -> Timed:
    began = time.perf_counter()
    answer = job()
    return answer if isinstance(answer, Timed) else Timed(answer, time.perf_counter() - began)


def in_units(seconds: float) -> str:
    scale, unit = next(
        u
        for u in ((1e9, "ns"), (1e6, "us"), (1e3, "ms"), (1, "s"))
        if seconds * u[0] < 1e3 or u[0] == 1
    )
    return f"{seconds * scale:.3g} {unit}"


def compare(comparison: Comparison) -> tuple[str, bool]:
    """A line of the table, and whether all the answers agree."""
    jobs: dict[str, Job] = {"": comparison.ours()}
    notes, runs = [], {}
    for peer, setup in comparison.peers.items():
        try:
            jobs[peer] = setup()
        except (Unavailable, ImportError) as reason:
            notes.append(f"{peer}: {reason}")
    reference: Any = None
    for name, job in jobs.items():
        first = once(job)
        reference = first.answer if reference is None else reference
        gap = np.max(np.abs(np.subtract(first.answer, reference)))
        if not gap <= comparison.tolerance:
            return f"{name} DISAGREES by {gap:.3g}, past {comparison.tolerance:.3g}", False
        runs[name] = [] if comparison.warm_up else [first.seconds]
    for _ in range(ROUNDS):  # in turns, so that all meet the same noise
        for name, seconds in runs.items():
            if sum(seconds) < SECONDS:
                seconds.append(once(jobs[name]).seconds)
    ours = min(runs.pop(""))
    ratios = [f"{min(runs[peer]) / ours:.3g}x {peer}" for peer in runs]
    return f"{in_units(ours / comparison.items):>9}   {', '.join(ratios + notes)}", True


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    parser.add_argument("--all", action="store_true")
    for option, meaning in OPTIONS.items():
        parser.add_argument(f"--{option}", help=meaning)
    given = parser.parse_args()
    for option in OPTIONS:
        if path := getattr(given, option):
            os.environ[f"FASTCMV_{option.upper()}"] = os.path.abspath(path)
    warnings.filterwarnings("ignore", ".*weights collapsed")  # most workloads never resample
    failed = False
    for name, comparison in comparisons().items():
        if given.all or any(word in name for word in given.words or HEADLINE):
            try:
                line, agree = compare(comparison)
            except Unavailable as reason:
                line, agree = str(reason), True
            failed |= not agree
            print(f"{name:38} {line}", flush=True)
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
