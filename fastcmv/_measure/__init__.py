"""Measure terms: what a model may read of the law of its state."""
