"""Finds out where the time of a run goes, and why."""
