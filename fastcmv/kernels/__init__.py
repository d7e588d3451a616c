"""Compiled, model-free building blocks."""
