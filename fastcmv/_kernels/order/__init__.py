"""Order statistics of weighted clouds, without a full comparison sort.

1. Weights become integers, called masses, whose sums are exact (`masses`). So the answers have the
   same bits on any number of threads.
2. Each value is given a bucket, and each bucket's mass and extremes are tallied (`buckets`).
3. The tallies show which buckets the answer depends on (`quantiles`, `wasserstein`). Only those
   are gathered, and each is sorted within the cache (`sorting`).

These kernels check nothing. They take flat, contiguous float64 arrays. Weights need not sum to one,
but their sum must lie between 1e-280 and 1e300; an empty array stands for equal weights. ``work``
is any float64 array of at least ``workspace_size(n)`` items, whose contents do not matter. NaN
gives a meaningless answer, but neither a crash nor a hang.

A kernel whose arguments begin with ``part, parts`` does one thread's part of a `parallel_for`.
Indexes are cast to unsigned in the hot loops, which spares Numba's test for negative ones.
"""
