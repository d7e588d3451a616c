"""Smoothing and fitting."""
