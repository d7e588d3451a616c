"""Fifteen well-known models, each spelled as its author would, whatever suits the compiler.

They are the test of how fast users' own code runs, so never rewrite one to make it faster. Each
function here builds one model. ``arrays.py`` has the same equations for whole clouds.
"""

import math

import numpy as np
from scipy import special, stats

import fastcmv as fc

CENSUS_DAYS = np.array([0.0, 365.0, 730.0])
POPULATION = np.array([3.30e6, 3.32e6, 3.35e6])
BIRTHS = np.array([150.0, 160.0, 155.0])  # a day
SCHOOL_TERMS = ((7, 100), (115, 199), (252, 300), (308, 356))  # days of the year
MEASLES_START = (100_000, 1500, 1000, 0)


def measles():
    """Weekly reports in a city, after He, Ionides and King (2010). Time is in days."""

    def in_term(day):
        for first, last in SCHOOL_TERMS:  # noqa: SIM110
            if first <= day <= last:
                return True
        return False

    def exits(count, rate, death, dt, rng):
        """Those who move on, and those who die."""
        leaving = 1 - math.exp(-(rate + death) * dt)
        chances = [leaving * rate / (rate + death), leaving * death / (rate + death), 1 - leaving]
        moved, died, _ = rng.multinomial(int(count), chances)
        return moved, died

    def step(t, x, dt, p, rng):
        s, e, i, cases = x
        population = np.interp(t, CENSUS_DAYS, POPULATION)
        season = 1 + p.amplitude * 0.2411 / 0.7589 if in_term(t % 365) else 1 - p.amplitude
        force = p.r0 * p.gamma * season * pow(i + p.iota, p.alpha) / population
        noise = rng.gamma(dt / p.sigma_se**2, p.sigma_se**2)
        born = rng.poisson(np.interp(t, CENSUS_DAYS, BIRTHS) * dt)
        infected, s_died = exits(s, force * noise / dt, p.mu, dt, rng)
        onsets, e_died = exits(e, p.sigma, p.mu, dt, rng)
        recovered, i_died = exits(i, p.gamma, p.mu, dt, rng)
        s += born - infected - s_died
        e += infected - onsets - e_died
        i += onsets - recovered - i_died
        return s, e, i, cases + recovered

    def log_density(x, y, p):
        mean = p.rho * x[3]
        sd = math.sqrt(mean * (1 - p.rho + p.psi**2 * mean)) + 1e-18
        upper = special.ndtr((y + 0.5 - mean) / sd)
        if y == 0:
            return math.log(upper + 1e-18)
        return math.log(upper - special.ndtr((y - 0.5 - mean) / sd) + 1e-18)

    rates = {"sigma": 1 / 8, "gamma": 1 / 5, "mu": 0.02 / 365}
    spread = {"r0": 40.0, "amplitude": 0.4, "alpha": 0.976, "iota": 2.9, "sigma_se": 0.5}
    return fc.Model(
        transition=step,
        log_density=log_density,
        initial=MEASLES_START,
        reset=3,
        params={**rates, **spread, "rho": 0.49, "psi": 0.116},
    )


def ricker():
    """A chaotic population seen through counts, as in Wood (2010)."""
    return fc.Model(
        transition=lambda x, p, rng: p.r * x * np.exp(-x + rng.normal(0, p.sigma)),
        log_density=lambda x, y, p: fc.logpdf.poisson(y, p.phi * x),
        initial=7.0,
        params={"r": math.exp(3.8), "sigma": 0.3, "phi": 10.0},
    )


def gompertz():
    """Growth to a carrying capacity, with log-normal noise in the process and in the data."""

    def step(x, dt, p, rng):
        s = math.exp(-p.r * dt)
        return pow(p.capacity, 1 - s) * pow(x, s) * rng.lognormal(0, p.sigma)

    return fc.Model(
        transition=step,
        log_density=lambda x, y, p: fc.logpdf.normal(math.log(y), math.log(x), p.tau) - math.log(y),
        initial=1.0,
        params={"r": 0.1, "capacity": 1.0, "sigma": 0.1, "tau": 0.1},
    )


BLOWFLY_START = np.linspace(900, 400, 15).round()


def blowflies():
    """Nicholson's blowflies, after Wood (2010). The state is the adults of the last 15 days."""

    def step(x, p, rng):
        birth_noise = rng.gamma(1 / p.sigma_p**2, p.sigma_p**2)
        death_noise = rng.gamma(1 / p.sigma_d**2, p.sigma_d**2)
        recruits = rng.poisson(p.fecundity * x[-1] * np.exp(-x[-1] / p.n0) * birth_noise)
        survivors = rng.binomial(int(x[0]), np.exp(-p.delta * death_noise))
        adults = np.roll(x, 1)
        adults[0] = recruits + survivors
        return adults

    noise = {"sigma_p": 0.7, "sigma_d": 0.5, "size": 30.0}
    return fc.Model(
        transition=step,
        log_density=lambda x, y, p: fc.logpdf.negative_binomial(y, x[0] + 0.1, p.size),
        initial=BLOWFLY_START,
        params={"fecundity": 3.3, "n0": 680.0, "delta": 0.16, **noise},
    )


def renewal():
    """An epidemic with superspreading. The state is (log R, reporting, four days' infections)."""

    def step(x, p, rng):
        log_r = 0.9 * x[0] + p.volatility * rng.standard_normal()
        reporting = rng.beta(p.a, p.b)
        pressure = np.dot(p.serial_interval, x[2:]) + p.imports
        size = p.dispersion * pressure
        infections = rng.negative_binomial(size, p.dispersion / (p.dispersion + np.exp(log_r)))
        return np.array([log_r, reporting, infections, x[2], x[3], x[4]])

    spread = {"serial_interval": [0.2, 0.4, 0.3, 0.1], "dispersion": 0.5, "imports": 1.0}
    return fc.Model(
        transition=step,
        log_density=lambda x, y: fc.logpdf.poisson(y, x[1] * x[2] + 0.1),
        initial=[0.0, 0.4, 50, 50, 50, 50],
        params={**spread, "volatility": 0.03, "a": 8.0, "b": 12.0},
    )


def theta_logistic():
    """The log of a population whose growth slows with its density."""
    return fc.Model(
        transition=lambda x, z, p: x + p.tau0 - p.tau1 * np.exp(p.tau2 * x) + p.sigma_x * z,
        log_density=lambda x, y, p: fc.logpdf.normal(y, x, p.sigma_y),
        initial=stats.norm(0, 1),
        params={"tau0": 0.15, "tau1": 0.12, "tau2": 0.1, "sigma_x": 0.47, "sigma_y": 0.39},
    )


def leverage():
    """Stochastic volatility in which a fall in the price raises the next day's log-variance."""

    def step(x, y, p, rng):
        shock = p.rho * y * math.exp(-x / 2) + math.sqrt(1 - p.rho**2) * rng.standard_normal()
        return p.mu + p.phi * (x - p.mu) + p.sigma * shock

    return fc.Model(
        transition=step,
        log_density=lambda x, y: -0.5 * (math.log(2 * math.pi) + x + y**2 / math.exp(x)),
        initial=lambda rng, n, p: rng.normal(p.mu, p.sigma / math.sqrt(1 - p.phi**2), n),
        params={"mu": -1.0, "phi": 0.97, "sigma": 0.18, "rho": -0.6},
    )


TRADING_DAY = 1 / 252


def bates():
    """Daily returns with Heston's variance and Merton's jumps (Bates, 1996).

    The state is the variance, and the mean and variance of the day's return given the shocks.
    """

    def step(x, p, rng):
        variance = max(x[0], 1e-6)
        shock = math.sqrt(variance * TRADING_DAY) * rng.normal()
        jumps = 0.0
        for _ in range(rng.poisson(p.intensity * TRADING_DAY)):
            jumps += rng.normal(p.jump_mean, p.jump_sd)
        return (
            x[0] + p.kappa * (p.theta - variance) * TRADING_DAY + p.xi * shock,
            (p.mu - variance / 2) * TRADING_DAY + p.rho * shock + jumps,
            (1 - p.rho**2) * variance * TRADING_DAY,
        )

    heston = {"mu": 0.05, "kappa": 3.0, "theta": 0.04, "xi": 0.3, "rho": -0.6}
    return fc.Model(
        transition=step,
        log_density=lambda x, y: fc.logpdf.normal(y, x[1], math.sqrt(x[2])),
        initial=(0.04, 0.0, 1.0),
        params={**heston, "intensity": 15.0, "jump_mean": -0.01, "jump_sd": 0.02},
    )


def regimes():
    """A log-variance that reverts to the level of a hidden regime, one of three."""

    def step(x, p, rng):
        regime = rng.choice(3, p=p.switching[int(x[0])])
        return regime, p.levels[regime] + p.phi * (x[1] - p.levels[regime]) + p.sigma * rng.normal()

    switching = [[0.97, 0.02, 0.01], [0.03, 0.94, 0.03], [0.02, 0.08, 0.90]]
    return fc.Model(
        transition=step,
        log_density=lambda x, y, p: fc.logpdf.normal(y, p.means[int(x[0])], np.exp(x[1] / 2)),
        initial=(0, -1.0),
        params={
            "switching": switching,
            "levels": [-1.0, 0.0, 1.5],
            "means": [0.05, 0.0, -0.2],
            "phi": 0.8,
            "sigma": 0.2,
        },
    )


# A nearly constant velocity in the plane, for the state (east, its rate, north, its rate).
MOTION = np.kron(np.eye(2), [[1.0, 1.0], [0.0, 1.0]])
MOTION_NOISE = 0.005 * np.kron(np.eye(2), [[1 / 3, 1 / 2], [1 / 2, 1.0]])
TARGET_START = np.array([100.0, 1.0, 200.0, -0.5])
TARGET_SPREAD = np.array([5.0, 0.2, 5.0, 0.2])


def wrap(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def bearings():
    """A target seen by its bearing from a circling observer. Some reports are clutter."""

    def log_density(t, x, y, p):
        bearing = np.arctan2(x[2] - 50 * np.sin(t / 20), x[0] - 50 * np.cos(t / 20))
        detection = np.log(1 - p.clutter) + fc.logpdf.normal(wrap(y - bearing), 0.0, p.sd)
        return np.logaddexp(detection, np.log(p.clutter / (2 * np.pi)))

    return fc.Model(
        transition=lambda x, rng: rng.multivariate_normal(MOTION @ x, MOTION_NOISE),
        log_density=log_density,
        initial=stats.norm(TARGET_START, TARGET_SPREAD),
        params={"clutter": 0.2, "sd": 0.05},
    )


def turning():
    """A coordinated turn at an unknown rate, seen by a radar in range and bearing."""

    def turn_matrix(rate):
        if abs(rate) < 1e-9:
            return MOTION.copy()
        sin = np.sin(rate)
        cos = np.cos(rate)
        return np.array(
            [
                [1.0, sin / rate, 0.0, (cos - 1) / rate],
                [0.0, cos, 0.0, -sin],
                [0.0, (1 - cos) / rate, 1.0, sin / rate],
                [0.0, sin, 0.0, cos],
            ]
        )

    def step(x, p, rng):
        new = np.empty(5)
        new[:4] = turn_matrix(x[4]) @ x[:4] + p.noise * rng.standard_normal(4)
        new[4] = 0.98 * x[4] + rng.normal(0, p.turn_noise)
        return new

    def log_density(x, y, p):
        errors = np.array([y[0] - np.hypot(x[0], x[2]), wrap(y[1] - np.arctan2(x[2], x[0]))])
        return fc.logpdf.multivariate_normal(errors, np.zeros(2), p.radar)

    return fc.Model(
        transition=step,
        log_density=log_density,
        initial=[stats.norm(TARGET_START, TARGET_SPREAD), 0.02],
        params={"noise": [0.5, 0.1, 0.5, 0.1], "turn_noise": 0.005, "radar": np.diag([25, 0.0025])},
    )


ROAD = np.linspace(0, 2000, 401)
ALTITUDE = 30 * np.sin(ROAD / 70) + 10 * np.sin(ROAD / 17) + ROAD / 50


def terrain():
    """A vehicle that finds its place on a road from its altitude. The state is (place, gear)."""

    def step(x, p, rng):
        place, gear = x
        if rng.random() < p.shifting:
            gear = rng.integers(1, 5)
        return place + gear + rng.uniform(-p.slip, p.slip), gear

    def log_density(x, y, p):
        if x[0] < ROAD[0] or x[0] > ROAD[-1]:
            return -np.inf
        return fc.logpdf.normal(y, np.interp(x[0], ROAD, ALTITUDE), p.sd)

    return fc.Model(
        transition=step,
        log_density=log_density,
        initial=[stats.uniform(0, 100), 2],
        params={"shifting": 0.1, "slip": 1.0, "sd": 3.0},
    )


STIMULUS_TIMES = np.array([0.0, 10.0, 20.0, 150.0, 160.0])  # ms
STIMULUS = np.array([60.0, 60.0, 110.0, 110.0, 80.0])


def neuron():
    """The neuron of Morris and Lecar (1981), with noise in its current and in its channels."""

    def gating(v):
        """The potassium channels' rates of opening and of closing."""
        speed = 0.04 * np.cosh((v - 2) / 60)
        steady = (1 + np.tanh((v - 2) / 30)) / 2
        return speed * steady, speed * (1 - steady)

    def drift(t, x, p):
        v, w = x
        calcium = p.g_ca * (1 + np.tanh((v + 1.2) / 18)) / 2 * (v - 120)
        leak_and_potassium = p.g_leak * (v + 60) + p.g_k * w * (v + 84)
        current = np.interp(t, STIMULUS_TIMES, STIMULUS) - calcium - leak_and_potassium
        opening, closing = gating(v)
        return np.array([current / p.capacitance, opening * (1 - w) - closing * w])

    def diffusion(x, p):
        v, w = x
        opening, closing = gating(v)
        flux = opening * (1 - w) + closing * w
        return np.array([p.sigma, np.sqrt(max(flux, 0) / p.channels)])

    membrane = {"g_ca": 4.4, "g_k": 8.0, "g_leak": 2.0, "capacitance": 20.0}
    return fc.Model(
        drift=drift,
        diffusion=diffusion,
        log_density=lambda x, y, p: fc.logpdf.normal(y, x[0], p.sd),
        initial=[-40.0, 0.06],
        params={**membrane, "sigma": 1.0, "channels": 1000.0, "sd": 2.0},
    )


LORENZ_START = 2 + 4 * np.sin(np.arange(10) * 1.9)
LORENZ_STEP = 0.05


def lorenz96():
    """Ten sites of Lorenz (1996) by Runge-Kutta steps, all seen through wide noise."""

    def tendency(x, forcing):
        return (np.roll(x, -1) - np.roll(x, 2)) * np.roll(x, 1) - x + forcing

    def step(x, p, rng):
        k1 = LORENZ_STEP * tendency(x, p.forcing)
        k2 = LORENZ_STEP * tendency(x + k1 / 2, p.forcing)
        k3 = LORENZ_STEP * tendency(x + k2 / 2, p.forcing)
        k4 = LORENZ_STEP * tendency(x + k3, p.forcing)
        return x + (k1 + 2 * k2 + 2 * k3 + k4) / 6 + p.noise * rng.standard_normal(len(x))

    return fc.Model(
        transition=step,
        log_density=lambda x, y, p: fc.logpdf.normal(y, x, p.sd),
        initial=LORENZ_START,
        params={"forcing": 8.0, "noise": 0.5, "sd": 3.0},
    )


def outliers():
    """The growth model of Gordon, Salmond and Smith (1993), with Student's noise throughout."""

    def step(t, x, p, rng):
        return x / 2 + 25 * x / (1 + x**2) + 8 * np.cos(1.2 * t) + p.scale * rng.standard_t(p.df)

    def log_density(x, y, p):
        constant = special.gammaln((p.df + 1) / 2) - special.gammaln(p.df / 2)
        kernel = -(p.df + 1) / 2 * np.log1p((y - x**2 / 20) ** 2 / p.df)
        return constant - np.log(p.df * np.pi) / 2 + kernel

    return fc.Model(
        transition=step, log_density=log_density, initial=0.1, params={"scale": 2.0, "df": 4.0}
    )
