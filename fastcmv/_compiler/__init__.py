"""From users' plain Python functions to vector loops over a tile of particles."""
