"""Saves and restores what Lightning's checkpoint lacks: random state, the place in the data, and metrics."""
