"""The equations of ``models.py`` for whole clouds, as a skilled user of NumPy or JAX writes them.

A cloud is a tuple of arrays whose last axis is the particles, so no step stacks or transposes.
"""

import math
import types

import numpy as np

from . import models
from .models import TRADING_DAY, wrap


class Equations:
    """One model. ``xp`` and ``special`` are NumPy's and SciPy's, or JAX's; ``n`` is the size.

    A subclass gives:
        start(rng): the first cloud, always in NumPy
        move(rng, t, latest, *cloud): the cloud after the step from t, given the latest sample
        log_density(t, y, *cloud): that of the sample y at the time t
        observe(rng, t, *particle): a sample, which makes the data
    """

    gap = 1.0  # between samples
    steps = 1  # in a gap
    suits_jax = True  # its samplers with rejection are slower than NumPy's on a CPU

    def __init__(self, params, n, xp, special):
        self.p = types.SimpleNamespace(**params)
        self.n = n
        self.xp = xp
        self.special = special
        self.dt = self.gap / self.steps

    def reset(self, *cloud):
        """The cloud with its counters zeroed, after a sample."""
        return cloud

    def point(self, *values):
        return tuple(np.full(self.n, value) for value in values)

    def normal(self, y, mean, sd):
        return -0.5 * ((y - mean) / sd) ** 2 - self.xp.log(sd * math.sqrt(2 * math.pi))

    def poisson(self, y, mean):
        return y * self.xp.log(mean) - mean - self.special.gammaln(y + 1.0)


class Measles(Equations):
    gap = 7.0
    steps = 7
    suits_jax = False

    def start(self, rng):
        return self.point(*models.MEASLES_START)

    def exits(self, rng, count, rate):
        total = rate + self.p.mu
        leaving = rng.binomial(count, -np.expm1(-total * self.dt))
        return leaving - rng.binomial(leaving, self.p.mu / total), leaving

    def move(self, rng, t, latest, s, e, i, cases):
        p = self.p
        in_term = any(first <= t % 365 <= last for first, last in models.SCHOOL_TERMS)
        season = 1 + p.amplitude * 0.2411 / 0.7589 if in_term else 1 - p.amplitude
        contact = p.r0 * p.gamma * season / np.interp(t, models.CENSUS_DAYS, models.POPULATION)
        noise = rng.gamma(self.dt / p.sigma_se**2, p.sigma_se**2 / self.dt, self.n)
        born = rng.poisson(np.interp(t, models.CENSUS_DAYS, models.BIRTHS) * self.dt, self.n)
        infected, left_s = self.exits(rng, s, contact * (i + p.iota) ** p.alpha * noise)
        onsets, left_e = self.exits(rng, e, p.sigma)
        recovered, left_i = self.exits(rng, i, p.gamma)
        return s + born - left_s, e + infected - left_e, i + onsets - left_i, cases + recovered

    def reports(self, cases):
        mean = self.p.rho * cases
        return mean, np.sqrt(mean * (1 - self.p.rho + self.p.psi**2 * mean)) + 1e-18

    def log_density(self, t, y, s, e, i, cases):
        mean, sd = self.reports(cases)
        below = self.special.ndtr((y - 0.5 - mean) / sd) if y else 0.0
        return np.log(self.special.ndtr((y + 0.5 - mean) / sd) - below + 1e-18)

    def observe(self, rng, t, s, e, i, cases):
        return max(round(rng.normal(*self.reports(cases))), 0)

    def reset(self, s, e, i, cases):
        return s, e, i, np.zeros_like(cases)


class Ricker(Equations):
    def start(self, rng):
        return self.point(7.0)

    def move(self, rng, t, latest, x):
        return (self.p.r * x * self.xp.exp(self.p.sigma * rng.standard_normal(self.n) - x),)

    def log_density(self, t, y, x):
        return self.poisson(y, self.p.phi * x)

    def observe(self, rng, t, x):
        return rng.poisson(self.p.phi * x)


class Gompertz(Equations):
    def start(self, rng):
        return self.point(1.0)

    def move(self, rng, t, latest, x):
        p = self.p
        s = math.exp(-p.r * self.dt)
        noise = p.sigma * rng.standard_normal(self.n)
        return (self.xp.exp((1 - s) * math.log(p.capacity) + s * self.xp.log(x) + noise),)

    def log_density(self, t, y, x):
        return self.normal(self.xp.log(y), self.xp.log(x), self.p.tau) - self.xp.log(y)

    def observe(self, rng, t, x):
        return x * rng.lognormal(0, self.p.tau)


class Blowflies(Equations):
    suits_jax = False

    def start(self, rng):
        return self.point(*models.BLOWFLY_START.astype(int))

    def move(self, rng, t, latest, *days):
        p = self.p
        birth_noise = rng.gamma(1 / p.sigma_p**2, p.sigma_p**2, self.n)
        death_noise = rng.gamma(1 / p.sigma_d**2, p.sigma_d**2, self.n)
        recruits = rng.poisson(p.fecundity * days[-1] * np.exp(days[-1] / -p.n0) * birth_noise)
        return recruits + rng.binomial(days[0], np.exp(-p.delta * death_noise)), *days[:-1]

    def log_density(self, t, y, adults, *earlier):
        size = self.p.size
        mean = adults + 0.1
        constant = math.lgamma(y + size) - math.lgamma(size) - math.lgamma(y + 1)
        return constant + size * np.log(size) + y * np.log(mean) - (y + size) * np.log(size + mean)

    def observe(self, rng, t, adults, *earlier):
        return rng.negative_binomial(self.p.size, self.p.size / (self.p.size + adults + 0.1))


class Renewal(Equations):
    suits_jax = False

    def start(self, rng):
        return self.point(0.0, 0.4, 50, 50, 50, 50)

    def move(self, rng, t, latest, log_r, reporting, *days):
        p = self.p
        log_r = 0.9 * log_r + p.volatility * rng.standard_normal(self.n)
        pressure = sum(map(np.multiply, p.serial_interval, days), p.imports)
        chance = p.dispersion / (p.dispersion + np.exp(log_r))
        infections = rng.negative_binomial(p.dispersion * pressure, chance)
        return log_r, rng.beta(p.a, p.b, self.n), infections, *days[:-1]

    def log_density(self, t, y, log_r, reporting, infections, *earlier):
        return self.poisson(y, reporting * infections + 0.1)

    def observe(self, rng, t, log_r, reporting, infections, *earlier):
        return rng.poisson(reporting * infections + 0.1)


class ThetaLogistic(Equations):
    def start(self, rng):
        return (rng.standard_normal(self.n),)

    def move(self, rng, t, latest, x):
        p = self.p
        growth = p.tau0 - p.tau1 * self.xp.exp(p.tau2 * x)
        return (x + growth + p.sigma_x * rng.standard_normal(self.n),)

    def log_density(self, t, y, x):
        return self.normal(y, x, self.p.sigma_y)

    def observe(self, rng, t, x):
        return rng.normal(x, self.p.sigma_y)


class Leverage(Equations):
    def start(self, rng):
        return (rng.normal(self.p.mu, self.p.sigma / math.sqrt(1 - self.p.phi**2), self.n),)

    def move(self, rng, t, latest, x):
        p = self.p
        from_price = p.sigma * p.rho * latest * self.xp.exp(-0.5 * x)
        noise = p.sigma * math.sqrt(1 - p.rho**2) * rng.standard_normal(self.n)
        return (p.mu * (1 - p.phi) + p.phi * x + from_price + noise,)

    def log_density(self, t, y, x):
        return -0.5 * (math.log(2 * math.pi) + x + y**2 * self.xp.exp(-x))

    def observe(self, rng, t, x):
        return rng.normal(0, math.exp(x / 2))


class Bates(Equations):
    def start(self, rng):
        return self.point(0.04, 0.0, 1.0)

    def move(self, rng, t, latest, v, mean, var):
        p = self.p
        variance = self.xp.maximum(v, 1e-6)
        shock = self.xp.sqrt(variance * TRADING_DAY) * rng.standard_normal(self.n)
        count = rng.poisson(p.intensity * TRADING_DAY, self.n)
        if self.xp is np:  # only the few that jump need a draw
            jumps = np.zeros(self.n)
            at = np.flatnonzero(count)
            jumps[at] = rng.normal(p.jump_mean * count[at], p.jump_sd * np.sqrt(count[at]))
        else:
            sd = p.jump_sd * self.xp.sqrt(count)
            jumps = p.jump_mean * count + sd * rng.standard_normal(self.n)
        return (
            v + p.kappa * TRADING_DAY * (p.theta - variance) + p.xi * shock,
            (p.mu - variance / 2) * TRADING_DAY + p.rho * shock + jumps,
            (1 - p.rho**2) * TRADING_DAY * variance,
        )

    def log_density(self, t, y, v, mean, var):
        return self.normal(y, mean, self.xp.sqrt(var))

    def observe(self, rng, t, v, mean, var):
        return rng.normal(mean, math.sqrt(var))


class Regimes(Equations):
    def start(self, rng):
        return self.point(0, -1.0)

    def move(self, rng, t, latest, regime, x):
        p = self.p
        first, second, _ = self.xp.cumsum(p.switching, axis=1).T
        u = rng.random(self.n)
        regime = (u > first[regime]).astype(int) + (u > second[regime])
        pull = self.xp.asarray((1 - p.phi) * p.levels)[regime]
        return regime, pull + p.phi * x + p.sigma * rng.standard_normal(self.n)

    def log_density(self, t, y, regime, x):
        squares = (y - self.xp.asarray(self.p.means)) ** 2
        return -0.5 * (math.log(2 * math.pi) + x + squares[regime] * self.xp.exp(-x))

    def observe(self, rng, t, regime, x):
        return rng.normal(self.p.means[regime], math.exp(x / 2))


class Bearings(Equations):
    root = np.linalg.cholesky(models.MOTION_NOISE)

    def start(self, rng):
        return (rng.normal(models.TARGET_START, models.TARGET_SPREAD, (self.n, 4)).T.copy(),)

    def move(self, rng, t, latest, x):
        return (models.MOTION @ x + self.root @ rng.standard_normal((4, self.n)),)

    def bearing(self, t, x):
        return self.xp.arctan2(x[2] - 50 * self.xp.sin(t / 20), x[0] - 50 * self.xp.cos(t / 20))

    def log_density(self, t, y, x):
        p = self.p
        detection = self.xp.exp(self.normal(wrap(y - self.bearing(t, x)), 0.0, p.sd))
        return self.xp.log((1 - p.clutter) * detection + p.clutter / (2 * np.pi))

    def observe(self, rng, t, x):
        if rng.random() < self.p.clutter:
            return rng.uniform(-np.pi, np.pi)
        return wrap(rng.normal(self.bearing(t, x), self.p.sd))


class Turning(Equations):
    def start(self, rng):
        target = rng.normal(models.TARGET_START, models.TARGET_SPREAD, (self.n, 4)).T.copy()
        return *target, *self.point(0.02)

    def move(self, rng, t, latest, east, v_east, north, v_north, rate):
        sin = self.xp.sin(rate)
        cos = self.xp.cos(rate)
        along = sin / rate
        across = (1 - cos) / rate
        noise = np.r_[self.p.noise, self.p.turn_noise][:, None] * rng.standard_normal((5, self.n))
        return (
            east + along * v_east - across * v_north + noise[0],
            cos * v_east - sin * v_north + noise[1],
            north + across * v_east + along * v_north + noise[2],
            sin * v_east + cos * v_north + noise[3],
            0.98 * rate + noise[4],
        )

    def log_density(self, t, y, east, v_east, north, v_north, rate):
        range_sd, bearing_sd = np.sqrt(self.p.radar.diagonal())
        of_range = self.normal(y[0], self.xp.sqrt(east**2 + north**2), range_sd)
        return of_range + self.normal(wrap(y[1] - self.xp.arctan2(north, east)), 0.0, bearing_sd)

    def observe(self, rng, t, east, v_east, north, v_north, rate):
        exact = math.hypot(east, north), math.atan2(north, east)
        return rng.normal(exact, np.sqrt(self.p.radar.diagonal()))


class Terrain(Equations):
    def start(self, rng):
        return rng.uniform(0, 100, self.n), *self.point(2.0)

    def move(self, rng, t, latest, place, gear):
        u = rng.random(self.n) / self.p.shifting  # uniform again, given that it is below 1
        gear = self.xp.where(u < 1, 1 + self.xp.floor(4 * u), gear)
        return place + gear + self.p.slip * (2 * rng.random(self.n) - 1), gear

    def log_density(self, t, y, place, gear):
        xp = self.xp
        cells = place / models.ROAD[1]  # the map is evenly spaced, so it needs no search
        cell = xp.clip(cells.astype(int), 0, len(models.ROAD) - 2)
        slope = xp.asarray(np.diff(models.ALTITUDE))[cell]
        altitude = xp.asarray(models.ALTITUDE)[cell] + (cells - cell) * slope
        on_road = (place >= 0) & (place <= models.ROAD[-1])
        return xp.where(on_road, self.normal(y, altitude, self.p.sd), -np.inf)

    def observe(self, rng, t, place, gear):
        return rng.normal(np.interp(place, models.ROAD, models.ALTITUDE), self.p.sd)


class Neuron(Equations):
    steps = 4

    def start(self, rng):
        return self.point(-40.0, 0.06)

    def move(self, rng, t, latest, v, w):
        p = self.p
        xp = self.xp
        speed = 0.04 * xp.cosh((v - 2) / 60)
        steady = (1 + xp.tanh((v - 2) / 30)) / 2
        opened = speed * steady * (1 - w)
        closed = speed * (1 - steady) * w
        calcium = p.g_ca / 2 * (1 + xp.tanh((v + 1.2) / 18)) * (v - 120)
        stimulus = xp.interp(t, models.STIMULUS_TIMES, models.STIMULUS)
        current = stimulus - calcium - p.g_leak * (v + 60) - p.g_k * w * (v + 84)
        channel_sd = xp.sqrt(xp.maximum(opened + closed, 0) * (self.dt / p.channels))
        z = rng.standard_normal((2, self.n))
        return (
            v + self.dt / p.capacitance * current + p.sigma * math.sqrt(self.dt) * z[0],
            w + (opened - closed) * self.dt + channel_sd * z[1],
        )

    def log_density(self, t, y, v, w):
        return self.normal(y, v, self.p.sd)

    def observe(self, rng, t, v, w):
        return rng.normal(v, self.p.sd)


class Lorenz96(Equations):
    def start(self, rng):
        return (np.outer(models.LORENZ_START, np.ones(self.n)),)

    def change(self, x):
        ring = self.xp.concatenate([x[-2:], x, x[:1]])  # one copy, in place of three rolls
        return models.LORENZ_STEP * ((ring[3:] - ring[:-3]) * ring[1:-2] - x + self.p.forcing)

    def move(self, rng, t, latest, x):
        k1 = self.change(x)
        k2 = self.change(x + k1 / 2)
        k3 = self.change(x + k2 / 2)
        k4 = self.change(x + k3)
        return (x + (k1 + 2 * (k2 + k3) + k4) / 6 + self.p.noise * rng.standard_normal(x.shape),)

    def log_density(self, t, y, x):
        return self.normal(y[:, None], x, self.p.sd).sum(axis=0)

    def observe(self, rng, t, x):
        return rng.normal(x, self.p.sd)


class Outliers(Equations):
    suits_jax = False

    def start(self, rng):
        return self.point(0.1)

    def move(self, rng, t, latest, x):
        noise = self.p.scale * rng.standard_t(self.p.df, self.n)
        return (x / 2 + 25 * x / (1 + x * x) + 8 * math.cos(1.2 * t) + noise,)

    def log_density(self, t, y, x):
        df = self.p.df
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        return constant - (df + 1) / 2 * np.log1p((y - x * x / 20) ** 2 / df)

    def observe(self, rng, t, x):
        return x * x / 20 + rng.standard_t(self.p.df)
