"""Model-free parts of quasi-random particles: the points, and the grid that orders a cloud."""
