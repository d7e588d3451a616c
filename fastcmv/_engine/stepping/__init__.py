"""Keep Euler's step short enough for the drift: for a whole gap, and for single particles."""
