"""Cluster detection on the 13,954 Oklahoma events, with the latest-point earthquake model."""

import functools
import types

import numpy as np

import fastcmv as fc

from . import Comparison, folder

PARAMS = {
    "noise_rate": 0.3,
    "start_rate": 0.3,
    "follow_rate": 30.0,
    "width": 3.0,
    "delay": 0.01,
    "decay": 0.8,
}
NEGLIGIBLE = 775.0  # as in fastcmv: no finite intensity can make up for this, in logs


def oklahoma(rows=None):
    import pandas as pd

    path = folder("FASTCMV_DATA") / "usgs-earthquakes-oklahoma-region.csv"
    events = fc.clusters.Events.from_dataframe(pd.read_csv(path, nrows=rows))
    return fc.clusters.EarthquakeModel(events, "latest", params=PARAMS), events


def ours(rows=None):
    model, events = oklahoma(rows)

    def job():
        found = fc.clusters.detect(model, events, progress=False)
        columns = found.membership, found.filtered, found.labels, found.parent_probability
        return np.concatenate([[found.log_likelihood], *columns])

    return job


def numpy_peer(rows=None, prune=False):
    model, events = oklahoma(rows)
    order = np.lexsort([*events.marks.T[::-1], events.times])
    times = events.times[order]
    features = model.features(events.marks)[order].T.copy()

    def job():
        likelihood, *columns = in_numpy(types.SimpleNamespace(**PARAMS), times, features, prune)
        return np.concatenate([[likelihood], *np.array(columns)[:, np.argsort(order)]])

    return job


def in_numpy(p, times, features, prune):
    """The same recursions, a vector of anchors at a time. Weights are logs, relative to noise."""
    n, (x, y, z, density, height, inside) = len(times), features
    noise = p.noise_rate * density
    start = p.start_rate * density
    scale = p.follow_rate * p.delay / (1 - p.decay) * inside

    def pairs(i, live):
        fade = np.log1p((times[i] - times[live]) * (1 / p.delay))
        chord = (x[live] - x[i]) ** 2 + (y[live] - y[i]) ** 2 + (z[live] - z[i]) ** 2
        # The floor spares exp its slow path, and is far below the start's intensity.
        power = np.maximum(chord * (-0.5 / p.width**2) - p.decay * fade, -600)
        follow = np.exp(power) * (p.follow_rate * height[0])
        return follow, scale[live] * np.expm1((1 - p.decay) * fade)

    def weights_of(logs, peak):
        return np.exp(np.maximum(logs - peak, -600))

    sums = np.zeros(n)
    maxima = np.zeros(n)
    filtered = np.zeros(n)
    source = np.full(n, -1)
    oldest = np.zeros(n, int)
    first = 0
    for i in range(n):
        live = slice(first, i)
        oldest[i] = first
        follow, exposure = pairs(i, live)
        logs = sums[live] - exposure
        intensity = follow + start[i]
        peak = logs.max(initial=0.0)
        weights = weights_of(logs, peak)
        idle = np.exp(-peak)
        member = weights @ intensity + idle * start[i]
        filtered[i] = member / (member + noise[i] * (weights.sum() + idle))
        sums[i] = peak + np.log(member / noise[i])
        best = np.log(start[i])
        if i:
            scores = maxima[live] - exposure + np.log(intensity)
            if scores[j := scores.argmax()] > best:
                best = scores[j]
                source[i] = first + j
            if prune:
                first += (logs > peak - NEGLIGIBLE).argmax()
        maxima[i] = best - np.log(noise[i])

    exposure = pairs(n - 1, slice(0, n))[1]
    total = np.logaddexp.reduce(sums - exposure, initial=0.0)
    membership = np.exp(sums - exposure - total)
    parent = np.full(n, -1)
    chance = np.zeros(n)
    for i in range(n - 1, 0, -1):
        live = slice(oldest[i], i)
        follow, spent = pairs(i, live)
        flow = weights_of(sums[live] - spent, sums[i]) * (membership[i] / noise[i])
        follow *= flow
        membership[live] += follow + start[i] * flow
        j = follow.argmax()
        parent[i] = oldest[i] + j
        chance[i] = follow[j]
    labels = np.zeros(n)
    state = np.append(0.0, maxima - exposure).argmax() - 1
    while state >= 0:
        labels[state] = 1
        state = source[state]
    likelihood = total + np.log(noise).sum() - (p.noise_rate + p.start_rate) * times[-1]
    return likelihood, membership, filtered, labels, chance


COMPARISONS = [
    Comparison(
        "clusters_oklahoma",
        ours,
        {"NumPy": numpy_peer, "NumPy dropping anchors": functools.partial(numpy_peer, prune=True)},
        tolerance=1e-6,
    )
]
