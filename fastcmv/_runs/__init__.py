"""The ways to drive the engine."""
