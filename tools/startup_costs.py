"""Measure the import, the first result on a cold and a warm cache, and memory at N = 10^8."""

import os
import subprocess
import sys
import tempfile

IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"
RUN = """
import resource, time
import fastcmv as fc
began = time.perf_counter()
model = fc.Model(
    drift=lambda x, m: -x + 0.5 * m.mean, diffusion=0.6, common_diffusion=0.3,
    sensor=lambda x, m: x - 0.2 * m.mean, initial=1.0, measure={{"mean": fc.Mean()}},
)
data = fc.Observations.from_increments([0.1, -0.2, 0.3], dt=0.1)
result = fc.run_filter(model, data, {}, seed=1, ess_threshold=1)
assert result.resampled.any()
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def measure(code: str, cache: str) -> list[float]:
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    return [float(word) for word in printed.split()]


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        print(f"first result, cold cache  {measure(RUN.format(10**5), cache)[0]:.1f} s")
        print(f"first result, warm cache  {measure(RUN.format(10**5), cache)[0]:.2f} s")
        rounds = [
            [measure(IMPORT.format(name), cache)[0] for name in ("fastcmv", "numba")]
            for _ in range(7)
        ]
        ours, theirs = map(min, zip(*rounds, strict=True))
        print(f"import                    {ours:.3f} s, {ours / theirs:.2f} times Numba's")
        peak = measure(RUN.format(10**8), cache)[1]
        print(
            f"peak memory at N = 10^8   {peak / 10**8:.1f} bytes a particle, for the whole process"
        )


if __name__ == "__main__":
    main()
