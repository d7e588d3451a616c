"""Time fastcmv beside its peers on the same work, and print the ratios.

    python bench.py                 the headline workloads
    python bench.py --all           every workload
    python bench.py linear users    those whose names contain one of these words

A peer is timed only if its answer agrees with fastcmv's. Install the peers with
``pip install ".[bench]"``.
"""

import argparse
import collections
import math
import os
import statistics
import time
import warnings
from typing import NamedTuple

import numpy as np

import fastcmv as fc
from asv_benchmarks.benchmarks.workloads import Comparison, Job, Timed, Unavailable, comparisons

OPTIONS = {
    "baseline": "a checkout of an earlier fastcmv",
    "data": "the folder that holds the catalogue of earthquakes",
    "particles": "a Python that has the package particles",
}
HEADLINE = ("N = 2^20", "W1, different", "quantiles", "systematic", "volatility, N", "Filter.")
ROUNDS = 7  # the most times that a job is timed
SECONDS = 1.0  # a job that has taken so long in all is not timed again


class Outcome(NamedTuple):
    line: str  # of the table
    ratio: float = math.nan  # to the fastest peer
    failed: bool = False


def once(job: Job) -> Timed:
    began = time.perf_counter()
    answer = job()
    return answer if isinstance(answer, Timed) else Timed(answer, time.perf_counter() - began)


def in_units(seconds: float) -> str:
    for scale, unit in ((1e9, "ns"), (1e6, "us"), (1e3, "ms")):
        if seconds * scale < 1e3:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def compare(comparison: Comparison, timing: bool) -> Outcome:
    jobs = {"": comparison.ours()}
    notes = []
    for peer, setup in comparison.peers.items():
        try:
            jobs[peer] = setup()
        except (Unavailable, ImportError) as reason:
            notes.append(f"{peer}: {reason}")
    first = {name: once(job) for name, job in jobs.items()}
    peers = list(jobs)[1:]
    gaps = {
        peer: np.max(np.abs(np.subtract(first[peer].answer, first[""].answer))) for peer in peers
    }
    for peer, gap in gaps.items():
        if not gap <= comparison.tolerance:
            line = f"{peer} DISAGREES by {gap:.3g}, past {comparison.tolerance:.3g}"
            return Outcome(line, failed=True)
    if not timing:
        agreed = [f"{peer} agrees to {gap:.2g}" for peer, gap in gaps.items()]
        return Outcome(f"{', '.join(agreed + notes)} (allowed: {comparison.tolerance:.2g})")
    runs = {name: [] if comparison.warm_up else [first[name].seconds] for name in jobs}
    for _ in range(ROUNDS):  # in turns, so that all meet the same noise
        for name, seconds in runs.items():
            if sum(seconds) < SECONDS:
                seconds.append(once(jobs[name]).seconds)
    ours = min(runs[""])
    ratios = {peer: min(runs[peer]) / ours for peer in peers}
    shown = [f"{ratio:.3g}x {peer}" for peer, ratio in ratios.items()]
    line = f"{in_units(ours / comparison.items):>9}   {', '.join(shown + notes)}"
    return Outcome(line, min(ratios.values(), default=math.nan))


def summary(outcomes: dict[str, Outcome]) -> str:
    """Of a group's ratios to the fastest peer of each workload."""
    ratios = {name: each.ratio for name, each in outcomes.items() if not math.isnan(each.ratio)}
    counted = f"{len(ratios)} of {len(outcomes)} timed"
    if not ratios:
        return counted
    mean = statistics.geometric_mean(ratios.values())
    worst = min(ratios, key=ratios.get)
    return f"{counted}, geometric mean {mean:.3g}x, worst {ratios[worst]:.3g}x ({worst})"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("words", nargs="*")
    parser.add_argument("--all", action="store_true")
    parser.add_argument(
        "--check", action="store_true", help="compare the answers, and time nothing"
    )
    for option, meaning in OPTIONS.items():
        parser.add_argument(f"--{option}", help=meaning)
    given = parser.parse_args()
    for option in OPTIONS:
        if path := getattr(given, option):
            os.environ[f"FASTCMV_{option.upper()}"] = os.path.abspath(path)
    warnings.filterwarnings("ignore", ".*weights collapsed")  # most workloads never resample
    failed = False
    groups: dict[str, dict[str, Outcome]] = collections.defaultdict(dict)
    for name, comparison in comparisons().items():
        if not (given.all or any(word in name for word in given.words or HEADLINE)):
            continue
        try:
            outcome = compare(comparison, timing=not given.check)
        except Unavailable as reason:
            outcome = Outcome(str(reason))
        except (fc.ModelError, fc.FilterError) as error:
            outcome = Outcome(f"FAILS: {str(error).splitlines()[0]}", failed=True)
        print(f"{name:38} {outcome.line}", flush=True)
        failed |= outcome.failed
        if comparison.group and not given.check:
            groups[comparison.group][name] = outcome
    for group, outcomes in groups.items():
        print(f"{group:38} {summary(outcomes)}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
