"""One model on a ring, and its posterior by enumeration and by the plain recursion."""

import itertools

import numpy as np
from scipy.special import i0, logsumexp

import fastcmv as fc

KINDS = ("latest", "mother", "domino")
PARAMS = {"noise": 1.0, "start": 0.3, "rate": 3.0, "sharp": 8.0, "fade": 0.7, "end": 0.25}


def noise(u, p):
    return p.noise * (0.5 + u)


def follow(u, parent, age, p):
    shape = np.exp(p.sharp * np.cos(2 * np.pi * (u - parent)) - p.fade * age) / p.scale
    return p.rate * (0.5 + parent) * shape


def follow_total(parent, age, p):
    return -p.rate * (0.5 + parent) * np.expm1(-p.fade * age) / p.fade


def draw_noise(rng):
    return (np.sqrt(1 + 8 * rng.random()) - 1) / 2


def draw_follow(rng, parent, p):
    return (parent + rng.vonmises(0, p.sharp) / (2 * np.pi)) % 1


def ring(kind, **changes):
    params = PARAMS | changes
    parts = {
        "noise": noise,
        "start": lambda p: p.start,
        "follow": follow,
        "noise_total": lambda p: p.noise,
        "start_total": lambda p: p.start,
        "follow_total": follow_total,
        "draw_noise": draw_noise,
        "draw_start": lambda rng: rng.random(),
        "draw_follow": draw_follow,
        "params": params | {"scale": i0(params["sharp"])},
    }
    if kind == "latest":
        return fc.clusters.LatestPointModel(**parts)
    build = fc.clusters.MotherQuakeModel if kind == "mother" else fc.clusters.DominoModel
    return build(end=lambda p: p.end, **parts)


def values_of(model):
    return type("Values", (), dict(model.params))


def enumerate_labellings(model, times, marks, t_end):
    """The log-likelihood, memberships, likeliest labelling and table of parents."""
    p, n, latest = values_of(model), len(times), model.kind == "latest"
    edges = np.concatenate([[0], times, [t_end]])
    labellings = np.array(list(itertools.product(range(2 if latest else 3), repeat=n)))
    weights, parents = np.ones(len(labellings)), np.zeros((len(labellings), n, n))
    for row, labels in enumerate(labellings):
        anchor = None
        for i in range(n + 1):
            hazard = (p.noise + p.start * (latest or anchor is None)) * (edges[i + 1] - edges[i])
            if anchor is not None:
                hazard += np.diff(follow_total(marks[anchor], edges[i : i + 2] - times[anchor], p))[
                    0
                ]
            weights[row] *= np.exp(-hazard)
            if i == n:
                break
            if labels[i] == 0:
                weights[row] *= noise(marks[i], p)
            elif anchor is None:
                weights[row] *= p.start * (labels[i] == 1)
                anchor = i
            else:
                k = follow(marks[i], marks[anchor], times[i] - times[anchor], p)
                parents[row, i, anchor] = k / (k + p.start) if latest else 1
                weights[row] *= k + p.start if latest else k * (1 - p.end, p.end)[labels[i] - 1]
                anchor = None if labels[i] == 2 else anchor if model.kind == "mother" else i
    law = weights / weights.sum()
    best = labellings[law.argmax()]
    return np.log(weights.sum()), law @ (labellings > 0), best, np.tensordot(law, parents, 1)


def plain_recursion(model, times, marks, t_end):
    """The log-likelihood, memberships and likeliest labelling, with every anchor and n² memory."""
    p, n, latest = values_of(model), len(times), model.kind == "latest"
    edges, end = np.concatenate([[0], times, [t_end]]), 0 if latest else p.end
    ages = np.maximum(edges[:, None] - times, 0)
    hazard = np.column_stack([np.diff(follow_total(marks, ages, p), axis=0), np.zeros(n + 1)])
    hazard[:, slice(None) if latest else slice(n, None)] += p.start * np.diff(edges)[:, None]
    k = np.column_stack([follow(marks[:, None], marks, ages[1:-1], p), np.zeros(n)])
    keep = (1 - end) * k * (model.kind == "mother")
    new = (1 - end) * k - keep + p.start * latest
    new[:, n] = p.start
    with np.errstate(divide="ignore"):
        gamma, keep, new, ends = map(np.log, (noise(marks, p), keep, new, end * k))

    def run(add):
        f, before = np.append(np.full(n, -np.inf), 0), []
        for i in range(n):
            before.append(f - hazard[i])
            f = before[i] + add(gamma[i], keep[i])
            f[i], f[n] = add.reduce(before[i] + new[i]), add(f[n], add.reduce(before[i] + ends[i]))
        g, total, scores = -hazard[n], add.reduce(f - hazard[n]), np.zeros((n, 3))
        for i in reversed(range(n)):
            ways = [gamma[i] + g, add(keep[i] + g, new[i] + g[i]), ends[i] + g[n]]
            scores[i], g = add.reduce(before[i] + ways, axis=1), add.reduce(ways) - hazard[i]
        return total, scores

    total, scores = run(np.logaddexp)
    membership = np.exp(logsumexp(scores[:, 1:], axis=1) - total)
    return total - p.noise * t_end, membership, run(np.maximum)[1].argmax(axis=1)
