"""Observations in spatial white noise: a loop over cells around the loop over a tile."""
