"""Weights that see the sensor only at the ends of each gap: Picard's, and higher orders."""
