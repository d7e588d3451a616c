"""The updates by a path other than Euler's own: cells, other schemes, and a missing Y."""
