"""What asv tracks: every workload of bench.py, the engine by size, and starting up."""

import numba

from .workloads import Unavailable, comparisons, engine, fitting, hosts, qmc

THREADS = sorted({1, numba.config.NUMBA_NUM_THREADS})
SELF_TIMED = [each.name for each in hosts.COMPARISONS]
UNTRACKED = [each.name for each in qmc.COMPARISONS]  # their jobs report what was measured before
UNTRACKED += [each.name for each in fitting.COMPARISONS[2:]]  # too long to repeat


class Workloads:
    params = ([name for name in comparisons() if name not in SELF_TIMED + UNTRACKED], THREADS)
    param_names = ("workload", "threads")
    timeout = 600

    def setup(self, name, threads):
        numba.set_num_threads(threads)
        try:
            self.job = comparisons()[name].ours()
        except Unavailable as reason:
            raise NotImplementedError from reason  # asv's word for "skip"
        self.job()

    def time_job(self, name, threads):
        self.job()

    def peakmem_job(self, name, threads):
        self.job()


class Hosts:
    """These leave out the start of their processes, which asv's own clock would count."""

    params = SELF_TIMED
    param_names = ("workload",)
    timeout = 600
    unit = "seconds"

    def track_job(self, name):
        return comparisons()[name].ours()().seconds


class Sizes:
    params = (["linear", "kuramoto"], [10, 10**3, 10**5, 10**7], THREADS)
    param_names = ("model", "particles", "threads")
    timeout = 300

    def setup(self, name, n, threads):
        engine.ours(name, 10**4, threads)()
        self.job = engine.ours(name, n, threads)

    def time_run_filter(self, name, n, threads):
        self.job()

    def peakmem_run_filter(self, name, n, threads):
        self.job()


def timeraw_import():
    return "import fastcmv"


def timeraw_first_result():
    return """
    import fastcmv as fc
    model = fc.Model(drift=lambda x: -x, diffusion=1.0, sensor=lambda x: x, initial=0.0)
    fc.run_filter(model, fc.Observations.from_increments([0.1, 0.2], dt=0.1), 1000)
    """
