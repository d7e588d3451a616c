"""Order statistics of weighted clouds, without a full comparison sort.

The values are binned by a scale fitted to a sample (`scale`), and each bucket's weight is tallied
(`buckets`). The tallies show which buckets matter, and only those are gathered and sorted, each
within the cache (`sorting`). Weights are summed as integers (`masses`), so the answers have the
same bits on any number of threads.

These kernels check nothing. They take flat, contiguous float64 arrays. Weights need not sum to one,
but their sum must lie between 1e-280 and 1e300; an empty array stands for equal weights. ``work``
is any float64 array of at least ``workspace_size(n)`` items, whose contents do not matter. NaN
gives a meaningless answer, but neither a crash nor a hang.
"""
