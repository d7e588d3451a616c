"""The threads that a run gets in a spawned worker, and beside joblib's idle pool."""

import json
import multiprocessing

import joblib
import numba


def threads():
    from fastcmv._numba.threads import reserve_threads

    with reserve_threads(1e9) as count:
        return count


if __name__ == "__main__":
    # The worker starts Numba's threads before it imports the package.
    with multiprocessing.get_context("spawn").Pool(1, numba.set_num_threads, (2,)) as pool:
        spawned = pool.apply(threads)
    joblib.Parallel(2)([joblib.delayed(abs)(-1)])
    print(json.dumps({"spawned": spawned, "after joblib": threads()}))
